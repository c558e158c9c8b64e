"""The convolutions, pools, resizing and sampling of `torch.nn.functional`, on JAX arrays.

>>> import jax.numpy as jnp
>>> from jaxconv.compat import torch as F
>>> F.conv_transpose2d(jnp.ones((2, 8, 5, 5)), jnp.ones((8, 3, 4, 4)), stride=2, padding=1).shape
(2, 3, 10, 10)

Weights are used exactly as PyTorch stores them. Every JAX transformation works, forward mode
included. Bad arguments raise `ValueError` or `TypeError` where PyTorch raises `RuntimeError`.
The convolutions also take the `algorithm`, `workspace` and `exact` of `jaxconv.conv`.
"""

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxconv._ops.conv import conv, conv_transpose
from jaxconv._ops.names import Algorithm, Operand
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import Window, choice
from jaxconv._ops.patches import col2im, im2col
from jaxconv._spec import Axis, dtypes
from jaxconv.compat import _torch_pools as pools
from jaxconv.compat._torch_grids import affine_grid, grid_sample
from jaxconv.compat._torch_interpolate import interpolate
from jaxconv.compat._torch_options import Ints, check_ndim, ints, window_options
from jaxconv.compat._variants import by_rank

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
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
    "grid_sample",
    "interpolate",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "unfold",
]


def _check_operands(input: Operand, weight: Operand, rank: int) -> None:
    check_ndim("input", input, rank + 1, rank + 2)
    check_ndim("weight", weight, rank + 2)


def _add_bias(y: Array, bias: Operand | None, rank: int) -> Array:
    if bias is None:
        return y
    if bias.shape != (y.shape[-rank - 1],):
        raise ValueError(f"bias must have shape ({y.shape[-rank - 1]},), got {bias.shape}.")
    bias = as_array("bias", bias).reshape(*[1] * (y.ndim - rank - 1), -1, *[1] * rank)
    if dtypes.is_narrow_float(dtype := jnp.result_type(y, bias)):
        # Widening changes no value, but the bias's gradient is then summed in float32.
        return (y.astype("float32") + bias.astype("float32")).astype(dtype)
    return y + bias


def _conv(
    rank: int,
    /,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints | Literal["same", "valid"] = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """`weight` is `(out_channels, in_channels / groups, *kernel_size)`."""
    _check_operands(input, weight, rank)
    options = window_options(rank, stride, 0 if isinstance(padding, str) else padding, dilation)
    if isinstance(padding, str):
        options["padding"] = choice("padding", padding, ("same", "valid"))
    if options["padding"] == "same" and max(options["stride"]) > 1:
        raise ValueError(f"padding='same' needs stride 1, as in PyTorch, got {stride}.")
    options |= {"groups": groups, "algorithm": algorithm, "workspace": workspace, "exact": exact}
    return _add_bias(conv(input, weight, layout="channels_first", **options), bias, rank)


def _conv_transpose(
    rank: int,
    /,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """`weight` is `(in_channels, out_channels / groups, *kernel_size)`."""
    _check_operands(input, weight, rank)
    options = window_options(rank, stride, padding, dilation)
    extra = ints("output_padding", output_padding, rank, 0)
    if any(e >= max(s, d) for e, s, d in zip(extra, options["stride"], options["dilation"])):
        raise ValueError(
            f"output_padding must be below the stride {stride} or the dilation {dilation}, "
            f"got {output_padding}."
        )
    options["padding"] = [(p, p - e) for p, e in zip(options["padding"], extra)]
    axes = map(Axis, input.shape[-rank:], weight.shape[2:], options["stride"], options["dilation"])
    size = [a.footprint(a.size) - sum(pair) for a, pair in zip(axes, options["padding"])]
    if min(size) == 0:  # `conv_transpose` refuses an empty result unless its size is named.
        options["output_shape"] = size
    options |= {"groups": groups, "algorithm": algorithm, "workspace": workspace, "exact": exact}
    return _add_bias(conv_transpose(input, weight, layout="channels_first", **options), bias, rank)


conv1d, conv2d, conv3d = by_rank(_conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = by_rank(_conv_transpose)
max_pool1d, max_pool2d, max_pool3d = by_rank(pools.max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = by_rank(pools.avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = by_rank(pools.adaptive_max_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = by_rank(pools.adaptive_avg_pool)
max_unpool1d, max_unpool2d, max_unpool3d = by_rank(pools.max_unpool)


def _rank(default: int, *options: Ints) -> int:
    return max((len(v) for v in options if hasattr(v, "__len__")), default=default)


def unfold(
    input: Operand,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Array:
    """`torch.nn.functional.unfold`, in any rank: `(N, C, *S)` to `(N, C * prod(K), windows)`.

    The rank is the length of the options. If all are ints, three axes are one image, as in
    PyTorch, so write `kernel_size=(k,)` for a batch of signals.
    """
    rank = _rank(max(input.ndim - 2, 2), kernel_size, dilation, padding, stride)
    check_ndim("input", input, rank + 1, rank + 2)
    kernel = ints("kernel_size", kernel_size, rank, 1)
    window = window_options(rank, stride, padding, dilation)
    columns = im2col(input, kernel, layout="channels_first", **window)
    return columns.reshape(*columns.shape[:-rank], math.prod(columns.shape[-rank:]))


def fold(
    input: Operand,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Array:
    """`torch.nn.functional.fold`, in any rank: the length of the options, or 2 if all are ints."""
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
    columns = input.reshape(*input.shape[:-1], *grid)
    return col2im(columns, size, kernel, layout="channels_first", **window)
