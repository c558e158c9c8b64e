"""Weighted sums over windows: by `conv`, by a pool, or tap by tap where weights are zero."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arrays import shifts
from jaxconv._arrays.loops import Index, entry, materialize, sum_terms
from jaxconv._arrays.padding import pad_zeros
from jaxconv._ops.conv import conv
from jaxconv._ops.pool.functions import avg_pool
from jaxconv._ops.programs import compiled
from jaxconv._primitive import windowed
from jaxconv._primitive.leading_axes import Mapped
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import Shape
from jaxconv._spec.target import Target
from jaxconv.compat._ndimage import arguments, integers
from jaxconv.compat._ndimage.frames import on_images, without_padding


def weighted_sum(
    x: Array, weights: Any, g: Geometry, dtype: np.dtype, cval: Any, is_line: bool
) -> Array:
    """The correlation with flat `weights`. SciPy skips weights of zero, but not on a line."""
    concrete, taps = isinstance(weights, np.ndarray), None
    if concrete and not is_line and not (kept := abs(weights) > np.finfo(float).eps).all():
        taps = tuple(np.flatnonzero(kept).tolist())
    if dtypes.kind(dtype) < dtypes.FLOAT:
        return integers.weighted_sum(x, weights, g, dtype, cval, taps, pairs=concrete and is_line)
    x = x.astype(dtypes.promoted(x.dtype, dtype))
    fill = arguments.fill(cval, x, g)
    if taps is None:
        return _dense(x, weights.astype(dtypes.widened(x.dtype)), fill, g).astype(dtype)
    y = _sparse(x, fill, g, taps, tuple(weights[kept].tolist())) if taps else jnp.zeros_like(x)
    return y.astype(dtype)


def mean(x: Array, g: Geometry, dtype: np.dtype, cval: Any) -> Array:
    if dtypes.kind(dtype) < dtypes.FLOAT:
        return integers.mean(x, g, dtype, cval)
    x = x.astype(dtypes.promoted(x.dtype, dtype))
    return _mean(x, arguments.fill(cval, x, g), g).astype(dtype)


@compiled(2)
def _mean(x: Array, fill: Array, g: Geometry) -> Array:
    return on_images(lambda a, g: avg_pool(a, g.kernel, stride=1, dilation=g.dilation), x, g, fill)


@compiled(3)
def _dense(x: Array, weights: Array, fill: Array, g: Geometry) -> Array:
    def compute(images: Array, g: Geometry, weights: Array) -> Array:
        options: dict[str, Any] = {"dilation": g.dilation, "preferred_element_type": x.dtype}
        kernel = weights.reshape(*g.kernel, 1, 1)
        return conv(images.astype(kernel.dtype), kernel, precision=precision, **options)

    precision = dtypes.precision(None, unset="highest")
    return on_images(compute, x, g, fill, weights)


@compiled(2, 3, 4)
def _sparse(x: Array, fill: Array, g: Geometry, taps: Shape, weights: tuple[complex, ...]) -> Array:
    def compute(images: Array, g: Geometry) -> Array:
        stencil = _Stencil(without_padding(g), taps, weights)
        cells, mapped = (windowed.Cell((*g.out, 1), x.dtype),), Mapped((True,), (True,))
        f = windowed.Windowed("stencil", stencil, mapped, cells, 1, linear=(stencil, stencil.T))
        return windowed.run(f, images.ndim - g.rank - 1, images)[0]

    return on_images(compute, x, g, fill)


@dataclasses.dataclass(frozen=True)
class _Stencil:
    """A sum over some of the taps. Its transpose is the mirrored stencil, and so is as fast."""

    g: Geometry
    taps: Shape
    weights: tuple[complex, ...]

    @property
    def T(self) -> "_Stencil":
        mirrored = tuple(self.g.taps - 1 - tap for tap in self.taps)
        return _Stencil(self.g.mirrored(), mirrored, self.weights)

    def __call__(self, target: Target, images: Array) -> list[Array]:
        (g, row), wide = (
            shifts.in_rows(self.g, images.shape[0], target),
            dtypes.widened(images.dtype),
        )
        if any(map(any, g.padding)):  # Fused into the slices, padding can be many times slower.
            images = materialize(lambda a: pad_zeros(a, g.padding), target, images)
        read = shifts.slicer(images, g)
        taps, weights = np.array(self.taps, np.int32), np.array(self.weights, wide)

        def term(i: Index) -> Array:
            pixels = read(entry(taps, i)).astype(wide)
            return entry(weights, i) * (pixels.reshape(-1, row) if row else pixels)

        total = functools.partial(sum_terms, len(taps), term)
        if not row:
            return [total()]
        return [shifts.from_rows(lambda: materialize(total, target), self.g, 1, target)]
