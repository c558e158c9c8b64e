"""Weighted sums over windows: by `conv`, by a pool, or tap by tap where weights are zero."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._arrays.loops import read
from jaxconv._arrays.walk import Taps, walk
from jaxconv._ops.conv import conv
from jaxconv._primitive import windowed
from jaxconv._spec import Geometry, Shape, Target, dtypes
from jaxconv._windows.filter import Filter
from jaxconv._windows.pool import Pool


def weighted_sum(x: Array, weights: Any, g: Geometry, fill: Any, taps: Shape | None) -> Array:
    """The correlation with flat `weights`. If `taps` are given, it reads only those."""
    weights = weights.astype(dtypes.widened(x.dtype))
    if taps is None:
        precision = dtypes.precision(None, unset="highest")
        return Filter(_dense, x.dtype, (precision,))(x, g, fill, weights)
    if not taps:
        return jnp.zeros_like(x)
    return Filter(_stencil, x.dtype, (taps,))(x, g, fill, weights[list(taps)])


def mean(x: Array, g: Geometry, fill: Any) -> Array:
    return Filter(_mean, x.dtype)(x, g, fill)


def _mean(images: Array, g: Geometry, _: Target) -> Array:
    pool = Pool(g.taps)
    return pool.run(pool.collect, g, images.dtype, images)


def _dense(images: Array, g: Geometry, _: Target, precision: Any, weights: Array) -> Array:
    return conv(images, weights.reshape(*g.kernel, 1, 1), dilation=g.dilation, precision=precision)


def _stencil(images: Array, g: Geometry, _: Target, taps: Shape, weights: Array) -> Array:
    """A sum over some of the taps. Its transpose is the mirrored stencil, and so is as fast."""

    def program(mirrored: bool, target: Target, g: Geometry, weights: Array, x: Array) -> Any:
        def total(found: Taps) -> Array:
            chosen = (found.reversed() if mirrored else found).among(taps)
            return chosen.map(lambda pixels, i: pixels * read(weights, [i], (1,))[0]).reduce()

        # Unless it is stored, the gradient is computed only where the padding's transpose reads it.
        return [walk(total, g.mirrored() if mirrored else g, target, x, stored=not mirrored)]

    pair = functools.partial(program, False), functools.partial(program, True)
    cell = windowed.Cell((*g.out, 1), images.dtype)
    return windowed.run("stencil", pair[0], g, "-xy", cell, weights, images, linear=pair)
