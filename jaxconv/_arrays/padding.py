"""Padding modes other than zeros, and their transposes, without gather or scatter."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import workarounds
from jaxconv._spec import Axis, Geometry, ceil_div


def pad_zeros(a: Array, amounts: Sequence[tuple[int, int]], first_axis: int = 1) -> Array:
    """Pads consecutive axes with zeros. Negative amounts then crop."""
    grow, start, stop = [(0, 0, 0)] * a.ndim, [0] * a.ndim, list(a.shape)
    for axis, (lo, hi) in enumerate(amounts, first_axis):
        grow[axis], start[axis] = (max(lo, 0), max(hi, 0), 0), max(-lo, 0)
        stop[axis] += max(lo, 0) + hi
    a = lax.pad(a, np.zeros((), a.dtype), grow) if any(map(any, grow)) else a
    return lax.slice(a, start, stop) if any(min(pair) < 0 for pair in amounts) else a


def crop(a: Array, amounts: Sequence[tuple[int, int]], first_axis: int = 1) -> Array:
    """The transpose of `pad_zeros`."""
    return pad_zeros(a, [(-lo, -hi) for lo, hi in amounts], first_axis)


def continuation(x: Array, axis: int, mode: str, length: int) -> Array:
    """The `length` elements that follow `x` along `axis`."""
    n = x.shape[axis]

    def part(a: Array, start: int, stop: int) -> Array:
        return lax.slice_in_dim(a, start, stop, axis=axis)

    if mode == "replicate" or n == 1:
        period = [part(x, n - 1, n)]
    elif mode == "circular":
        period = [x]
    elif mode == "symmetric":
        period = [jnp.flip(x, axis), x]
    else:
        period = [part(jnp.flip(x, axis), 1, n), part(x, 1, n)]
    if length <= period[0].shape[axis]:
        return part(period[0], 0, length)
    cycle = jnp.concatenate(period, axis)
    repeats = [1] * x.ndim
    repeats[axis] = ceil_div(length, cycle.shape[axis])
    return part(jnp.tile(cycle, repeats), 0, length)


def lead_in(x: Array, axis: int, mode: str, length: int) -> Array:
    """The `length` elements that precede `x` along `axis`."""
    return jnp.flip(continuation(jnp.flip(x, axis), axis, mode, length), axis)


def source(a: Axis, at: Array) -> tuple[Array, Array]:
    """The pixel that the padded axis holds at each position `at`, and whether it holds one."""
    n, exists = a.size, (at >= -a.low) & (at < a.size + a.high)
    if a.mode == "zeros":
        return at, exists & (at >= 0) & (at < n)
    if a.mode == "replicate" or n == 1:
        return at.clip(0, n - 1), exists
    at %= (period := {"circular": n, "symmetric": 2 * n, "reflect": 2 * n - 2}[a.mode])
    return jnp.where(at < n, at, period - at - int(a.mode == "symmetric")), exists


def padded(x: Array, g: Geometry, fill: Any, first_axis: int = 1) -> Array:
    """`x` with all its padding, in which `fill` stands for the zeros."""
    if not any(map(any, g.padding)):
        return x
    amounts = [(0, 0, 0)] * x.ndim
    amounts[first_axis : first_axis + g.rank] = [(*pair, 0) for pair in g.extended().padding]
    return workarounds.pad(extend(x, g, first_axis), jnp.asarray(fill, x.dtype), amounts)


def extend(x: Array, g: Geometry, first_axis: int = 1) -> Array:
    """Takes the spatial axes of `x` from `g.size` to `g.extended().size`."""
    for axis, a in enumerate(g.axes, first_axis):
        if a.mode != "zeros":
            head = lead_in(x, axis, a.mode, max(a.low, 0))
            tail = continuation(x, axis, a.mode, max(a.high, 0))
            x = workarounds.between(head, x, tail, axis)
    return x


def extend_transpose(x: Array, g: Geometry) -> Array:
    image = jnp.zeros_like(x, shape=(x.shape[0], *g.size, *x.shape[g.rank + 1 :]))
    return jax.linear_transpose(lambda a: extend(a, g), image)(x)[0]
