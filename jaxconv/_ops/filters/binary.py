"""Dilation of bools: once, many times, or until nothing changes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.loops import materialize, read, sum_terms
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._ops.filters import extremes
from jaxconv._ops.programs import compiled
from jaxconv._primitive import windowed
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import INDEX_LIMIT, Shape, ceil_div
from jaxconv._spec.target import Target
from jaxconv._windows.filter import without_batch


@compiled(0, 1, 2, 3)
def dilated(g: Geometry, taps: Shape, border: bool, times: int, x: Array, mask: Any) -> Array:
    """Only pixels in `mask` change, if there is one. `times` below 1 asks for the fixed point."""

    def step(x: Array) -> Array:
        y = extremes.of_taps(lax.max, x.astype("uint8"), np.uint8(border), g, taps) if taps else 0
        return jnp.where(True if mask is None else mask, y != 0, x)

    x = step(x)
    offsets = np.argwhere(np.isin(np.arange(g.taps), taps).reshape(g.kernel)) - g.low
    if times == 1 or x.size == 0 or not offsets.any():
        return x
    if times < 1 and not offsets.any(1).all():  # With its centre, a structure only adds pixels.
        inner, x, mask = without_batch(g, x, jnp.ones_like(x) if mask is None else mask)
        flood = functools.partial(_flood, inner.check(), offsets[offsets.any(1), -inner.rank :])
        cell, held = windowed.Cell(inner.size, x.dtype), lambda *_: 4 * inner.reach
        return windowed.run("flood", flood, Geometry(()), "bbb", cell, x, mask, held=held)

    def again(state: Any) -> Any:
        """Keeps the image of each step that is a power of two, to notice a cycle of any length."""
        count, x, _, kept = state
        return count + 1, step(x), x, jnp.where(count & (count - 1) == 0, x, kept)

    def unfinished(state: Any) -> Array:
        count, x, before, kept = state
        return (x != before).any() & (count < times if times > 0 else (x != kept).any())

    times = min(times, INDEX_LIMIT - 1)
    _, x, before, _ = lax.while_loop(unfinished, again, (np.int32(1), x, ~x, ~x))
    if times > 0:
        return x
    ended = (x == before).all()
    return x & jax.pure_callback(_require_end, ended, ended, vmap_method="expand_dims")


def _require_end(ended: Any) -> Any:
    if not np.all(ended):
        raise ValueError(
            "the image goes round in a cycle, and would never stop changing. Pass a number of "
            "iterations, or a structure that holds its own centre."
        )
    return ended


def _flood(g: Geometry, offsets: Any, target: Target, _: Geometry, x: Array, mask: Array) -> Any:
    """The fixed point, on flat images whose pixel `i` is bit `i // words` of word `i % words`.

    It takes one offset at a time, and doubles it while that adds pixels. So its steps follow the
    turns of a path, and only the logarithm of its length. `clear` marks the pixels whose whole way
    is in the mask. A margin outside the mask ends each way before it can wrap round.
    """
    margins = [(0, int(n)) for n in abs(offsets).max(0)]
    size = [n + margin for n, (_, margin) in zip(g.size, margins)]
    pixels, words = math.prod(size), np.uint32(ceil_div(math.prod(size), 32 * 64) * 64)
    table = jnp.asarray(offsets @ np.cumprod([1, *size[:0:-1]])[::-1] % (32 * words), np.uint32)

    def packed(a: Array) -> Array:
        flat = pad_zeros(pad_zeros(a, margins).reshape(-1, pixels), [(0, 32 * int(words) - pixels)])
        rows = materialize(lambda: flat, target).reshape(-1, 32, words)
        return sum_terms(32, lambda bit: rows[:, bit].astype(np.uint32) << bit)

    def moved(a: Array, jump: Array) -> Array:
        bits = (jump // words + lax.iota(np.uint32, 2)[None, :, None]) % 32
        both = materialize(lambda a: a[:, None] >> bits | a[:, None] << (32 - bits) % 32, target, a)
        return read(both.reshape(-1, 2 * words), [0, jump % words], a.shape)

    def step(state: Any) -> Any:
        idle, turn, jump, x, clear = state
        added = ~x & clear & moved(x, jump)
        # A CPU tests one bool at a time, so the words are first folded by a vectorised loop.
        grew = sum_terms(64, lambda i: added.reshape(64, -1)[i], add=lax.max).any()
        turn = jnp.where(grew, turn, (turn + 1) % len(table))
        clear = jnp.where(grew, clear & moved(clear, jump), allowed)
        jump = jnp.where(grew, 2 * jump % (32 * words), table[turn])
        return jnp.where(grew, 0, idle + 1), turn, jump, x | added, clear

    start = np.int32(0), np.int32(0), table[0], packed(x), (allowed := packed(mask))
    x = lax.while_loop(lambda state: state[0] <= len(table), step, start)[3]
    bits = lax.iota(np.uint32, 32)[None, :, None]
    flat = materialize(lambda: x[:, None] >> bits & 1 != 0, target).reshape(-1, 32 * words)
    return [crop(flat[:, :pixels].reshape(-1, *size), margins)]
