"""Drop-in replacements for the convolutions of `jax.lax`.

>>> import jax.numpy as jnp
>>> from jaxconv.compat import lax
>>> lax.conv_general_dilated(jnp.ones((2, 3, 9, 9)), jnp.ones((4, 3, 3, 3)), (2, 2), "SAME").shape
(2, 4, 5, 5)

Arguments, defaults and results are lax's, and so is support for every transformation, forward mode
included. Where a function takes `algorithm`, `workspace` and `exact`, they are those of
`jaxconv.conv`. Under `jax.export`, a call with symbolic lengths or channels goes to lax.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxconv._ops.arguments import Planning
from jaxconv._ops.general.parameters import general, hashable, read, windows
from jaxconv._ops.names import Algorithm, Operand
from jaxconv._ops.operands import as_array, converted
from jaxconv._ops.options import per_axis
from jaxconv._ops.patches import im2col
from jaxconv._ops.programs import casting
from jaxconv._spec import dtypes, is_symbolic

__all__ = [
    "conv",
    "conv_general_dilated",
    "conv_general_dilated_local",
    "conv_general_dilated_patches",
    "conv_transpose",
    "conv_with_general_padding",
]

_Padding = str | Sequence[tuple[int, int]]
_Numbers = jax.lax.ConvGeneralDilatedDimensionNumbers


def conv_general_dilated(
    lhs: Operand,
    rhs: Operand,
    window_strides: Sequence[int],
    padding: _Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: _Numbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None = None,
    *,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """`jax.lax.conv_general_dilated`. Flax's `Conv` layers take it as `conv_general_dilated=`."""
    window = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers)
    options = (*window, feature_group_count, batch_group_count)
    result = (precision, preferred_element_type, out_sharding)
    planning = (algorithm, workspace, exact)
    return _like(jax.lax.conv_general_dilated, lhs, rhs, options, result, planning)


def conv(
    lhs: Operand,
    rhs: Operand,
    window_strides: Sequence[int],
    padding: str,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """`jax.lax.conv`, which is channels first."""
    options, result = (window_strides, padding), (precision, preferred_element_type, None)
    return _like(jax.lax.conv, lhs, rhs, options, result, (algorithm, workspace, exact))


def conv_with_general_padding(
    lhs: Operand,
    rhs: Operand,
    window_strides: Sequence[int],
    padding: _Padding,
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int] | None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """`jax.lax.conv_with_general_padding`, which is channels first."""
    options = (window_strides, padding, lhs_dilation, rhs_dilation)
    result, planning = (precision, preferred_element_type, None), (algorithm, workspace, exact)
    return _like(jax.lax.conv_with_general_padding, lhs, rhs, options, result, planning)


def conv_transpose(
    lhs: Operand,
    rhs: Operand,
    strides: Sequence[int],
    padding: _Padding,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: _Numbers = None,
    transpose_kernel: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
    *,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """`jax.lax.conv_transpose`. By default it is not the transpose of a convolution by `rhs`."""
    window = (strides, padding, rhs_dilation, dimension_numbers)
    options = (*window, transpose_kernel, None, None, use_consistent_padding)
    result, planning = (precision, preferred_element_type, None), (algorithm, workspace, exact)
    return _like(jax.lax.conv_transpose, lhs, rhs, options, result, planning, transpose_kernel)


def conv_general_dilated_patches(
    lhs: ArrayLike,
    filter_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: _Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: _Numbers = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """`jax.lax.conv_general_dilated_patches`, as an exact copy at any `precision`."""
    original: Any = jax.lax.conv_general_dilated_patches
    x = converted("lhs", lhs)
    stored = per_axis("filter_shape", filter_shape, len(filter_shape), 1)
    window = hashable((window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers))
    params = read(original, [x], stored, *window)
    numbers = params["dimension_numbers"]
    if any(is_symbolic(x.shape[axis]) for axis in numbers.lhs_spec[2:]):
        return original(x, stored, *window, jax.lax.Precision.HIGHEST, preferred_element_type)
    # `filter_shape`, and the taps in the result, follow the order in which a kernel is stored.
    places = [sorted(numbers.rhs_spec[2:]).index(axis) for axis in numbers.rhs_spec[2:]]
    kernel = tuple(stored[i] for i in places)
    g, x = windows(x.shape, kernel, params), x.transpose(numbers.lhs_spec)
    shape = (x.shape[0], x.shape[1] * math.prod(kernel), *(max(n, 0) for n in g.out))
    dtype = dtypes.result_type("preferred_element_type", preferred_element_type, x.dtype)
    if dtypes.kind(dtype) < dtypes.kind(x.dtype):
        raise TypeError(f"preferred_element_type={dtype} cannot hold patches of {x.dtype}.")
    if not kernel:
        patches = x.astype(dtype)
    elif 0 in shape:
        patches = jnp.zeros(shape, dtype)
    else:
        gaps = [(0, 0, d - 1) for d in (1, 1, *g.inflation)]
        patches = im2col(
            casting(jax.lax.pad)(x, jnp.zeros((), x.dtype), gaps) if g.inflated else x,
            kernel,
            stride=g.stride,
            padding=g.padding,
            dilation=g.dilation,
            layout="channels_first",
            flatten=False,
            dtype=dtype,
        )
        taps = range(2, 2 + len(kernel))
        patches = jnp.moveaxis(patches, taps, [taps[i] for i in places]).reshape(shape)
    return jnp.moveaxis(patches, range(x.ndim), numbers.out_spec)


def conv_general_dilated_local(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: _Padding,
    filter_shape: Sequence[int],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: _Numbers = None,
    precision: PrecisionLike = None,
) -> Array:
    """`jax.lax.conv_general_dilated_local`: patches, then one matrix product per position."""
    lhs, rhs = converted("lhs", lhs), converted("rhs", rhs)
    numbers = jax.lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    window = (window_strides, padding, lhs_dilation, rhs_dilation, numbers)
    patches = conv_general_dilated_patches(lhs, filter_shape, *window)
    patches, weights = patches.transpose(numbers.out_spec), rhs.transpose(numbers.rhs_spec)
    if patches.shape[1:] != weights.shape[1:]:
        raise TypeError(
            f"rhs must have {patches.shape[1]} input features and spatial shape "
            f"{patches.shape[2:]}, but has {weights.shape[1]} and {weights.shape[2:]}."
        )
    if dtypes.is_dot_algorithm(precision := dtypes.precision(precision)):
        precision = jax.lax.Precision.HIGHEST  # An algorithm would round integers too.
    result = jnp.einsum("nk...,ok...->no...", patches, weights, precision=precision)
    return jnp.moveaxis(result, range(result.ndim), numbers.out_spec)


def _like(
    original: Any, lhs: Any, rhs: Any, options: Any, result: Any, planning: Any, flips: bool = False
) -> Array:
    """`original(lhs, rhs, *options)`. `result` holds the options that only concern the result."""
    lhs, rhs = as_array("lhs", lhs), as_array("rhs", rhs)
    names = ("precision", "preferred_element_type", "out_sharding")
    params = read(original, (lhs, rhs), *options) | dict(zip(names, result))
    if flips:  # lax has read a transposed copy of the kernel, which we do not make.
        image, (features, channels, *taps), out = params["dimension_numbers"]
        numbers = jax.lax.ConvDimensionNumbers(image, (channels, features, *taps), out)
        params["dimension_numbers"] = numbers
    return general(lhs, rhs, params, Planning.parse(*planning), bool(flips))
