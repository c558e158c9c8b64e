"""The convolutions, pools and resizing of `torch.nn.functional`, on JAX arrays, without PyTorch.

>>> import jax.numpy as jnp
>>> from jaxconv.compat import torch as F
>>> F.conv_transpose2d(jnp.ones((2, 8, 5, 5)), jnp.ones((8, 3, 4, 4)), stride=2, padding=1).shape
(2, 3, 10, 10)

Weights are used exactly as PyTorch stores them. Every JAX transformation works, forward mode
included. Bad arguments raise `ValueError` or `TypeError` where PyTorch raises `RuntimeError`.
`algorithm`, `workspace` and `exact` are those of `jaxconv.conv`. They have no effect on `unfold`
and `fold`, which multiply nothing, and the pools and `interpolate` do not take them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._ops.arguments import Planning
from jaxconv._ops.conv import conv, conv_transpose
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import Window, choice
from jaxconv._ops.patches import col2im, im2col
from jaxconv._spec import dtypes
from jaxconv._spec.axis import spans
from jaxconv.compat._torch_interpolate import interpolate
from jaxconv.compat._torch_options import Ints, check_ndim, ints, named, window_options
from jaxconv.compat._torch_pools import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "fold",
    "interpolate",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "unfold",
]

_OPTIONS: dict[str, Any] = {"layout": "channels_first", "custom_vjp": False}


def _check_operands(input: Array, weight: Array, rank: int) -> None:
    check_ndim("input", input, rank + 1, rank + 2)
    check_ndim("weight", weight, rank + 2)


def _add_bias(y: Array, bias: Array | None, rank: int) -> Array:
    if bias is None:
        return y
    if bias.shape != (y.shape[-rank - 1],):
        raise ValueError(f"bias must have shape ({y.shape[-rank - 1]},), got {bias.shape}.")
    bias = as_array("bias", bias).reshape(*[1] * (y.ndim - rank - 1), -1, *[1] * rank)
    if dtypes.is_narrow_float(dtype := jnp.result_type(y, bias)):
        # Widening changes no value, but the bias's gradient is then summed in float32.
        return (y.astype("float32") + bias.astype("float32")).astype(dtype)
    return y + bias


def _conv(rank: int) -> Callable[..., Array]:
    def function(
        input: Array,
        weight: Array,
        bias: Array | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        *,
        algorithm: str = "auto",
        workspace: int | None = None,
        exact: bool = True,
    ) -> Array:
        """`weight` is `(out_channels, in_channels / groups, *kernel_size)`."""
        _check_operands(input, weight, rank)
        window = window_options(rank, stride, 0 if isinstance(padding, str) else padding, dilation)
        if isinstance(padding, str):
            window["padding"] = choice("padding", padding, ("same", "valid"))
        if window["padding"] == "same" and max(window["stride"]) > 1:
            raise ValueError(f"padding='same' needs stride 1, as in PyTorch, got {stride}.")
        y = conv(
            input,
            weight,
            groups=groups,
            **window,
            algorithm=algorithm,
            workspace=workspace,
            exact=exact,
            **_OPTIONS,
        )
        return _add_bias(y, bias, rank)

    return named(function, f"conv{rank}d")


def _conv_transpose(rank: int) -> Callable[..., Array]:
    def function(
        input: Array,
        weight: Array,
        bias: Array | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        algorithm: str = "auto",
        workspace: int | None = None,
        exact: bool = True,
    ) -> Array:
        """`weight` is `(in_channels, out_channels / groups, *kernel_size)`."""
        _check_operands(input, weight, rank)
        window = window_options(rank, stride, padding, dilation)
        extra = ints("output_padding", output_padding, rank, 0)
        if any(e >= max(s, d) for e, s, d in zip(extra, window["stride"], window["dilation"])):
            raise ValueError(
                f"output_padding must be below the stride {stride} or the dilation {dilation}, "
                f"got {output_padding}."
            )
        window["padding"] = [(p, p - e) for p, e in zip(window["padding"], extra)]
        extents = spans(weight.shape[2:], window["dilation"])
        axes = zip(input.shape[-rank:], window["stride"], extents, window["padding"])
        size = [(n - 1) * s + span - sum(pair) for n, s, span, pair in axes]
        if min(size) == 0:  # `conv_transpose` refuses an empty result unless its size is named.
            window["output_shape"] = size
        y = conv_transpose(
            input,
            weight,
            groups=groups,
            **window,
            algorithm=algorithm,
            workspace=workspace,
            exact=exact,
            **_OPTIONS,
        )
        return _add_bias(y, bias, rank)

    return named(function, f"conv_transpose{rank}d")


conv1d, conv2d, conv3d = map(_conv, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_conv_transpose, (1, 2, 3))


def _rank(default: int, *options: Ints) -> int:
    return max((len(v) for v in options if hasattr(v, "__len__")), default=default)


def unfold(
    input: Array,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
    *,
    algorithm: str = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """`torch.nn.functional.unfold`, in any rank: `(N, C, *S)` to `(N, C * prod(K), windows)`.

    The rank is the length of the options. If all are ints, three axes are one image, as in
    PyTorch, so write `kernel_size=(k,)` for a batch of signals.
    """
    Planning.parse(algorithm, workspace, exact)
    rank = _rank(max(input.ndim - 2, 2), kernel_size, dilation, padding, stride)
    check_ndim("input", input, rank + 1, rank + 2)
    kernel = ints("kernel_size", kernel_size, rank, 1)
    columns = im2col(input, kernel, **window_options(rank, stride, padding, dilation), **_OPTIONS)
    return columns.reshape(*columns.shape[:-rank], math.prod(columns.shape[-rank:]))


def fold(
    input: Array,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
    *,
    algorithm: str = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """`torch.nn.functional.fold`, in any rank: the length of the options, or 2 if all are ints."""
    Planning.parse(algorithm, workspace, exact)
    rank = _rank(2, output_size, kernel_size, dilation, padding, stride)
    check_ndim("input", input, 2, 3)
    size = ints("output_size", output_size, rank, 1)
    kernel = ints("kernel_size", kernel_size, rank, 1)
    window = window_options(rank, stride, padding, dilation)
    grid = Window.parse(kernel, **window, padding_mode="zeros").over(size).out
    if input.shape[-1] != math.prod(grid):
        raise ValueError(
            f"input has {input.shape[-1]} windows, but output_size={size} gives a grid of {grid}, "
            f"which is {math.prod(grid)}."
        )
    return col2im(input.reshape(*input.shape[:-1], *grid), size, kernel, **window, **_OPTIONS)
