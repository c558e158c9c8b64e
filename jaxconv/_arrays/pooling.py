"""Maxima and sums over windows, and their derivatives without a scatter.

Images are `(N, *size, C)`. The derivative of a maximum is a sum in which only each window's winning
tap counts, so `collect` and its transpose `spread` serve both.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import gather, shifts
from jaxconv._arrays.loops import (
    CHUNK,
    UNROLL,
    Index,
    fold_terms,
    interleave,
    materialize,
    positions,
    sum_terms,
)
from jaxconv._arrays.overlap_add import sum_over_windows
from jaxconv._arrays.padding import extend, extend_transpose, pad_zeros
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import ceil_div
from jaxconv._spec.target import Target

_SHORT_ROW = 8  # A gather of fewer channels than this is not vectorised.


def maximum(g: Geometry, dtype: np.dtype, target: Target, x: Array) -> Array:
    x, g, least = extend(x, g), g.extended(), lowest(dtype)
    if _by_lax(x, g, target):
        return _reduce_window(x, least, _larger, g)
    # A maximum of slices of a padded image is at times a hundred times slower than this.
    read = gather.numbered_taps(x, g)
    terms = (jnp.where(gather.reads_image(g, tap), read(tap), least) for tap in range(g.taps))
    return materialize(lambda: functools.reduce(lax.max, terms), target)


def winners(g: Geometry, dtype: np.dtype, target: Target, x: Array) -> Array:
    """The first tap of each window that holds its maximum or a NaN; -1 if all are padding."""
    x, g = extend(x, g), g.extended()
    read, shape = _reader(x, g, target), (x.shape[0], *g.out, x.shape[-1])
    loops = g.taps > CHUNK  # A longer running maximum would store every tap that it reads.

    def step(number: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        best, winner = carry
        tap = g.taps - 1 - number  # Going backward, a tie falls to the earlier tap.
        value = read(tap)
        wins = gather.reads_image(g, tap) & ((value >= best) | (value != value))
        best = best if loops else jnp.where(wins, value, best)
        return best, jnp.where(wins, jnp.asarray(tap, dtype), winner)

    def compute() -> Array:
        best = maximum(g, x.dtype, target, x) if loops else jnp.full(shape, lowest(x.dtype))
        return fold_terms(g.taps, step, (best, jnp.full(shape, -1, dtype)))[1]

    return materialize(compute, target)


def collect(g: Geometry, dtype: np.dtype, target: Target, *arrays: Array) -> Array:
    """Sums each window of `dx`. Takes `(dx,)`, or `(winners, dx)` for the winners alone."""
    won, dx = _steered(*arrays)
    dx, g = extend(dx, g), g.extended()
    if won is None and _by_lax(dx, g, target):
        return _reduce_window(dx.astype(dtype), np.zeros((), dtype), lax.add, g)
    read = gather.numbered_taps(dx, g)

    def term(tap: Index) -> Array:
        return _if_won(read(tap), won, tap).astype(dtype)

    return materialize(lambda: sum_terms(g.taps, term), target)


def spread(g: Geometry, dtype: np.dtype, target: Target, *arrays: Array) -> Array:
    """The transpose of `collect`. Takes `(dy,)` or `(winners, dy)`.

    lax's gradient of a maximum is never used: it passes over a NaN, lets padding win a tie, and
    sums narrow floats in their own type.
    """
    won, dy = _steered(*arrays)
    inner, dy = g.extended(), dy.astype(dtypes.widened(dy.dtype))
    lax_can = won is None and dtypes.kind(dtype) >= dtypes.FLOAT and max(g.dilation) == 1
    if target.pools_fast and lax_can:
        x = jnp.zeros((dy.shape[0], *inner.size, dy.shape[-1]), dy.dtype)
        (dx,) = jax.vjp(functools.partial(collect, inner, dy.dtype, target), x)[1](dy)
    elif target.fuses_slices and shifts.worth_placing(inner):
        terms = (shifts.place(_if_won(dy, won, tap), tap, inner) for tap in range(g.taps))
        dx = functools.reduce(lax.add, terms)
    elif dy.shape[-1] < _SHORT_ROW and max(g.taps, math.prod(g.stride)) <= UNROLL:
        dx = _spread_by_phase(dy, won, inner, target)
    else:
        dx = materialize(lambda: _spread_by_gather(dy, won, inner), target)
    return extend_transpose(dx, g).astype(dtype)


def _steered(*arrays: Array) -> tuple[Array | None, Array]:
    """The winners, if there are any, and the values."""
    return arrays[0] if len(arrays) > 1 else None, arrays[-1]


def _spread_by_gather(dy: Array, won: Array | None, g: Geometry) -> Array:
    """Each pixel takes its terms from the windows that cover it."""
    shape = (dy.shape[0], *g.size)

    def term(window: list[Array], tap: Index, covered: Array) -> Array:
        at = [positions(shape, 0), *window]
        winner = None if won is None else gather.take_pixels(won, at, covered)
        tap = tap if jnp.ndim(tap) == 0 else tap[..., None]
        return _if_won(gather.take_pixels(dy, at, covered), winner, tap)

    pixels = [positions(shape, axis) + low for axis, low in enumerate(g.low, 1)]
    return sum_over_windows(g, g.out, pixels, term)


def _spread_by_phase(dy: Array, won: Array | None, g: Geometry, target: Target) -> Array:
    """Pixels a stride apart lie under the same taps, so they sum shifted copies of `dy`."""
    n, channels = dy.shape[0], dy.shape[-1]
    rows = [ceil_div(a.footprint(a.out), a.stride) for a in g.axes]
    taps: dict[Any, dict[int, Any]] = {phase: {} for phase in np.ndindex(g.stride)}
    for tap, place in enumerate(np.ndindex(g.kernel)):
        shift, phase = zip(*(divmod(t * a.dilation, a.stride) for t, a in zip(place, g.axes)))
        taps[phase][tap] = [(i, total - out - i) for i, total, out in zip(shift, rows, g.out)]

    def total(margins: dict[int, Any]) -> Array:
        terms = (pad_zeros(_if_won(dy, won, tap), margins[tap]) for tap in margins)
        return sum(terms, jnp.zeros((n, *rows, channels), dy.dtype))

    sums = [functools.partial(total, margins) for margins in taps.values()]
    overlap = max(map(len, taps.values())) > 1
    phases = [materialize(compute, target) if overlap else compute() for compute in sums]
    stacked = jnp.stack(phases, -2).reshape(n, *rows, *g.stride, channels)
    order = interleave(range(g.rank + 1), range(g.rank + 1, 2 * g.rank + 1))
    size = list(map(operator.mul, rows, g.stride))
    padded = stacked.transpose(*order, -1).reshape(n, *size, channels)
    return pad_zeros(padded, [(-a.low, a.size + a.low - m) for a, m in zip(g.axes, size)])


def taps_inside(g: Geometry) -> Array:
    """How many taps of each window do not read zero padding, in shape `g.out`."""
    counts = []
    for axis, a in enumerate(g.extended().axes):
        start = positions(g.out, axis) * a.stride - a.low
        first, stop = (jnp.clip(-((start - i) // a.dilation), 0, a.kernel) for i in (0, a.size))
        counts.append(stop - first)
    return functools.reduce(operator.mul, counts)


def lowest(dtype: np.dtype) -> np.ndarray:
    """What a maximum starts from. Some small floats have no infinity."""
    if dtypes.kind(dtype) < dtypes.FLOAT:
        return np.asarray(dtype.kind != "b" and jnp.iinfo(dtype).min, dtype)
    infinity = np.asarray(-np.inf).astype(dtype)
    return infinity if np.isinf(infinity) else np.asarray(jnp.finfo(dtype).min)


def _by_lax(x: Array, g: Geometry, target: Target) -> bool:
    """Its loop is as good as ours where rows are short, or the taps too many to fuse."""
    return target.pools_fast or g.taps > UNROLL or x.shape[-1] < _SHORT_ROW


def _larger(a: Array, b: Array) -> Array:
    """`lax.max`, in a form that XLA does not hand to its CPU library, which can drop a NaN."""
    return lax.select(lax.gt(a, b) | lax.ne(a, a), a, b)


def _reduce_window(x: Array, initial: np.ndarray, operation: Any, g: Geometry) -> Array:
    if any(min(pair) < 0 for pair in g.padding):  # lax's gradient does not crop.
        config = [(0, 0, 0), *((*pair, 0) for pair in g.padding), (0, 0, 0)]
        x, g = lax.pad(x, initial, config), g.map(lambda a: a.replace(low=0, high=0))
    kernel, stride, dilation = ((1, *each, 1) for each in (g.kernel, g.stride, g.dilation))
    padding = [(0, 0), *g.padding, (0, 0)]
    return lax.reduce_window(x, initial, operation, kernel, stride, padding, None, dilation)


def _reader(x: Array, g: Geometry, target: Target) -> Callable[[Index], Array]:
    """From a tap's number to what it reads in every window, with zeros for padding."""
    sliced = target.fuses_slices or x.shape[-1] < _SHORT_ROW
    small = g.taps <= CHUNK and g.reach <= 2 * g.pixels
    return shifts.tap_reader(x, g) if sliced and small else gather.numbered_taps(x, g)


def _if_won(values: Array, winner: Array | None, tap: Index) -> Array:
    if winner is None:
        return values
    return jnp.where(
        winner == jnp.asarray(tap).astype(winner.dtype), values, jnp.zeros_like(values)
    )
