"""Puts the values of a max pool back at its indices, among zeros."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._ops.programs import compiled
from jaxconv._primitive import windowed
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import INDEX_LIMIT, Shape
from jaxconv._spec.target import Target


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
    planes, cell = _Planes(size), windowed.Cell(size, values.dtype)
    rest = {"held": lambda *_: 24 * math.prod(size), "linear": (planes.place, planes.take)}
    return windowed.run("unpool", planes.place, Geometry(()), "bby", cell, indices, values, **rest)


@dataclasses.dataclass(frozen=True)
class _Planes:
    """Each program takes a batch of planes of indices, and one of values."""

    size: Shape

    def place(self, target: Target, _: Geometry, indices: Array, values: Array) -> list[Array]:
        def one(indices: Array, values: Array) -> Array:
            if target.is_cpu:  # Its scatter runs in order, and so keeps the last value too.
                zeros = jnp.zeros(math.prod(self.size), values.dtype).at[indices]
                placed = zeros.set(values, wrap_negative_indices=False)
                return self._checked(placed, indices).reshape(self.size)
            last = self._last(indices)
            placed = jnp.where(last >= 0, values.ravel()[last], jnp.zeros((), values.dtype))
            return self._checked(placed, indices).reshape(self.size)

        return [jax.vmap(one)(indices, values)]

    def take(self, target: Target, _: Geometry, indices: Array, planes: Array) -> list[Array]:
        """The transpose of `place`."""

        def one(indices: Array, plane: Array) -> Array:
            is_last = self._last(indices)[indices] == _numbers(indices)
            return self._checked(jnp.where(is_last, plane.ravel()[indices], 0), indices)

        return [jax.vmap(one)(indices, planes)]

    def _last(self, indices: Array) -> Array:
        """For each pixel, the last value that names it, or -1. A plain scatter may keep any."""
        none = jnp.full(math.prod(self.size), -1, np.int32)
        return none.at[indices].max(_numbers(indices), wrap_negative_indices=False)

    def _checked(self, a: Array, indices: Array) -> Array:
        if dtypes.kind(a.dtype) < dtypes.FLOAT:
            return a
        inside = (indices.min() >= 0) & (indices.max() < math.prod(self.size))
        return a * jnp.where(inside, 1, jnp.nan).astype(a.dtype)


def _numbers(a: Array) -> Array:
    return jnp.arange(a.size, dtype=np.int32).reshape(a.shape)
