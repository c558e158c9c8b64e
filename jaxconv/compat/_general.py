"""The arguments of lax's general convolution, checked, for `compat.lax` and for `swap`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax, sharding

from jaxconv._ops.arguments import Compute, Planning
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import integer
from jaxconv._spec import dtypes
from jaxconv._spec.sizes import Shape
from jaxconv.compat import _translation
from jaxconv.compat._windows import Windows, listed


def general(
    lhs: Array,
    rhs: Array,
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
    compute = Compute(groups, _precision(precision), preferred_element_type, planning)
    window = (window_strides, listed(padding), lhs_dilation, rhs_dilation)
    if not _translation.has_symbolic_windows(lhs.shape, rhs.shape, numbers):
        size, kernel = spatial(lhs.shape, numbers.lhs_spec), spatial(rhs.shape, numbers.rhs_spec)
        windows = Windows.parse(size, kernel, *window)
        call = _translation.Call(windows, numbers, batch_groups, compute, flipped)
        if _translation.takes_channels(lhs.shape, call):
            result = _translation.convolve(lhs, rhs, call)
            return result if out_sharding is None else sharding.reshard(result, out_sharding)
    # A plan needs the sizes that `jax.export` has left open.
    rhs = jnp.flip(rhs, numbers.rhs_spec[2:]) if flipped else rhs
    types = (precision, preferred_element_type, out_sharding)
    return lax.conv_general_dilated(lhs, rhs, *window, numbers, groups, batch_groups, *types)


def _precision(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    """lax's convolution ignores a dot algorithm."""
    precision = dtypes.precision(precision)
    return lax.Precision.DEFAULT if dtypes.is_dot_algorithm(precision) else precision


def parse_numbers(lhs: Shape, rhs: Shape, numbers: Any) -> lax.ConvDimensionNumbers:
    """Hashable dimension numbers."""
    if len(lhs) != len(rhs):
        raise ValueError(f"lhs and rhs must have one rank, got shapes {lhs} and {rhs}.")
    specs = lax.conv_dimension_numbers(lhs, rhs, numbers)
    return lax.ConvDimensionNumbers(*(tuple(map(int, spec)) for spec in specs))


def spatial(shape: Shape, spec: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in spec[2:])
