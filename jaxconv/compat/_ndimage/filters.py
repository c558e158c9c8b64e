"""From the checked options of a filter to its sums or ranks, axis by axis or at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._spec import dtypes
from jaxconv.compat._ndimage import linear, ranks
from jaxconv.compat._ndimage.arguments import (
    by_axis,
    fill,
    filtered_axes,
    is_traced,
    numbers,
    windows,
)


def correlate(
    x: Any,
    weights: Any,
    axes: Any,
    mode: str,
    cval: Any,
    origin: Any = 0,
    flips: bool = False,
    along_line: bool = False,
) -> Array:
    """`flips` makes it a convolution. `along_line` makes it one of SciPy's 1-D functions."""
    g = windows(x, axes, weights.shape, origin, mode)
    if flips:
        weights, g = weights.ravel()[::-1], g.map(lambda a: a.replace(low=a.high, high=a.low))
    if jnp.iscomplexobj(weights):
        wide = np.promote_types(dtypes.widened(x.dtype), np.complex64)
        x = x.astype(jax.dtypes.canonicalize_dtype(wide))
    return as_bytes(lambda x: linear.weighted_sum(x, weights.ravel(), g, cval, along_line), x)


def in_turn(x: Any, stages: list[tuple[int, Any, str]], cval: Any) -> Array:
    """`correlate1d` with each `(axis, weights, mode)`."""

    def step(x: Array, stage: tuple[int, Any, str]) -> Array:
        return correlate(x, numbers(stage[1]), stage[0], stage[2], cval, along_line=True)

    return as_bytes(lambda x: functools.reduce(step, stages, x), x)


def as_bytes(f: Callable[[Array], Array], x: Any) -> Array:
    """`f(x)`. SciPy computes with bools as it does with bytes, from the first axis to the last."""
    return f(x.astype(np.uint8)) != 0 if x.dtype == bool else f(x)


def gaussian(sigma: Any, order: int, truncate: float, radius: int | None) -> Any:
    """The weights that correlate with a derivative of a normalised Gaussian."""
    if is_traced(sigma) and radius is None:
        raise TypeError("a traced sigma needs a static radius, such as radius=8 for sigma up to 2.")
    xp, sigma = (jnp, sigma) if is_traced(sigma) else (np, float(sigma))
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    at, variance = np.arange(-radius, radius + 1.0), sigma * sigma
    bell = xp.exp(-0.5 / variance * at**2)
    before, weights = 0, bell / bell.sum()
    for n in range(order):  # The recurrence of Hermite's polynomials.
        before, weights = weights, (at * weights - n * before) / variance
    return weights


def over_box(f: Any, x: Array, size: Any, mode: Any, origin: Any, axes: Any) -> Array:
    """`f(x, windows)` along each axis in turn."""
    options = {"size": size, "origin": origin, "mode": mode}
    for axis, side, shift, name in by_axis(filtered_axes(axes, x), **options):
        x = f(x, windows(x, axis, (int(side),), shift, name)) if side > 1 else x
    return x


def extreme(largest: bool, x: Any, size: Any, footprint: Any, *rest: Any) -> Array:
    """A maximum or a minimum. `rest` is `(mode, cval, origin, axes)`, as for `ranked`."""
    mode, cval, origin, axes = rest
    if dtypes.kind(x.dtype) == dtypes.INTEGER and not is_traced(cval):
        info = jnp.iinfo(x.dtype)  # A value that never wins need not fit the type.
        cval = max(cval, info.min) if largest else min(cval, info.max)
    if footprint is not None and not (footprint := np.asarray(footprint, bool)).all():
        return ranked(largest * (footprint.sum() - 1), x, footprint, mode, cval, origin, axes)

    def pool(x: Array, g: Any) -> Array:
        return ranks.extreme(x, fill(cval, x, g), g, largest)

    return over_box(pool, x, size if footprint is None else footprint.shape, mode, origin, axes)


def ranked(rank: Any, x: Any, footprint: np.ndarray, *rest: Any) -> Array:
    mode, cval, origin, axes = rest
    g, taps = windows(x, axes, footprint.shape, origin, mode), np.flatnonzero(footprint)
    return ranks.ranked(x, fill(cval, x, g), g, tuple(taps.tolist()), int(rank))
