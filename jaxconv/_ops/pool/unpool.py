"""Puts the values of a max pool back at its indices, among zeros."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.loops import positions
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._ops.programs import compiled
from jaxconv._primitive import windowed
from jaxconv._spec import INDEX_LIMIT, Geometry, Shape, Target, dtypes


def unpool(values: Array, indices: Array, size: Shape) -> Array:
    """Planes of `size`. `indices` number their pixels row by row.

    An index outside its plane is an error. If it is traced, its plane of floats becomes NaN.
    """
    pixels = math.prod(size)
    if indices.shape != values.shape or dtypes.kind(indices.dtype) != dtypes.INTEGER:
        raise ValueError(
            f"indices must be integers of the input's shape {values.shape}, got {indices.dtype} "
            f"of shape {indices.shape}."
        )
    if min(size) < 1 or pixels >= INDEX_LIMIT:
        raise ValueError(f"the output must have from 1 to {INDEX_LIMIT - 1} pixels, got {size}.")
    if not isinstance(indices, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            ends = jax.device_get((indices.min(), indices.max())) if indices.size else (0, 0)
        if ends[0] < 0 or ends[1] >= pixels:
            raise ValueError(
                f"indices must be from 0 to {pixels - 1} for an output of size {size}, got "
                f"{ends[0]} to {ends[1]}. Pass the shape of the pool's input as output_size."
            )
    return _unpool(size, indices, values)


@compiled(0)
def _unpool(size: Shape, indices: Array, values: Array) -> Array:
    if 0 in values.shape:
        return jnp.zeros((*values.shape[: -len(size)], *size), values.dtype)
    indices = indices if indices.dtype.itemsize >= 4 else indices.astype(np.int32)
    cell, pair = windowed.Cell(size, values.dtype), (functools.partial(_place, size), _take)
    rest = {"held": lambda *_: 24 * math.prod(size), "linear": pair}
    return windowed.run("unpool", pair[0], Geometry(()), "bby", cell, indices, values, **rest)


def _place(size: Shape, target: Target, _: Geometry, indices: Array, values: Array) -> list[Array]:
    shape, at = (values.shape[0], *size), _flat(indices, math.prod(size))
    if target.is_cpu:  # Its scatter runs in order, and so keeps the last value of an index.
        zeros = as_bits(jnp.zeros(math.prod(shape), values.dtype))
        placed = from_bits(zeros.at[at].set(as_bits(values).ravel(), mode="drop"), values.dtype)
    else:
        last = _last(at, math.prod(shape))
        placed = jnp.where(last >= 0, values.ravel()[last], jnp.zeros((), values.dtype))
    return [_checked(placed.reshape(shape), indices, math.prod(size))]


def _take(_: Target, __: Geometry, indices: Array, planes: Array) -> list[Array]:
    """The transpose of `_place`."""
    at = _flat(indices, pixels := math.prod(planes.shape[1:]))
    is_last = _last(at, planes.size)[at] == lax.iota(np.int32, at.size)
    taken = jnp.where(is_last, from_bits(as_bits(planes).ravel()[at], planes.dtype), 0)
    return [_checked(taken.reshape(indices.shape), indices, pixels)]


def _flat(indices: Array, pixels: int) -> Array:
    """Indices into the whole batch. One that is outside its plane lies beyond all."""
    at = indices.astype(np.int32) + positions(indices.shape, 0) * pixels
    return jnp.where((indices >= 0) & (indices < pixels), at, INDEX_LIMIT - 1).ravel()


def _last(at: Array, pixels: int) -> Array:
    """For each pixel, the last value that names it, or -1. A plain scatter may keep any."""
    return jnp.full(pixels, -1, np.int32).at[at].max(lax.iota(np.int32, at.size), mode="drop")


def _checked(a: Array, indices: Array, pixels: int) -> Array:
    if dtypes.kind(a.dtype) < dtypes.FLOAT:
        return a
    inside = ((indices >= 0) & (indices < pixels)).all(range(1, a.ndim), keepdims=True)
    return a * jnp.where(inside, 1, jnp.nan).astype(a.dtype)
