"""From the checked options of a filter to sums and ranks over windows.

As in SciPy, each step stores its result as `output`, and bools are bytes until the filter ends.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._ops.filters import integers, linear, ranks
from jaxconv._ops.filters.integers import stored
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv.compat._ndimage.arguments import by_axis, fill, is_traced, numbers, windows, working


def weighed(
    x: Any,
    weights: Any,
    axes: Any,
    output: np.dtype,
    mode: str,
    cval: Any,
    origin: Any = 0,
    flips: bool = False,
    is_line: bool = True,
) -> Array:
    """A correlation. `flips` makes it a convolution, and `is_line` one of SciPy's 1-D functions."""
    weights, dtype = numbers(weights), working(output)
    if not (jnp.iscomplexobj(x) or jnp.iscomplexobj(weights)):
        _require_real(dtype)
    g, flat = windows(x, axes, weights.shape, origin, mode), weights.ravel()
    flat = flat[::-1] if flips else flat.conj()
    g = g.map(lambda a: a.replace(low=a.high, high=a.low)) if flips else g
    concrete, taps = isinstance(flat, np.ndarray), None
    if concrete and not is_line and not (kept := abs(flat) > np.finfo(float).eps).all():
        taps = tuple(np.flatnonzero(kept).tolist())  # SciPy skips zeros, but not on a line.
    if dtypes.kind(dtype) < dtypes.FLOAT:
        return integers.weighted_sum(x, flat, g, dtype, numbers(cval), taps, concrete and is_line)
    x = x.astype(dtypes.promoted(x.dtype, dtype))
    return linear.weighted_sum(x, flat, g, fill(cval, x, g), taps).astype(dtype)


def mean(cval: Any, x: Array, g: Geometry, dtype: np.dtype) -> Array:
    if dtypes.kind(dtype) < dtypes.FLOAT:
        return integers.mean(x, g, dtype, numbers(cval))
    x = x.astype(dtypes.promoted(x.dtype, dtype))
    return linear.mean(x, g, fill(cval, x, g)).astype(dtype)


def over_box(f: Any, x: Any, size: Any, output: Any, mode: Any, origin: Any, axes: Any) -> Array:
    """`f(x, windows, dtype)` along each axis on which the box is wider than one pixel."""
    for axis, n, *rest in by_axis(x, axes, size=size, origin=origin, mode=mode):
        x = f(x, windows(x, axis, (int(n),), *rest), working(output)) if n > 1 else x
    return x


def extreme(largest: bool, x: Any, size: Any, footprint: Any, cval: Any, *options: Any) -> Array:
    """`options` are `output`, `mode`, `origin` and `axes`."""

    def fill_in(dtype: np.dtype) -> Any:
        """A value that never wins need not fit the type."""
        if dtypes.kind(dtype) > dtypes.INTEGER or is_traced(cval):
            return cval
        value, info = np.asarray(jax.device_get(cval)).item(), jnp.iinfo(dtype)
        return max(value, info.min) if largest else min(value, info.max)

    if footprint is not None and not (footprint := numbers(footprint) != 0).all():
        return ranked(largest * (footprint.sum() - 1), x, footprint, fill_in(x.dtype), *options)

    def pool(x: Array, g: Geometry, dtype: np.dtype) -> Array:
        x = x.astype(dtypes.promoted(x.dtype, dtype))  # `cval` may fit only one of the two.
        return stored(ranks.extreme(x, fill(fill_in(x.dtype), x, g), g, largest), dtype)

    return over_box(pool, x, size if footprint is None else footprint.shape, *options)


def ranked(
    rank: Any, x: Any, footprint: Any, cval: Any, output: Any, mode: str, origin: Any, axes: Any
) -> Array:
    _require_real(output)
    g, taps = windows(x, axes, footprint.shape, origin, mode), np.flatnonzero(footprint).tolist()
    return stored(ranks.ranked(x, fill(cval, x, g), g, tuple(taps), int(rank)), working(output))


def _require_real(dtype: np.dtype) -> None:
    """SciPy refuses this too, but `like_scipy` misses it, since its array is empty."""
    if dtype.kind == "c":
        raise RuntimeError(f"output={dtype} is not supported on real operands. Pass a real dtype.")
