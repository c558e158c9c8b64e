"""Padding modes other than zeros, and their transposes, without gather or scatter."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import workarounds
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import ceil_div


def pad_zeros(a: Array, amounts: Sequence[tuple[int, int]], first_axis: int = 1) -> Array:
    """Pads consecutive axes with zeros. Negative amounts then crop."""
    grow, keep = [(0, 0, 0)] * a.ndim, [slice(None)] * a.ndim
    for axis, (lo, hi) in enumerate(amounts, first_axis):
        grow[axis] = (max(lo, 0), max(hi, 0), 0)
        keep[axis] = slice(max(-lo, 0), hi if hi < 0 else None)
    if all(lo <= 0 and hi <= 0 for lo, hi in amounts):
        return a[tuple(keep)]
    return lax.pad(a, jnp.zeros((), a.dtype), grow)[tuple(keep)]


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


def continuation_transpose(tail: Array, axis: int, mode: str, n: int) -> Array:
    """Adds each element of a continuation onto its source, in an axis of length `n`."""
    mode = "replicate" if n == 1 else mode
    period = {"replicate": 1, "circular": n, "symmetric": 2 * n, "reflect": 2 * n - 2}[mode]
    tail = pad_zeros(tail, [(0, -tail.shape[axis] % period)], axis)
    cycle = tail.reshape(*tail.shape[:axis], -1, period, *tail.shape[axis + 1 :])
    cycle = cycle.sum(axis, tail.dtype)
    if mode in ("replicate", "circular"):
        return pad_zeros(cycle, [(n - period, 0)], axis)
    backward, forward = jnp.split(cycle, 2, axis)
    edge = n - period // 2
    backward = pad_zeros(jnp.flip(backward, axis), [(0, edge)], axis)
    return backward + pad_zeros(forward, [(edge, 0)], axis)


def lead_in(x: Array, axis: int, mode: str, length: int) -> Array:
    """The `length` elements that precede `x` along `axis`."""
    return jnp.flip(continuation(jnp.flip(x, axis), axis, mode, length), axis)


def lead_in_transpose(head: Array, axis: int, mode: str, n: int) -> Array:
    return jnp.flip(continuation_transpose(jnp.flip(head, axis), axis, mode, n), axis)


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
    """Written out, since `jax.linear_transpose` is wrong for some integer operations."""
    for axis, a in enumerate(g.axes, 1):
        n, lo, mode = a.size, a.low, a.mode
        if mode != "zeros":
            head, x, tail = jnp.split(x, [max(lo, 0), max(lo, 0) + n], axis)
            if head.shape[axis]:
                x += lead_in_transpose(head, axis, mode, n)
            if tail.shape[axis]:
                x += continuation_transpose(tail, axis, mode, n)
    return x
