"""One stage of a pool: a maximum or a sum over the taps, and its derivatives.

Images are `(N, *size, C)` and padding is zeros. `won` holds the winning tap of each window, or is
None for a sum, in which every tap counts.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import gather, loops
from jaxconv._arrays.loops import CHUNK, UNROLL, VECTOR, Index, materialize, positions
from jaxconv._arrays.overlap_add import sum_over_windows, terms_per_pixel
from jaxconv._arrays.padding import pad_zeros, padded
from jaxconv._arrays.walk import Taps, placed, walk, worth_placing
from jaxconv._arrays.workarounds import library_is_right
from jaxconv._spec import Axis, Geometry, Target, ceil_div, dtypes
from jaxconv._windows import large_windows


def maximum(x: Array, g: Geometry, target: Target) -> Array:
    least = lowest(x.dtype)
    if _by_reduce_window(x, g, target, lax.max):
        return _reduce_window(x, least, _spelled(lax.max, g, target), g)
    return _combined(lax.max, x, g, target)


def winners(x: Array, g: Geometry, target: Target) -> Array:
    """The first tap of each window that holds its maximum or a NaN; -1 if all are padding."""
    least, dtype = lowest(x.dtype), np.min_scalar_type(-g.taps)
    if g.taps > CHUNK and not target.is_cpu:
        return large_windows.winners(x, least, g).astype(dtype)
    # Up to `CHUNK` taps, a running maximum is fused in. A longer one would store every tap.
    running = g.taps <= CHUNK

    def step(taps: Taps, carry: Any, value: Array, number: Index) -> tuple[Array, Array]:
        best, winner = carry
        wins = taps.inside(number) & ((value >= best) | (value != value))
        best = jnp.where(wins, value, best) if running else best
        return best, jnp.where(wins, jnp.asarray(g.taps - 1 - number, dtype), winner)

    def search(taps: Taps, best: Any = least) -> Array:
        backward = taps.reversed()  # Going backward, a tie falls to the earlier tap.
        none = jnp.full(taps.read(0).shape, -1, dtype)
        return backward.fold(functools.partial(step, backward), (best, none))[1]

    maxima = [] if running else [maximum(x, g, target)]
    return walk(search, g, target, x, per_window=maxima, fill=least)


def collect(dx: Array, won: Array | None, g: Geometry, target: Target) -> Array:
    """The sum of each window, or the value at its winner. 16-bit floats give float32."""
    wide = dtypes.widened(dx.dtype)
    if won is None and _by_reduce_window(dx, g, target, lax.add):
        return _reduce_window(dx.astype(wide), np.zeros((), wide), _spelled(lax.add, g, target), g)
    if won is None:
        return _combined(lax.add, dx, g, target)
    if g.taps > UNROLL and not target.is_cpu:
        return large_windows.at_winners(dx, won, g).astype(wide)

    def total(taps: Taps, won: Array) -> Array:
        return taps.map(lambda a, tap: _if_won(a, won, tap).astype(wide)).reduce()

    return walk(total, g, target, dx, per_window=[won])


def spread(dy: Array, won: Array | None, g: Geometry, target: Target) -> Array:
    """The transpose of `collect`.

    lax's gradient of a maximum is never used: it passes over a NaN, lets padding win a tie, and
    sums narrow floats in their own type.
    """
    dy, few_channels = dy.astype(dtypes.widened(dy.dtype)), dy.shape[-1] < VECTOR
    if won is not None and g.taps <= 9 and target.calls_cudnn and target.devices == 1:
        # On a GPU, pads under a stride take up to three times as long as this gather.
        return lax.optimization_barrier(_spread_by_gather(dy, won, g))
    if not target.runs_in_turn:  # XLA fuses these two forms, and can partition them.
        if won is None and max(g.dilation) == 1:
            x = jnp.zeros((dy.shape[0], *g.size, dy.shape[-1]), dy.dtype)
            return jax.vjp(lambda x: collect(x, None, g, target), x)[1](dy)[0]
        if g.taps <= UNROLL and (target.is_cpu or worth_placing(g)):
            return placed(functools.partial(_if_won, dy, won), g).reduce()
    if not target.is_cpu and math.prod(terms_per_pixel(g, g.out)) > UNROLL:
        if won is None:
            return large_windows.onto_windows(dy, g)
        return large_windows.onto_winners(dy, won, g)
    if few_channels and g.unit_stride and target.is_cpu:
        return _spread_mirrored(dy, won, g, target)
    overlap = math.prod(map(ceil_div, g.kernel, g.stride))
    # A gather is faster on long rows, and on a CPU for the winners of windows that do not overlap.
    apart = overlap == 1 and (won is None or not target.is_cpu) and (few_channels or g.taps > 9)
    if (apart or (few_channels and 1 < overlap <= UNROLL)) and max(g.dilation) == 1:
        return _spread_by_cell(dy, won, g, target)
    return materialize(lambda: _spread_by_gather(dy, won, g), target)


def _spread_mirrored(dy: Array, won: Array | None, g: Geometry, target: Target) -> Array:
    """At stride 1, the windows that cover a pixel are a window of `dy`, with the taps reversed."""
    if won is None:
        return _combined(lax.add, dy, g.mirrored(), target)

    def total(taps: Taps, winners: Taps) -> Array:
        return taps.map(lambda a, t: _if_won(a, winners.read(t), g.taps - 1 - t)).reduce()

    return walk(total, g.mirrored(), target, dy, won)


def _spread_by_cell(dy: Array, won: Array | None, g: Geometry, target: Target) -> Array:
    """Cuts the image into cells as long as the stride, and broadcasts each window over its own."""
    n, channels = dy.shape[0], dy.shape[-1]
    counts = tuple(map(ceil_div, g.kernel, g.stride))
    cells = [out + count - 1 for out, count in zip(g.out, counts)]
    shape = (*loops.interleave((n, *g.out), g.stride), channels)
    within = range(2, 2 * g.rank + 1, 2)
    values = jnp.broadcast_to(lax.expand_dims(dy, within), shape)
    winning = None if won is None else lax.expand_dims(won, within)

    def term(shift: tuple[int, ...]) -> Array:
        taps = [positions(shape, axis) + i * s for axis, i, s in zip(within, shift, g.stride)]
        exists = functools.reduce(operator.and_, map(operator.lt, taps, g.kernel))
        number = sum(tap * math.prod(g.kernel[axis:]) for axis, tap in enumerate(taps, 1))
        part = _if_won(values, winning, number)
        part = jnp.where(exists, part, 0) if any(map(operator.mod, g.kernel, g.stride)) else part
        margins = [(i, count - 1 - i) for i, count in zip(shift, counts)]
        return pad_zeros(part, loops.interleave([(0, 0), *margins], [(0, 0)] * g.rank), 0)

    def add() -> Array:
        return functools.reduce(lax.add, map(term, np.ndindex(counts)))

    total = add() if max(counts) == 1 else materialize(add, target)
    size = list(map(operator.mul, cells, g.stride))
    margins = [(-a.low, a.size + a.low - n) for a, n in zip(g.axes, size)]
    return pad_zeros(total.reshape(n, *size, channels), margins)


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


def lowest(dtype: np.dtype) -> np.ndarray:
    """What a maximum starts from. Some small floats have no infinity."""
    if dtypes.kind(dtype) < dtypes.FLOAT:
        return np.asarray(dtype.kind != "b" and jnp.iinfo(dtype).min, dtype)
    infinity = np.asarray(-np.inf).astype(dtype)
    return infinity if np.isinf(infinity) else np.asarray(jnp.finfo(dtype).min)


def _combined(op: Any, x: Array, g: Geometry, target: Target) -> Array:
    """Each window's maximum or sum, for `lax.max` or `lax.add`."""
    fill, dtype = (lowest(x.dtype), x.dtype) if op is lax.max else (0, dtypes.widened(x.dtype))
    long = any(2 * CHUNK < a.kernel == g.taps and a.out > CHUNK * a.dilation for a in g.axes)
    if long and g.unit_stride and g.reach <= 4 * g.pixels:
        return _by_runs(op, padded(x, g, fill), g, target)
    return walk(lambda t: t.map(lambda a, _: a.astype(dtype)).reduce(op), g, target, x, fill=fill)


def _by_runs(op: Any, image: Array, g: Geometry, target: Target) -> Array:
    """A long window along one axis from runs of `CHUNK` taps, which its neighbours share."""
    axis, (count, rest) = g.kernel.index(g.taps), divmod(g.taps, CHUNK)
    a = g.axes[axis]

    def along(x: Array, taps: int, gap: int, first: int, out: int) -> Array:
        axes = [Axis(n, 1) for n in x.shape[1:-1]]
        windows = Axis(axes[axis].size, taps, 1, gap * a.dilation, -first * a.dilation)
        axes[axis] = windows.fitted(out)
        return _combined(op, x, Geometry(tuple(axes)), target)

    runs = along(image, CHUNK, 1, 0, a.out + (count - 1) * CHUNK * a.dilation)
    y = along(runs, count, CHUNK, 0, a.out)
    return op(y, along(image, rest, 1, count * CHUNK, a.out)) if rest else y


def _by_reduce_window(x: Array, g: Geometry, target: Target, op: Any) -> bool:
    """On one CPU, lax's loop is as good as ours only for one window, or for strided short rows."""
    one_window = g.windows == 1 and g.taps > CHUNK and library_is_right(op)
    return not target.runs_in_turn or one_window or (x.shape[-1] < VECTOR and g.stride[-1] > 1)


def _spelled(op: Any, g: Geometry, target: Target) -> Any:
    """`op`, which is `lax.max` or `lax.add`, for `reduce_window`.

    On a CPU, XLA hands those two to a library that is slow on few taps, and that may drop a NaN.
    It does not recognise them with a test for NaN around them.
    """
    few_taps = g.taps <= CHUNK and (op is lax.max or g.padded == g.size)
    if library_is_right(op) and not (few_taps and target.runs_in_turn):
        return op
    return _larger if op is lax.max else _added


def _larger(a: Array, b: Array) -> Array:
    return lax.select(lax.gt(a, b) | lax.ne(a, a), a, b)


def _added(a: Array, b: Array) -> Array:
    return lax.select(lax.ne(a, a), a, a + b)


def _reduce_window(x: Array, initial: np.ndarray, operation: Any, g: Geometry) -> Array:
    if any(min(pair) < 0 for pair in g.padding):  # lax's gradient does not crop.
        x, g = padded(x, g, initial), g.unpadded()
    return large_windows.reduce_window(x, initial, operation, g)


def _if_won(values: Array, winner: Array | None, tap: Index) -> Array:
    if winner is None:
        return values
    return jnp.where(winner == jnp.asarray(tap).astype(winner.dtype), values, 0)
