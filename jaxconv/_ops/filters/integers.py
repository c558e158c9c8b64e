"""Weighted sums that are stored as integers, rounded as SciPy rounds them.

SciPy sums in float64 and cuts off the fraction. On a flat region of 100, weights that add up to one
give 100 or 99.99999999999999, and so 100 or 99. Agreeing with it therefore takes the same
operations in the same order, each rounded once. That is done here whether or not JAX has x64 on.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arrays.loops import Index, entry, materialize
from jaxconv._arrays.walk import Taps, walk
from jaxconv._spec import Geometry, Target, dtypes
from jaxconv._windows.filter import Filter
from jaxconv._windows.reductions import collect


def weighted_sum(
    x: Array, weights: Any, g: Geometry, dtype: np.dtype, cval: Any, taps: Any, pairs: bool
) -> Array:
    """`taps` are those to add, or None for all. `pairs` asks for the order of `correlate1d`."""
    order, sign = _in_pairs(weights) if pairs else (range(g.taps) if taps is None else taps, 0)
    f = Filter(_ordered_sum, dtype, (tuple(order), sign, dtype), in_float64=True)
    return f(x, g, cval, weights)


def mean(x: Array, g: Geometry, dtype: np.dtype, cval: Any) -> Array:
    return Filter(_mean, dtype, (dtype,), in_float64=True)(x, g, cval)


def _in_pairs(weights: np.ndarray) -> tuple[list[int], int]:
    """The order of the taps, and the sign with which each is first added to its mirror image."""
    n, half = len(weights), len(weights) // 2
    for sign in (1, -1) if n % 2 else ():
        if not (abs(weights[:half] - sign * weights[:half:-1]) > np.finfo(float).eps).any():
            return [half, *range(half)], sign
    return [n - 1, *range(n - 1)], 0


def _mean(images: Array, g: Geometry, target: Target, dtype: np.dtype) -> Array:
    """Sums of integers are exact in any order. But XLA may multiply by a rounded `1 / taps`."""

    def cut_off(sums: Array) -> Array:
        near = jnp.round(sums / g.taps)
        return stored(jnp.where(abs(near * g.taps) > abs(sums), near - jnp.sign(near), near), dtype)

    return materialize(cut_off, target, collect(images, None, g, target))


def _ordered_sum(
    images: Array, g: Geometry, target: Target, order: Any, sign: int, dtype: Any, weights: Array
) -> Array:
    def total(taps: Taps) -> Array:
        def add(total: Array, pixels: Array, i: Index) -> Array:
            tap = entry(np.array(order, np.int32), i)
            if sign and not (isinstance(i, int) and i == 0):  # The centre has no pair.
                pixels += sign * taps.reversed().read(tap)
            # The selection keeps the product from joining the sum in one fused multiply-add.
            product = pixels * weights[tap]
            return total + jnp.where(jnp.isnan(product), jnp.inf, product)

        return stored(taps.among(order).fold(add, jnp.zeros_like(taps.read(0))), dtype)

    return walk(total, g, target, images)


def stored(a: Array, dtype: np.dtype) -> Array:
    """`a` as `dtype`. An integer loses the fraction and wraps round, where XLA would saturate."""
    if dtypes.kind(dtype) != dtypes.INTEGER or dtypes.kind(a.dtype) < dtypes.FLOAT:
        return a.astype(dtype)
    wide = dtypes.canonical(np.int32 if dtype.itemsize < 4 else int)
    if dtype.itemsize < wide.itemsize:
        return a.astype(wide).astype(dtype)
    size = abs(a).astype(f"u{wide.itemsize}")
    return jnp.where(a < 0, -size, size).astype(dtype)


def square_root(a: Array) -> Array:
    """In the type of `a`. An integer's root is cut off, and a float's has no slope at zero."""
    if dtypes.kind(a.dtype) != dtypes.INTEGER:
        zero = a == 0
        return a if a.dtype == bool else jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, a)))
    a = jnp.maximum(a, 0)
    near = jnp.round(jnp.sqrt(a.astype(float))).astype(a.dtype)
    return near - (near > a // jnp.maximum(near, 1)).astype(a.dtype)
