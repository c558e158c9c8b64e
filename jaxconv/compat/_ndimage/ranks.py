"""The smallest, the largest or the middle value of each window. A NaN always wins."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import shifts
from jaxconv._arrays.blocks import Block
from jaxconv._arrays.loops import Index, entry, materialize, positions, repeat, sum_terms, unravel
from jaxconv._ops.pool.functions import max_pool
from jaxconv._ops.programs import compiled
from jaxconv._ops.scan import scan_taps
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.target import Target
from jaxconv.compat._ndimage.frames import in_blocks, on_images, without_padding

_LARGEST_NETWORK = 49  # A network is unrolled, so a larger window takes a loop over bits.


@compiled(2, 3)
def extreme(x: Array, fill: Array, g: Geometry, largest: bool) -> Array:
    """The maximum or the minimum of whole windows, by a pool."""

    def reversed_order(a: Array) -> Array:
        return a if largest else -a if dtypes.kind(a.dtype) == dtypes.FLOAT else ~a

    def pool(images: Array, g: Geometry) -> Array:
        pooled = max_pool(reversed_order(images), g.kernel, stride=1, dilation=g.dilation)
        return reversed_order(pooled)

    return on_images(pool, x, g, fill)


@compiled(2, 3, 4)
def ranked(x: Array, fill: Array, g: Geometry, taps: tuple[int, ...], rank: int) -> Array:
    """The value that would have index `rank` if what `taps` read were sorted."""
    select = functools.partial(_select, _Rank(taps, rank))
    return on_images(lambda a, g: select(g, a), x, g, fill)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _select(rank: "_Rank", g: Geometry, images: Array) -> Array:
    return in_blocks(rank, images, g, images.dtype)


@_select.defjvp
def _select_jvp(rank: "_Rank", g: Geometry, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The derivative is that of the first pixel that holds the chosen value."""
    (images,), (tangent,), batch = primals, tangents, primals[0].shape[: -g.rank - 1]
    y = _select(rank, g, images)
    if dtypes.kind(y.dtype) < dtypes.FLOAT:
        return y, np.zeros(y.shape, jax.dtypes.float0)  # type: ignore[return-value]
    images, chosen = lax.stop_gradient((images, y))

    def first_hit(winner: Array, pixels: Array, tap: Array) -> tuple[Array, None]:
        hit = (pixels == chosen) | (pixels != pixels)
        return jnp.where((winner < 0) & hit, tap, winner), None

    none, taps = jnp.full_like(chosen, -1, np.int32), np.array(rank.taps, np.int32)
    winner, _ = scan_taps(first_hit, none, images, 0, without_padding(g), len(batch), taps)
    pixel = jnp.zeros_like(winner)
    for axis, (a, tap) in enumerate(zip(g.axes, unravel(winner, g.kernel)), len(batch)):
        pixel = pixel * a.padded + positions(y.shape, axis) + tap * a.dilation
    wide = tangent.astype(dtypes.widened(y.dtype)).reshape(*batch, -1)
    taken = jnp.take_along_axis(wide, pixel.reshape(*batch, -1), -1, "promise_in_bounds")
    return y, taken.reshape(y.shape).astype(y.dtype)


@dataclasses.dataclass(frozen=True)
class _Rank:
    taps: tuple[int, ...]
    rank: int

    def __call__(self, box: Array, windows: Geometry, block: Block, target: Target) -> Array:
        count, box = len(self.taps), box.astype(dtypes.widened(box.dtype))

        def reader(a: Array) -> Callable[[Index], Array]:
            read, taps = shifts.slicer(a, windows), np.array(self.taps, np.int32)
            return lambda i: read(entry(taps, i))

        if self.rank in (0, count - 1):
            return sum_terms(count, reader(box), add=lax.max if self.rank else lax.min)
        if count <= _LARGEST_NETWORK:
            values = list(map(reader(box), range(count)))
            for i, j in _sorting_network(count):  # XLA drops what the chosen rank does not need.
                values[i], values[j] = lax.min(values[i], values[j]), lax.max(values[i], values[j])
            return values[self.rank]
        keys = materialize(lambda: _in_unsigned_order(box), target)
        y = _from_unsigned_order(_bisected(reader(keys), count, self.rank), box.dtype)
        if dtypes.kind(box.dtype) < dtypes.FLOAT:
            return y
        return jnp.where(sum_terms(count, reader(jnp.isnan(box)), add=lax.max), jnp.nan, y)


def _sorting_network(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort: the pairs of places to put in order, one after another."""
    for level in range((count - 1).bit_length()):
        for gap in (2**power for power in range(level, -1, -1)):
            for i in range(count - gap):
                same_merge = i >> (level + 1) == (i + gap) >> (level + 1)
                if same_merge and bool(i & gap) == (gap < 2**level):
                    yield i, i + gap


def _bisected(read: Callable[[Index], Array], count: int, rank: int) -> Array:
    """The largest key that has at most `rank` keys below it, found a bit at a time."""
    start = jnp.zeros_like(read(0))
    bits, counter = 8 * start.itemsize, np.min_scalar_type(count)

    def try_bit(number: Array, found: Array) -> Array:
        trial = found | jnp.ones((), found.dtype) << (bits - 1 - number).astype(found.dtype)
        below = sum_terms(count, lambda i: (read(i) < trial).astype(counter))
        return jnp.where(below <= rank, trial, found)

    return repeat(bits, try_bit, start)


def _in_unsigned_order(a: Array) -> Array:
    """Unsigned integers that sort as `a` does."""
    keys = a.view(f"u{a.itemsize}")
    sign = keys.dtype.type((a.dtype.kind != "u") << (8 * a.itemsize - 1))
    return jnp.where(keys >= sign, ~keys, keys ^ sign) if a.dtype.kind == "f" else keys ^ sign


def _from_unsigned_order(keys: Array, dtype: np.dtype) -> Array:
    sign = keys.dtype.type((dtype.kind != "u") << (8 * dtype.itemsize - 1))
    bits = jnp.where(keys < sign, ~keys, keys ^ sign) if dtype.kind == "f" else keys ^ sign
    return bits.view(dtype)
