"""From the checked options of a filter to sums and ranks over windows.

As in SciPy, each step stores its result as `output`, and bools are bytes until the filter ends.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._ops.filters import extremes, integers, linear, ranks
from jaxconv._ops.filters.integers import stored
from jaxconv._ops.options import each_axis
from jaxconv._spec import Geometry, dtypes
from jaxconv.compat._ndimage.arguments import (
    by_axis,
    expanded,
    fill,
    filtered_axes,
    is_traced,
    numbers,
    windows,
    working,
)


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


def extreme(op: Any, x: Any, size: Any, footprint: Any, lift: Any, cval: Any, *rest: Any) -> Array:
    """`lax.max` or `lax.min` over windows. The `rest` is `output`, `mode`, `origin` and `axes`."""

    def fill_in(x: Array, g: Geometry) -> Any:
        """A value that never wins need not fit the type."""
        if dtypes.kind(x.dtype) > dtypes.INTEGER or is_traced(cval):
            return fill(cval, x, g)
        value, info = np.asarray(jax.device_get(cval)).item(), jnp.iinfo(x.dtype)
        return fill(max(value, info.min) if op is lax.max else min(value, info.max), x, g)

    def pool(x: Array, g: Geometry, dtype: np.dtype) -> Array:
        x = x.astype(dtypes.promoted(x.dtype, dtype))  # `cval` may fit only one of the two.
        return stored(extremes.of_line(op, x, fill_in(x, g), g), dtype)

    if lift is None and (footprint is None or footprint.all()):
        return over_box(pool, x, size if footprint is None else footprint.shape, *rest)
    g, taps, dtype = _placed(x, footprint, *rest)
    if lift is None:
        return stored(extremes.of_taps(op, x, fill_in(x, g), g, taps), dtype)
    return stored(extremes.lifted(op, x, fill(cval, x, g), g, taps, lift.ravel(), dtype), dtype)


def ranked(rank: Any, x: Any, size: Any, footprint: Any, cval: Any, *rest: Any) -> Array:
    """`rank` goes from the number of taps to an index. The `rest` is as in `extreme`."""
    output, mode, origin, axes = rest
    if footprint is None:
        footprint = np.ones(each_axis("size", size, len(filtered_axes(axes, x))))
    count = int((footprint := chosen(footprint)).sum())
    if 0 < (index := rank(count)) < count - 1:
        g, taps, dtype = _placed(x, footprint, *rest)
        return stored(ranks.ranked(x, fill(cval, x, g), g, taps, index), dtype)
    # SciPy calls its minimum or its maximum, with the axes in order.
    rows = sorted(expanded(x, axes, mode=mode, origin=origin))
    axes, mode, origin = list(zip(*rows)) or [(), (), ()]
    op = lax.max if index else lax.min
    return extreme(op, x, None, footprint, None, cval, output, mode, origin, axes)


def chosen(footprint: Any) -> Any:
    return None if footprint is None else np.asarray(numbers(footprint) != 0)


def _placed(x: Any, footprint: Any, output: Any, mode: Any, origin: Any, axes: Any) -> Any:
    """The windows of a footprint, its taps, and the type to store."""
    _require_real(output)
    taps = tuple(np.flatnonzero(footprint).tolist())
    return windows(x, axes, footprint.shape, origin, mode), taps, working(output)


def _require_real(dtype: np.dtype) -> None:
    """SciPy refuses this too, but `like_scipy` misses it, since its array is empty."""
    if dtype.kind == "c":
        raise RuntimeError(f"output={dtype} is not supported on real operands. Pass a real dtype.")
