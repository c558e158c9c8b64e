"""One stage of a pool: a maximum or a sum over the taps, and its derivatives.

Images are `(N, *size, C)` and padding is zeros. `won` holds the winning tap of each window, or is
None for a sum, in which every tap counts.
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

from jaxconv._arrays import gather, loops, shifts
from jaxconv._arrays.loops import CHUNK, UNROLL, VECTOR, Index, materialize, positions, sum_terms
from jaxconv._arrays.overlap_add import sum_over_windows, terms_per_pixel
from jaxconv._arrays.padding import pad_zeros, padded
from jaxconv._arrays.workarounds import library_is_right
from jaxconv._ops.pool import large_windows
from jaxconv._spec import dtypes
from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import ceil_div
from jaxconv._spec.target import Target

Reader = Callable[[Index], Any]  # From a tap's number to what it reads in every window.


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
    initial = jnp.asarray(least) if running else maximum(x, g, target)

    def search(read: Reader) -> Array:
        def step(number: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            best, winner = carry
            tap = g.taps - 1 - number  # Going backward, a tie falls to the earlier tap.
            value = read(tap)
            wins = gather.reads_image(g, tap) & ((value >= best) | (value != value))
            best = jnp.where(wins, value, best) if running else best
            return best, jnp.where(wins, jnp.asarray(tap, dtype), winner)

        none = jnp.full((x.shape[0], *g.out, x.shape[-1]), -1, dtype)
        return loops.fold_terms(g.taps, step, (initial, none))[1]

    return _over_taps(search, g, target, least, x)


def collect(dx: Array, won: Array | None, g: Geometry, target: Target) -> Array:
    """The sum of each window, or the value at its winner. 16-bit floats give float32."""
    wide = dtypes.widened(dx.dtype)
    if won is None and _by_reduce_window(dx, g, target, lax.add):
        return _reduce_window(dx.astype(wide), np.zeros((), wide), _spelled(lax.add, g, target), g)
    if won is None:
        return _combined(lax.add, dx, g, target)
    if g.taps > UNROLL and not target.is_cpu:
        return large_windows.at_winners(dx, won, g).astype(wide)

    def total(read: Reader) -> Array:
        return sum_terms(g.taps, lambda t: _if_won(read(t), won, t).astype(wide))

    return _over_taps(total, g, target, 0, dx)


def spread(dy: Array, won: Array | None, g: Geometry, target: Target) -> Array:
    """The transpose of `collect`.

    lax's gradient of a maximum is never used: it passes over a NaN, lets padding win a tie, and
    sums narrow floats in their own type.
    """
    dy, few_channels = dy.astype(dtypes.widened(dy.dtype)), dy.shape[-1] < VECTOR
    if not target.runs_in_turn:  # XLA fuses these two forms, and can partition them.
        if won is None and max(g.dilation) == 1:
            x = jnp.zeros((dy.shape[0], *g.size, dy.shape[-1]), dy.dtype)
            return jax.vjp(lambda x: collect(x, None, g, target), x)[1](dy)[0]
        if g.taps <= UNROLL and (target.is_cpu or shifts.worth_placing(g)):
            terms = (shifts.place(_if_won(dy, won, tap), tap, g) for tap in range(g.taps))
            return functools.reduce(lax.add, terms)
    if not target.is_cpu and math.prod(terms_per_pixel(g, g.out)) > UNROLL:
        if won is None:
            return large_windows.onto_windows(dy, g)
        return large_windows.onto_winners(dy, won, g)
    if few_channels and g.unit_stride and target.is_cpu:
        return _spread_mirrored(dy, won, g, target)
    overlap = math.prod(map(ceil_div, g.kernel, g.stride))
    # On long rows a gather is faster, unless large windows lie side by side.
    by_cell = overlap <= UNROLL if few_channels else overlap == 1 and g.taps > 9
    if by_cell and max(g.dilation) == 1:
        return _spread_by_cell(dy, won, g, target)
    return materialize(lambda: _spread_by_gather(dy, won, g), target)


def _spread_mirrored(dy: Array, won: Array | None, g: Geometry, target: Target) -> Array:
    """At stride 1, the windows that cover a pixel are a window of `dy`, with the taps reversed."""
    if won is None:
        return _combined(lax.add, dy, g.mirrored(), target)

    def total(read: Reader, read_winner: Reader) -> Array:
        return sum_terms(g.taps, lambda t: _if_won(read(t), read_winner(t), g.taps - 1 - t))

    return _over_taps(total, g.mirrored(), target, 0, dy, won)


def _spread_by_cell(dy: Array, won: Array | None, g: Geometry, target: Target) -> Array:
    """Cuts the image into cells as long as the stride, and broadcasts each window over its own."""
    n, channels = dy.shape[0], dy.shape[-1]
    counts = tuple(map(ceil_div, g.kernel, g.stride))
    cells = [out + count - 1 for out, count in zip(g.out, counts)]
    shape, within = (
        (*loops.interleave((n, *g.out), g.stride), channels),
        range(2, 2 * g.rank + 1, 2),
    )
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

    total = add() if won is None and max(counts) == 1 else materialize(add, target)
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
    rows, row = shifts.in_rows(g, x.shape[0], target)

    def total(read: Reader) -> Array:
        shape = (-1, row, x.shape[-1]) if row else (x.shape[0], *g.out, x.shape[-1])
        return sum_terms(g.taps, lambda tap: read(tap).reshape(shape).astype(dtype), add=op)

    compute = functools.partial(_over_taps, total, rows, target, fill, x)
    return shifts.from_rows(compute, g, x.shape[-1], target) if row else compute()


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


def _over_taps(
    compute: Callable[..., Array], g: Geometry, target: Target, fill: Any, *images: Array
) -> Array:
    """`compute` of a `Reader` for each image, in one loop. Padding reads as `fill`.

    One CPU gathers long rows of channels, which needs no padded copy. Anything else takes slices,
    unless the padding would dwarf the image.
    """
    long_rows = target.runs_in_turn and images[0].shape[-1] >= VECTOR
    gathers = long_rows or (target.devices == 1 and g.reach > 4 * max(g.pixels, g.windows))
    if not gathers and any(max(pair) > 0 for pair in g.padding):
        # Fused into the slices, the padding can make them a hundred times slower.
        pad = functools.partial(padded, fill=fill, g=g)
        images = tuple(materialize(pad, target, a) for a in images)
        g = g.map(lambda a: a.replace(size=a.padded, low=0, high=0))

    def reader(x: Array) -> Reader:
        if not gathers:
            return shifts.tap_slicer(x, g)
        read = gather.tap_gatherer(x, g)
        return (lambda t: jnp.where(gather.reads_image(g, t), read(t), fill)) if fill else read

    return materialize(lambda *arrays: compute(*map(reader, arrays)), target, *images)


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
        x, g = padded(x, g, initial), g.map(lambda a: a.replace(low=0, high=0))
    return shifts.reduce_window(x, initial, operation, g)


def _if_won(values: Array, winner: Array | None, tap: Index) -> Array:
    if winner is None:
        return values
    return jnp.where(winner == jnp.asarray(tap).astype(winner.dtype), values, 0)
