"""The smallest, the largest or the middle value of each window. A NaN always wins."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.loops import Index, entry, materialize, positions, repeat
from jaxconv._arrays.padding import pad_zeros
from jaxconv._arrays.walk import Taps, walk
from jaxconv._ops.layout import Layout
from jaxconv._ops.pool import functions as pools
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import Shape
from jaxconv._spec.target import Target
from jaxconv._windows import large_windows, reductions
from jaxconv._windows.filter import Filter

_LARGEST_NETWORK = 49  # A network is unrolled, so a larger window takes a loop over bits.
_LONG_LINE = 170  # From this many taps on one axis, counting by running sums is faster.


def extreme(x: Array, fill: Any, g: Geometry, largest: bool) -> Array:
    """The maximum or the minimum of whole windows, by a pool."""
    return Filter(_extreme, x.dtype, (largest,))(x, g, fill)


def _extreme(images: Array, g: Geometry, _: Target, largest: bool) -> Array:
    reverse = lax.neg if dtypes.kind(images.dtype) == dtypes.FLOAT else lax.bitwise_not
    y = pools.maximum(g, Layout(False, g.rank), images if largest else reverse(images))
    return y if largest else reverse(y)


def ranked(x: Array, fill: Any, g: Geometry, taps: tuple[int, ...], rank: int) -> Array:
    """The value that would have index `rank` if what `taps` read were sorted."""
    images = 3 if len(taps) <= _LARGEST_NETWORK else 22  # A loop over bits must stay in cache.
    return Filter(_rank, x.dtype, (taps, rank), images)(x, g, fill)


def _rank(images: Array, g: Geometry, target: Target, chosen: Shape, rank: int) -> Array:
    values = jax.custom_jvp(functools.partial(_values, g, target, chosen, rank))
    values.defjvps(functools.partial(_tangent, g, target, chosen))
    return values(images)


def _values(g: Geometry, target: Target, chosen: Shape, rank: int, images: Array) -> Array:
    count = len(chosen)

    def over(a: Array, f: Any) -> Array:
        return walk(lambda taps: f(taps.among(chosen)), g, target, a)

    if rank in (0, count - 1):
        return over(images, lambda taps: taps.reduce(lax.max if rank else lax.min))
    if count <= _LARGEST_NETWORK:
        return over(images, functools.partial(_by_network, rank))
    keys = materialize(_in_unsigned_order, target, images)
    bisection = functools.partial(_by_bisection, rank)
    is_line = g.rank == 1 and count == g.taps >= _LONG_LINE
    keys = _by_running_sums(rank, keys, g) if is_line else over(keys, bisection)
    y = _from_unsigned_order(keys, images.dtype)
    if dtypes.kind(y.dtype) < dtypes.FLOAT:
        return y
    if is_line:
        return jnp.where(reductions.maximum(jnp.isnan(images), g, target), jnp.nan, y)
    return jnp.where(over(jnp.isnan(images), lambda taps: taps.reduce(lax.max)), jnp.nan, y)


def _tangent(
    g: Geometry, target: Target, chosen: Shape, dx: Array, y: Array, images: Array
) -> Array:
    """The derivative is that of the first pixel that holds the chosen value."""

    def search(taps: Taps, y: Array) -> Array:
        def step(winner: Array, pixels: Array, i: Index) -> Array:
            hit = (winner < 0) & ((pixels == y) | (pixels != pixels))
            return jnp.where(hit, entry(np.array(chosen, np.int32), i), winner)

        return taps.among(chosen).fold(step, jnp.full(y.shape, -1, np.int32), _LARGEST_NETWORK)

    images, y = lax.stop_gradient((images, y))
    return large_windows.at_winners(dx, walk(search, g, target, images, per_window=[y]), g)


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
