"""The value of any rank in each window, such as its median. A NaN always wins."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.loops import Index, entry, materialize, positions, read, repeat
from jaxconv._arrays.padding import pad_zeros
from jaxconv._arrays.walk import Taps, walk
from jaxconv._spec import Geometry, Shape, Target, dtypes
from jaxconv._windows import large_windows, reductions
from jaxconv._windows.filter import Filter

_LARGEST_NETWORK = 49  # A network is unrolled, so a larger window takes a loop over bits.
_LONG_LINE = 170  # From this many taps on one axis, counting by running sums is faster.


def ranked(x: Array, fill: Any, g: Geometry, taps: tuple[int, ...], rank: int) -> Array:
    """The value that would have index `rank` if what `taps` read were sorted."""
    images = 3 if len(taps) <= _LARGEST_NETWORK else 22  # A loop over bits must stay in cache.
    return Filter(_rank, x.dtype, (taps, rank), images)(x, g, fill)


def _rank(images: Array, g: Geometry, target: Target, chosen: Shape, rank: int) -> Array:
    if len(chosen) <= _LARGEST_NETWORK:
        return picked(functools.partial(_by_network, rank), images, g, target, chosen)

    def by_bits(images: Array) -> Array:
        keys = materialize(_in_unsigned_order, target, images)
        if is_line := g.rank == 1 and len(chosen) == g.taps >= _LONG_LINE:
            keys = _by_running_sums(rank, keys, g)
        else:
            keys = walk(lambda taps: _by_bisection(rank, taps.among(chosen)), g, target, keys)
        y, nans = _from_unsigned_order(keys, images.dtype), jnp.isnan(images)
        if dtypes.kind(y.dtype) < dtypes.FLOAT:
            return y
        if is_line:
            return jnp.where(reductions.maximum(nans, g, target), jnp.nan, y)
        has_nan = walk(lambda taps: taps.among(chosen).reduce(lax.max), g, target, nans)
        return jnp.where(has_nan, jnp.nan, y)

    return _with_derivative(by_bits, g, target, chosen)(images)


def picked(pick: Any, x: Array, g: Geometry, target: Target, chosen: Shape, *lift: Array) -> Array:
    """The value that `pick` takes from the `chosen` taps, once each has its `lift` added."""

    def values(x: Array, *lift: Array) -> Array:
        return walk(lambda taps: pick(_lifted(taps, *lift).among(chosen)), g, target, x)

    return _with_derivative(values, g, target, chosen)(x, *lift)


def _lifted(taps: Taps, lift: Array | None = None) -> Taps:
    return taps if lift is None else taps.map(lambda pixels, t: pixels + read(lift, [t], (1,))[0])


def _with_derivative(values: Any, g: Geometry, target: Target, chosen: Shape) -> Any:
    """`values(images, *lift)`, whose derivative is that of the first tap that holds the value."""

    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        def search(taps: Taps, y: Array) -> Array:
            def step(winner: Array, pixels: Array, i: Index) -> Array:
                hit = (winner < 0) & ((pixels == y) | (pixels != pixels))
                return jnp.where(hit, entry(np.array(chosen, np.int32), i), winner)

            none = jnp.full(y.shape, -1, np.int32)
            return _lifted(taps, *lift).among(chosen).fold(step, none, _LARGEST_NETWORK)

        y, (images, *lift) = f(*primals), lax.stop_gradient(primals)
        won = walk(search, g, target, images, per_window=[lax.stop_gradient(y)])
        dy = large_windows.at_winners(tangents[0], won, g)
        if lift:  # Transposed, this is a scatter. Its sums round less if they fall on many copies.
            copies = min(won.size // g.taps + 1, 1024)
            copy = lax.iota(np.int32, won.size).reshape(won.shape) % copies
            dy += jnp.broadcast_to(tangents[1], (copies, g.taps))[copy, won]
        return y, dy

    f = jax.custom_jvp(values)
    f.defjvp(jvp)
    return f


def _by_network(rank: int, taps: Taps) -> Array:
    values = list(map(taps.read, range(taps.length)))
    for i, j in _sorting_network(taps.length):  # XLA drops what the chosen rank does not need.
        values[i], values[j] = lax.min(values[i], values[j]), lax.max(values[i], values[j])
    return values[rank]


def _by_bisection(rank: int, keys: Taps) -> Array:
    """The largest key that has at most `rank` keys below it, found a bit at a time."""
    start = jnp.zeros_like(keys.read(0))
    bits, counter = 8 * start.itemsize, np.min_scalar_type(keys.length)

    def try_bit(number: Array, found: Array) -> Array:
        trial = found | jnp.ones((), found.dtype) << (bits - 1 - number).astype(found.dtype)
        below = keys.map(lambda a, _: (a < trial).astype(counter)).reduce()
        return jnp.where(below <= rank, trial, found)

    return repeat(bits, try_bit, start)


def _by_running_sums(rank: int, keys: Array, g: Geometry) -> Array:
    """Bisection on a line, in a time that does not grow with the window: a wavelet matrix.

    For each bit from the top, the keys with a 0 move before those with a 1, in order. So the
    keys of a window that agree with its result so far stay one run, from `start` to `stop`.
    """
    lines = keys.reshape(len(keys), -1, g.dilation[0]).swapaxes(1, 2)
    keys, bits, length = lines.ravel(), 8 * keys.itemsize, lines.shape[-1]
    start = lax.iota(np.int32, keys.size).reshape(lines.shape)[..., : length - g.taps + 1]

    def take(a: Array, at: Array) -> Array:
        return a.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def split(number: Array, state: Any) -> Any:
        keys, start, stop, rank = state
        is_zero = keys >> (bits - 1 - number).astype(keys.dtype) & 1 == 0
        zeros = pad_zeros(lax.cumsum(is_zero.astype(np.int32)), [(1, 0)], 0)

        def moved(at: Array, before: Array, among_zeros: Array) -> Array:
            return jnp.where(among_zeros, before, zeros[-1] + at - before)

        places = moved(positions(keys.shape, 0), zeros[:-1], is_zero)
        keys = jnp.zeros_like(keys).at[places].set(keys, mode="promise_in_bounds")
        first, last = take(zeros, start), take(zeros, stop)
        low = rank < last - first
        rank = jnp.where(low, rank, rank - (last - first))
        return keys, moved(start, first, low), moved(stop, last, low), rank

    state = keys, start, start + g.taps, jnp.full_like(start, rank)
    keys, start, *_ = repeat(bits, split, state)
    return take(keys, start).swapaxes(1, 2).reshape(len(lines), -1, 1)


def _sorting_network(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort: the pairs of places to put in order, one after another."""
    for level in range((count - 1).bit_length()):
        for gap in (2**power for power in range(level, -1, -1)):
            for i in range(count - gap):
                same_merge = i >> (level + 1) == (i + gap) >> (level + 1)
                if same_merge and bool(i & gap) == (gap < 2**level):
                    yield i, i + gap


def _in_unsigned_order(a: Array) -> Array:
    """Unsigned integers that sort as `a` does."""
    keys = a.view(f"u{a.itemsize}")
    sign = keys.dtype.type((a.dtype.kind != "u") << (8 * a.itemsize - 1))
    return jnp.where(keys >= sign, ~keys, keys ^ sign) if a.dtype.kind == "f" else keys ^ sign


def _from_unsigned_order(keys: Array, dtype: np.dtype) -> Array:
    sign = keys.dtype.type((dtype.kind != "u") << (8 * dtype.itemsize - 1))
    bits = jnp.where(keys < sign, ~keys, keys ^ sign) if dtype.kind == "f" else keys ^ sign
    return bits.view(dtype)
