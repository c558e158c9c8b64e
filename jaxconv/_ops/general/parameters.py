"""The parameters of lax's general convolution, checked."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, sharding

from jaxconv._ops.arguments import Compute, Planning
from jaxconv._ops.general import passes
from jaxconv._ops.names import Operand
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import integer, padding_pairs, per_axis, require_static
from jaxconv._spec import dtypes
from jaxconv._spec.axis import Axis, spans
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import Shape, is_symbolic


def general(
    lhs: Operand,
    rhs: Operand,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: Any,
    batch_group_count: Any,
    precision: Any,
    preferred_element_type: Any,
    out_sharding: Any,
    planning: Planning,
    flipped: bool = False,
) -> Array:
    """`conv_general_dilated`. If `flipped`, it is by `rhs` with its spatial axes reversed."""
    lhs, rhs = as_array("lhs", lhs), as_array("rhs", rhs)
    numbers = parse_numbers(lhs.shape, rhs.shape, dimension_numbers)
    counts = {"feature_group_count": feature_group_count, "batch_group_count": batch_group_count}
    groups, batch_groups = (integer(name, count, 1) for name, count in counts.items())
    given = dtypes.precision(precision)  # lax's convolution ignores a dot algorithm.
    given = lax.Precision.DEFAULT if dtypes.is_dot_algorithm(given) else given
    compute = Compute(groups, given, preferred_element_type, planning)
    window = (window_strides, listed(padding), lhs_dilation, rhs_dilation)
    size, kernel = spatial(lhs.shape, numbers.lhs_spec), spatial(rhs.shape, numbers.rhs_spec)
    if not any(map(is_symbolic, (*size, *kernel, rhs.shape[numbers.rhs_spec[0]]))):
        windows = parse_windows(size, kernel, *window)
        call = passes.Call(windows, numbers, batch_groups, compute, flipped)
        batch, channels = (lhs.shape[axis] for axis in numbers.lhs_spec[:2])
        # Symbolic channels are fine where they are the batch of a kernel gradient.
        if not is_symbolic(channels) or passes.is_kernel_grad(batch, call):
            result = passes.convolve(lhs, rhs, call)
            return result if out_sharding is None else sharding.reshard(result, out_sharding)
    # A plan needs the sizes that `jax.export` has left open.
    rhs = jnp.flip(rhs, numbers.rhs_spec[2:]) if flipped else rhs
    types = (precision, preferred_element_type, out_sharding)
    return lax.conv_general_dilated(lhs, rhs, *window, numbers, groups, batch_groups, *types)


def parse_windows(
    size: Shape, kernel: Shape, stride: Any, padding: Any, lhs_dilation: Any, rhs_dilation: Any
) -> Geometry:
    """lax's window options. Unlike ours, they may leave an axis with no window."""
    require_static(size)
    rank, padding = len(kernel), listed(padding)
    stride = per_axis("window_strides", listed(stride), rank, 1)
    inflation, dilation = (
        per_axis(name, 1 if value is None else listed(value), rank, 1)
        for name, value in (("lhs_dilation", lhs_dilation), ("rhs_dilation", rhs_dilation))
    )
    if isinstance(padding, str):
        if max(inflation, default=1) > 1:
            raise ValueError(
                f"padding={padding!r} cannot be combined with lhs_dilation={inflation}. Give "
                "(low, high) pairs, or use conv_transpose."
            )
        padding = lax.padtype_to_pads(size, spans(kernel, dilation), stride, padding)
    fields = zip(size, kernel, stride, dilation, padding_pairs(padding, rank), inflation)
    axes = tuple(Axis(n, k, s, d, lo, hi, inflation=gap) for n, k, s, d, (lo, hi), gap in fields)
    if any(a.padded < 0 for a in axes):
        raise ValueError(f"padding={padding} crops more than an input of size {size} has.")
    return Geometry(axes)


def listed(option: Any) -> Any:
    """lax takes any iterable for an option, such as `zip(low, high)`."""
    if isinstance(option, Iterable) and not isinstance(option, str | np.ndarray | Array):
        return tuple(map(listed, option))
    return option


def parse_numbers(lhs: Shape, rhs: Shape, numbers: Any) -> lax.ConvDimensionNumbers:
    """Hashable dimension numbers."""
    if len(lhs) != len(rhs):
        raise ValueError(f"lhs and rhs must have one rank, got shapes {lhs} and {rhs}.")
    specs = lax.conv_dimension_numbers(lhs, rhs, numbers)
    return lax.ConvDimensionNumbers(*(tuple(map(int, spec)) for spec in specs))


def spatial(shape: Shape, spec: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in spec[2:])
