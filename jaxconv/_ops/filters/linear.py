"""Weighted sums over windows: by `conv`, by a pool, or tap by tap where weights are zero."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._arrays.loops import read
from jaxconv._arrays.walk import Taps, walk
from jaxconv._ops.conv import conv
from jaxconv._primitive import windowed
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import Shape
from jaxconv._spec.target import Target
from jaxconv._windows.filter import Filter
from jaxconv._windows.pool import Pool


def weighted_sum(x: Array, weights: Any, g: Geometry, fill: Any, taps: Shape | None) -> Array:
    """The correlation with flat `weights`. If `taps` are given, it reads only those."""
    weights = weights.astype(dtypes.widened(x.dtype))
    if taps is None:
        return Filter(_Dense(dtypes.precision(None, unset="highest")), x.dtype)(x, g, fill, weights)
    if not taps:
        return jnp.zeros_like(x)
    return Filter(_Stencil(taps), x.dtype)(x, g, fill, weights[list(taps)])


def mean(x: Array, g: Geometry, fill: Any) -> Array:
    return Filter(_mean, x.dtype)(x, g, fill)


def _mean(images: Array, g: Geometry, _: Target) -> Array:
    pool = Pool(g.taps)
    return pool.run(pool.collect, g, images.dtype, images)


@dataclasses.dataclass(frozen=True)
class _Dense:
    precision: Any

    def __call__(self, images: Array, g: Geometry, _: Target, weights: Array) -> Array:
        kernel = weights.reshape(*g.kernel, 1, 1)
        return conv(images, kernel, dilation=g.dilation, precision=self.precision)


@dataclasses.dataclass(frozen=True)
class _Stencil:
    """A sum over some of the taps. Its transpose is the mirrored stencil, and so is as fast."""

    taps: Shape

    def __call__(self, images: Array, g: Geometry, _: Target, weights: Array) -> Array:
        cell, pair = windowed.Cell((*g.out, 1), images.dtype), (self._sum, self._transposed)
        return windowed.run("stencil", self._sum, g, "-xy", cell, weights, images, linear=pair)

    def _sum(self, target: Target, g: Geometry, weights: Array, images: Array) -> list[Array]:
        def total(taps: Taps) -> Array:
            return taps.among(self.taps).map(lambda a, i: a * read(weights, [i], (1,))[0]).reduce()

        return [walk(total, g, target, images)]

    def _transposed(self, target: Target, g: Geometry, weights: Array, dy: Array) -> list[Array]:
        mirrored = _Stencil(tuple(g.taps - 1 - tap for tap in self.taps))
        return mirrored._sum(target, g.mirrored(), weights, dy)
