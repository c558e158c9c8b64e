"""Convolution of 8-bit integers with zero points."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxconv._arrays.gemm import as_int8
from jaxconv._ops.arguments import Compute, layer_problem
from jaxconv._ops.layout import Layout
from jaxconv._ops.names import Algorithm, LayoutName, Padding, PaddingMode, PerAxis
from jaxconv._ops.operands import as_array
from jaxconv._ops.programs import compiled
from jaxconv._primitive import autodiff, windowed
from jaxconv._primitive.operation import split_axes
from jaxconv._spec import Axis, Geometry, Problem, Target, dtypes
from jaxconv._spec.dtypes import INT32


def quantized_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    x_zero_point: ArrayLike = 0,
    kernel_zero_point: ArrayLike = 0,
    *,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
    groups: int = 1,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
) -> Array:
    """`conv(x - x_zero_point, kernel - kernel_zero_point)` in int32: ONNX's ConvInteger.

    >>> import jax.numpy as jnp, jaxconv
    >>> signal = jnp.array([[130], [255], [0]], "uint8")
    >>> kernel = jnp.array([[[-128]], [[3]]], "int8")
    >>> print(jaxconv.quantized_conv(signal, kernel, 128, padding="SAME")[:, 0])
    [   125 -16640  16384]

    Zero padding counts as `x_zero_point`. The result is exact wherever it fits in int32, as it
    always does for windows of up to 33,025 values, and wraps round elsewhere.

    Args:
        x: As in `conv`, of int8 or uint8.
        kernel: Likewise. The two types need not be the same.
        x_zero_point: One integer, which may be traced.
        kernel_zero_point: One integer, or one for each of the `O` features. It may be traced.

    The other options are those of `conv`.
    """
    x, kernel = as_array("x", x), as_array("kernel", kernel)
    if not dtypes.are_bytes(x.dtype, kernel.dtype):
        raise TypeError(
            f"x and kernel must be int8 or uint8, got {x.dtype} and {kernel.dtype}. "
            "Quantize them first, or use conv."
        )
    compute = Compute.parse(groups, None, INT32, algorithm, workspace, True)
    window = (stride, padding, dilation, padding_mode)
    signed = [jax.ShapeDtypeStruct(a.shape, np.int8) for a in (x, kernel)]
    p, axes = layer_problem(signed[0], signed[1], window, layout, compute)
    zeros = (
        _zero_point("x_zero_point", x_zero_point, x.dtype, 1),
        _zero_point("kernel_zero_point", kernel_zero_point, kernel.dtype, p.features),
    )
    return _quantized(p, axes, x, kernel, *zeros)


def _zero_point(name: str, value: Any, dtype: np.dtype, count: int) -> Any:
    """The checked zero point. None stands for the middle of the range, which costs nothing."""
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    if value.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {value.dtype}.")
    if value.shape not in ((), (1,), (count,)):
        each = f", or one per feature in shape ({count},)" if count > 1 else ""
        raise ValueError(f"{name} must be one integer{each}, got shape {value.shape}.")
    if isinstance(value, jax.Array):
        return value
    limits = np.iinfo(dtype)
    if np.any((value < limits.min) | (value > limits.max)):
        raise ValueError(f"{name} must be from {limits.min} to {limits.max}, got {value}.")
    return None if np.all(value == _middle(dtype)) else value.astype(dtype)


def _middle(dtype: np.dtype) -> int:
    return 128 if dtype == np.uint8 else 0


def _signed(a: Array, zero: Array | None) -> tuple[Array, Array | None]:
    """An operand and its zero point, both moved to the range of int8."""
    zero = None if zero is None else zero.astype(INT32).reshape(-1) - _middle(a.dtype)
    return as_int8(a), zero


@compiled(0, 1)
def _quantized(p: Problem, axes: Layout, x: Array, kernel: Array, *zeros: Array | None) -> Array:
    x, kernel = axes.inward("x", x), axes.inward("kernel", kernel)
    if 0 in (p.channels, p.features, *x.shape):
        return axes.outward(jnp.zeros(p.shape("y", p.batch_shape(x.shape)), INT32))
    if p.groups > 1 or max(p.channels, p.features) > 8 or split_axes(jax.typeof(x), p):
        return axes.outward(_corrected(p, x, kernel, *zeros))
    # With so few channels, the corrections' int32 images dwarf the arrays, and so need slices.
    shared, tree = jax.tree.flatten((kernel, *zeros))

    def compute(_: Target, g: Geometry, x: Array, *shared: Array) -> list[Array]:
        return [_corrected(p.replace(geometry=g), x, *jax.tree.unflatten(tree, shared))]

    def held(_: Target, g: Geometry) -> int:
        return 20 * max(g.pixels, g.windows)

    cell, roles = windowed.Cell(p.shape("y", ()), INT32), f"x{'-' * len(shared)}y"
    y = windowed.run("quantized_conv", compute, p.geometry, roles, cell, x, *shared, held=held)
    return axes.outward(y)


def _corrected(p: Problem, x: Array, kernel: Array, x_zero: Any, zero: Any) -> Array:
    """With zero points `a` and `b`, (x - a) * (w - b) = x * w - b (x * 1) - a (1 * (w - b)).

    Here `*` convolves, and `1` is an array of ones whose padding is zeros.
    """
    (x, x_zero), (kernel, zero), g = _signed(x, x_zero), _signed(kernel, zero), p.geometry

    def convolve(x: Array, kernel: Array, algorithm: str = "auto") -> Array:
        channels, groups = x.shape[-1], x.shape[-1] // kernel.shape[-2]
        sizes = {"channels": channels, "features": kernel.shape[-1], "groups": groups}
        q = p.replace(**sizes, operand_dtype=x.dtype, algorithm=algorithm)
        return autodiff.apply(q, x, kernel)

    def per_feature(values: Array, like: Array) -> Array:
        return lax.broadcast_to_rank(values, like.ndim)

    weights = kernel.astype(INT32) - (0 if zero is None else per_feature(zero, kernel))
    if p.group_channels == 1 and p.groups > 1:  # There is no GEMM, and so no gain from bytes.
        x = x.astype(np.int16) - (0 if x_zero is None else x_zero[0].astype(np.int16))
        return convolve(x, weights.astype(np.int16), p.algorithm)
    y = convolve(x, kernel, p.algorithm)
    if zero is not None:
        # A product with ones adds up each group's channels without widening all of `x` first.
        pixels = Geometry(tuple(Axis(n, 1) for n in g.size))
        ones = jnp.ones((*pixels.kernel, p.group_channels, p.groups), np.int8)
        by_group = autodiff.apply(
            p.replace(geometry=pixels, features=p.groups, algorithm="auto"), x, ones
        )
        sums = convolve(by_group, jnp.ones((*g.kernel, 1, p.groups), INT32))
        y -= per_feature(zero, y) * jnp.repeat(sums, p.group_features, -1)
    if x_zero is not None:
        taps = x_zero[0] * weights.sum(-2, INT32, keepdims=True)
        if any(a.mode == "zeros" and max(a.low, a.high) > 0 for a in g.axes):
            y -= per_feature(convolve(jnp.ones((*g.size, 1), INT32), taps), y)
        else:
            y -= per_feature(taps.reshape(-1, p.features).sum(0, INT32), y)
    return y
