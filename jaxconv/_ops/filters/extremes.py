"""The largest or the smallest value of each window: dilation and erosion. A NaN always wins."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.loops import materialize
from jaxconv._arrays.walk import Taps, walk
from jaxconv._ops.filters.integers import stored
from jaxconv._ops.filters.ranks import picked
from jaxconv._ops.layout import Layout
from jaxconv._ops.pool import functions as pools
from jaxconv._ops.programs import either
from jaxconv._spec import Geometry, Shape, Target, dtypes
from jaxconv._windows.filter import Filter

_TABLE = 8  # Storing the extremes of runs costs as much as this many taps. It is set by hand.


def of_line(op: Any, x: Array, fill: Any, g: Geometry) -> Array:
    """`op`, which is `lax.max` or `lax.min`, over whole windows along one axis."""
    return Filter(_line, x.dtype, (op,), 3)(x, g, fill)


def _line(images: Array, g: Geometry, target: Target, op: Any) -> Array:
    """Runs give the values up to six times as fast. A pool's gradient needs no scatter."""
    reverse = lax.neg if dtypes.kind(images.dtype) == dtypes.FLOAT else lax.bitwise_not
    y = pools.maximum(g, Layout(False, g.rank), images if op is lax.max else reverse(images))
    values = _by_runs(lax.stop_gradient(images), g, target, op, np.arange(g.taps))
    return either(values, y if op is lax.max else reverse(y))


def of_taps(op: Any, x: Array, fill: Any, g: Geometry, taps: Shape) -> Array:
    """`op` over the `taps` of each window."""
    return Filter(_by_runs, x.dtype, (op, taps), 3 if len(taps) <= _TABLE else 5)(x, g, fill)


def _at_once(images: Array, g: Geometry, target: Target, op: Any, taps: Shape, *lift: Array) -> Any:
    return picked(lambda found: found.reduce(op), images, g, target, taps, *lift)


def _by_runs(images: Array, g: Geometry, target: Target, op: Any, taps: Any) -> Array:
    """Reads each row of a footprint as a few overlapping runs, so a disk costs its diameter.

    The runs have 1, 4, 16 or more pixels. The extremes of each length come from four shorter ones.
    """
    rows = np.isin(np.arange(g.taps), taps).reshape(-1, g.kernel[-1])
    row, ends = np.argwhere(np.diff(rows, prepend=False, append=False)).T
    row, start, size, y, length = row[::2], ends[::2], ends[1::2] - ends[::2], None, 1
    while row.size:
        reads, long = (size - 1) // length + 1, size >= 4 * length
        long &= (3 * reads // 4)[long].sum() > _TABLE
        chosen = tuple(
            int(r * g.kernel[-1] + first + min(i * length, n - length))
            for r, first, n, count in zip(*(a[~long] for a in (row, start, size, reads)))
            for i in range(count)
        )
        if chosen:
            part = _at_once(images, g, target, op, chosen)
            y = part if y is None else jnp.where((op(y, part) == y) | (y != y), y, part)
        row, start, size = row[long], start[long], size[long]
        if row.size:
            *outer, a = g.axes
            four = a.replace(kernel=4, dilation=a.dilation * length)
            along = Geometry((*(each.replace(kernel=1) for each in outer), four))
            images = _at_once(images, along, target, op, (0, 1, 2, 3))
            g = Geometry((*outer, a.replace(size=four.out, kernel=a.kernel - 3 * length)))
            length *= 4
    return jnp.asarray(y)


def lifted(op: Any, x: Array, fill: Any, g: Geometry, taps: Shape, lift: Any, dtype: Any) -> Array:
    """`op` over the `taps`, each with its entry of `lift` added. Integers are stored as `dtype`."""
    if dtypes.kind(x.dtype) == dtypes.FLOAT:
        f = Filter(_at_once, x.dtype, (op, taps), 4)
        return f(x, g, fill, lift.astype(dtypes.widened(x.dtype)))
    f = Filter(_lifted_integers, dtype, (op, taps, x.dtype, dtype), in_float64=True)
    return f(x, g, fill, lift)


def _lifted_integers(images: Array, g: Geometry, target: Target, *options: Any) -> Array:
    """SciPy lifts the first tap in float64, and the others in the integer type, which wraps."""
    op, taps, given, dtype, lift = options

    def extreme(wide: Taps, narrow: Taps) -> Array:
        y, steps = wide.read(taps[0]) + lift[taps[0]], stored(lift, given)
        rest = narrow.map(lambda pixels, tap: pixels + steps[tap]).among(taps[1:])
        return stored(op(y, rest.reduce(op).astype(y.dtype)) if taps[1:] else y, dtype)

    return walk(extreme, g, target, images, materialize(lambda a: a.astype(given), target, images))
