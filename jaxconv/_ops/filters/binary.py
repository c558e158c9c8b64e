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
from jaxconv._primitive.operation import sharded_like
from jaxconv._spec import INDEX_LIMIT, Axis, Geometry, Shape, Target, ceil_div, known
from jaxconv._windows.filter import without_batch


@compiled(0, 1, 2, 3)
def dilated(g: Geometry, taps: Shape, border: bool, times: int, x: Array, mask: Any) -> Array:
    """Only pixels in `mask` change, if there is one. `times` below 1 asks for the fixed point."""
    g, x = without_batch(g, x)
    mask = None if mask is None else sharded_like(mask, jax.typeof(x))
    y, offsets = _step(g, taps, border, x, mask), _offsets(g, taps)
    if times == 1 or x.size == 0 or not offsets.any():
        return y
    mask = jnp.ones_like(x) if mask is None else mask
    floods = times < 1 and not offsets.any(1).all()  # With its centre, a structure only adds.
    program = functools.partial(_flood, g.check(), taps)
    program = program if floods else functools.partial(_repeat, g, taps, border, times)
    cell, held = windowed.Cell(g.size, x.dtype), lambda *_: 4 * g.reach
    y = windowed.run("dilation", program, Geometry(()), "bbb", cell, y, mask, held=held)
    if floods or times > 0:
        return y
    ended = (_step(g, taps, border, y, mask) == y).all()
    return y & jax.pure_callback(_require_end, ended, ended, vmap_method="expand_dims")


def _offsets(g: Geometry, taps: Shape) -> np.ndarray:
    return np.argwhere(np.isin(np.arange(g.taps), taps).reshape(g.kernel)) - g.low


def _step(g: Geometry, taps: Shape, border: bool, x: Array, mask: Any) -> Array:
    g = Geometry((*(Axis(known(n), 1) for n in x.shape[: x.ndim - g.rank]), *g.axes))
    y = extremes.of_taps(lax.max, x.astype("uint8"), np.uint8(border), g, taps) if taps else 0
    return jnp.where(True if mask is None else mask, y != 0, x)


def _repeat(g: Geometry, taps: Shape, border: bool, times: int, *arguments: Any) -> list[Array]:
    """The steps after the first. With no limit, it keeps each `2**n`th image to notice a cycle."""
    *_, x, mask = arguments

    def again(state: Any) -> Any:
        count, _, x, *kept = state
        y = _step(g, taps, border, x, mask)
        kept = [jnp.where(count & (count - 1) == 0, x, a) for a in kept]
        more = (y != kept[0]).any() if kept else count + 1 < min(times, INDEX_LIMIT - 1)
        return count + 1, more & (y != x).any(), y, *kept

    start: Any = np.int32(1), np.True_, x, *[x] * (times < 1)
    return [lax.while_loop(lambda state: state[1], again, start)[2]]


def _require_end(ended: Any) -> Any:
    if not np.all(ended):
        raise ValueError(
            "the image goes round in a cycle, and would never stop changing. Pass a number of "
            "iterations, or a structure that holds its own centre."
        )
    return ended


def _flood(g: Geometry, taps: Shape, target: Target, _: Geometry, x: Array, mask: Array) -> Any:
    """The fixed point, on flat images whose pixel `i` is bit `i // words` of word `i % words`.

    It takes one offset at a time, and doubles it while that adds pixels. So its steps follow the
    turns of a path, and only the logarithm of its length. `clear` marks the pixels whose whole way
    is in the mask. A margin outside the mask ends each way before it can wrap round.
    """
    offsets = np.array([offset for offset in _offsets(g, taps) if offset.any()])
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
        added = materialize(lambda: ~x & clear & moved(x, jump), target)
        # A CPU tests one bool at a time, so the words are first folded by a vectorised loop.
        grew = sum_terms(64, lambda i: added.reshape(64, -1)[i], add=lax.max).any()

        def further() -> Any:
            return 0 * idle, turn, 2 * jump % (32 * words), x | added, clear & moved(clear, jump)

        def turned() -> Any:
            return idle + 1, (after := (turn + 1) % len(table)), table[after], x, allowed

        return lax.cond(grew, further, turned)

    start = np.int32(0), np.int32(0), table[0], packed(x), (allowed := packed(mask))
    x = lax.while_loop(lambda state: state[0] <= len(table), step, start)[3]
    bits = lax.iota(np.uint32, 32)[None, :, None]
    flat = materialize(lambda: x[:, None] >> bits & 1 != 0, target).reshape(-1, 32 * words)
    return [crop(flat[:, :pixels].reshape(-1, *size), margins)]
