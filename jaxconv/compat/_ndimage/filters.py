"""From the checked options of a filter to its stages, each a sum or a rank over windows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._ops.filters import integers, linear, ranks
from jaxconv._ops.filters.integers import stored
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv.compat._ndimage.arguments import (
    by_axis,
    fill,
    filtered_axes,
    is_traced,
    numbers,
    windows,
)

Stage = Callable[[Array, np.dtype], Array]  # It filters an array, and returns that dtype.


def in_turn(x: Any, stages: Sequence[Stage], output: np.dtype) -> Array:
    """As in SciPy, each stage stores its result as `output`, and bools are bytes until the end."""
    if not stages:
        return stored(x, output)
    given, dtype = (np.dtype(np.uint8) if d == np.bool_ else d for d in (x.dtype, output))
    return functools.reduce(lambda y, f: f(y, dtype), stages, x.astype(given)).astype(output)


def weighing(
    weights: Any,
    axes: Any,
    mode: str,
    cval: Any,
    origin: Any = 0,
    flips: bool = False,
    is_line: bool = False,
) -> Stage:
    """A correlation. `flips` makes it a convolution, and `is_line` one of SciPy's 1-D functions."""
    weights = numbers(weights)

    def stage(x: Array, dtype: np.dtype) -> Array:
        if not (jnp.iscomplexobj(x) or jnp.iscomplexobj(weights)):
            _require_real(dtype)
        g, flat = windows(x, axes, weights.shape, origin, mode), weights.ravel()
        if flips:
            flat, g = flat[::-1], g.map(lambda a: a.replace(low=a.high, high=a.low))
        concrete, taps = isinstance(flat, np.ndarray), None
        if concrete and not is_line and not (kept := abs(flat) > np.finfo(float).eps).all():
            taps = tuple(np.flatnonzero(kept).tolist())  # SciPy skips zeros, but not on a line.
        if dtypes.kind(dtype) < dtypes.FLOAT:
            return integers.weighted_sum(x, flat, g, dtype, cval, taps, concrete and is_line)
        x = x.astype(dtypes.promoted(x.dtype, dtype))
        return linear.weighted_sum(x, flat, g, fill(cval, x, g), taps).astype(dtype)

    return stage


along_line = functools.partial(weighing, is_line=True)


def mean(cval: Any, x: Array, g: Geometry, dtype: np.dtype) -> Array:
    if dtypes.kind(dtype) < dtypes.FLOAT:
        return integers.mean(x, g, dtype, cval)
    x = x.astype(dtypes.promoted(x.dtype, dtype))
    return linear.mean(x, g, fill(cval, x, g)).astype(dtype)


def over_box(f: Any, x: Any, size: Any, mode: Any, origin: Any, axes: Any) -> list[Stage]:
    """A stage `f(x, windows, dtype)` for each axis on which the box is wider than one pixel."""

    def stage(g: Geometry) -> Stage:
        return lambda x, dtype: f(x, g, dtype)

    options = by_axis(filtered_axes(axes, x), size=size, origin=origin, mode=mode)
    return [stage(windows(x, axis, (int(n),), *rest)) for axis, n, *rest in options if n > 1]


def extremes(
    largest: bool, x: Any, size: Any, footprint: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> list[Stage]:
    def fill_in(dtype: np.dtype) -> Any:
        """A value that never wins need not fit the type."""
        if dtypes.kind(dtype) > dtypes.INTEGER or is_traced(cval):
            return cval
        info = jnp.iinfo(np.uint8 if dtype == np.bool_ else dtype)
        value = np.asarray(jax.device_get(cval)).item()
        return max(value, info.min) if largest else min(value, info.max)

    if footprint is not None and not (footprint := numbers(footprint) != 0).all():
        rank = largest * (footprint.sum() - 1)
        return [ranking(rank, footprint, mode, fill_in(x.dtype), origin, axes)]

    def pool(x: Array, g: Geometry, dtype: np.dtype) -> Array:
        x = x.astype(dtypes.promoted(x.dtype, dtype))  # `cval` may fit only one of the two.
        return stored(ranks.extreme(x, fill(fill_in(x.dtype), x, g), g, largest), dtype)

    return over_box(pool, x, size if footprint is None else footprint.shape, mode, origin, axes)


def ranking(
    rank: Any, footprint: np.ndarray, mode: str, cval: Any, origin: Any, axes: Any
) -> Stage:
    def stage(x: Array, dtype: np.dtype) -> Array:
        _require_real(dtype)
        g, taps = windows(x, axes, footprint.shape, origin, mode), np.flatnonzero(footprint)
        return stored(ranks.ranked(x, fill(cval, x, g), g, tuple(taps.tolist()), int(rank)), dtype)

    return stage


def _require_real(dtype: np.dtype) -> None:
    """SciPy refuses this too, but `like_scipy` misses it, since its array is empty."""
    if dtype.kind == "c":
        raise RuntimeError(f"output={dtype} is not supported on real operands. Pass a real dtype.")
