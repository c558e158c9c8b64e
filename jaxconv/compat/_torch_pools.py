"""The pools of `torch.nn.functional`: fixed, adaptive, and the inverse of a max pool."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxconv._ops.layout import Layout
from jaxconv._ops.names import Operand
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import Window, each_axis, integer, sizes
from jaxconv._ops.pool.functions import indices, maximum, mean
from jaxconv._ops.pool.unpool import unpool
from jaxconv._ops.resample import adaptive
from jaxconv._spec import INDEX_LIMIT, Axis, Geometry, Shape, ceil_div
from jaxconv.compat._torch_options import Ints, check_ndim, ints, spatial_size, window_options


def _windows(
    input: Operand, rank: int, kernel_size: Ints, stride: Any, padding: Ints, dilation: Ints
) -> Geometry:
    check_ndim("input", input, rank + 1, rank + 2)
    kernel = ints("kernel_size", kernel_size, rank, 1)
    unset = stride is None or (isinstance(stride, Sequence) and not stride)
    options = window_options(rank, kernel if unset else stride, padding, dilation)
    if any(p > k // 2 for p, k in zip(options["padding"], kernel)):
        raise ValueError(
            f"padding must be at most half of kernel_size={kernel}, as in PyTorch, got {padding}."
        )
    return Window.parse(kernel, **options, padding_mode="zeros").place(input.shape[-rank:])


def _with_partial_window(a: Axis) -> Axis:
    """`ceil_mode` keeps a last window that overhangs, unless it would start in the padding."""
    count = min(ceil_div(a.padded - a.span, a.stride) + 1, ceil_div(a.size + a.low, a.stride))
    return a.fitted(count) if count > max(a.out, 0) else a


def max_pool(
    rank: int,
    /,
    input: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """A tie goes to the first maximum. Indices are int32."""
    input = as_array("input", input)
    g = _windows(input, rank, kernel_size, stride, padding, dilation)
    g = g.map(_with_partial_window) if ceil_mode else g
    y = maximum(g.check(), Layout(True, rank), input)
    return (y, indices(g, input)) if return_indices else y


def avg_pool(
    rank: int,
    /,
    input: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of integers is float32."""
    input = as_array("input", input)
    floor = _windows(input, rank, kernel_size, stride, padding, 1)
    g = (floor.map(_with_partial_window) if ceil_mode else floor).check()
    if divisor_override is None:  # The padding may count, but never a partial window's overhang.
        counted = tuple(pair if count_include_pad else (0, 0) for pair in floor.padding)
        return mean(g, Layout(True, rank), 1, counted, input)
    if integer("divisor_override", divisor_override, 1 - INDEX_LIMIT) == 0:
        raise ValueError("divisor_override must not be 0. For a plain sum, pass 1.")
    return mean(g, Layout(True, rank), int(divisor_override), None, input)


def _adaptive_size(input: Operand, rank: int, output_size: Any) -> Shape:
    """`None` keeps the size of an axis."""
    check_ndim("input", input, rank + 1, rank + 2)
    size = spatial_size(input, rank)
    given = each_axis("output_size", output_size, rank)
    return tuple(n if m is None else integer("output_size", m, 0) for n, m in zip(size, given))


def adaptive_max_pool(
    rank: int, /, input: Operand, output_size: Any, return_indices: bool = False
) -> Any:
    """A tie goes to the first maximum. Indices are int32."""
    input = as_array("input", input)
    out = _adaptive_size(input, rank, output_size)
    return adaptive.maximum(out, bool(return_indices), input)


def adaptive_avg_pool(rank: int, /, input: Operand, output_size: Any) -> Array:
    """The mean of integers is float32."""
    input = as_array("input", input)
    return adaptive.mean(_adaptive_size(input, rank, output_size), input)


def max_unpool(
    rank: int,
    /,
    input: Operand,
    indices: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Array:
    """Of the values that share an index, the last is kept, and it alone has a gradient."""
    input = as_array("input", input)
    check_ndim("input", input, rank + 1, rank + 2)
    kernel = ints("kernel_size", kernel_size, rank, 1)
    window = window_options(rank, kernel if stride is None else stride, padding, 1)
    axes = zip(spatial_size(input, rank), window["stride"], kernel, window["padding"])
    size = tuple((n - 1) * s + k - 2 * p for n, s, k, p in axes)
    if output_size is not None:
        given = output_size[2:] if len(output_size) == rank + 2 else output_size
        size, default = sizes("output_size", given, rank, 0), size
        if any(abs(m - n) >= s for m, n, s in zip(size, default, window["stride"])):
            raise ValueError(
                f"output_size must differ from {default} by less than the stride "
                f"{window['stride']}, got {size}."
            )
    return unpool(input, as_array("indices", indices), size)
