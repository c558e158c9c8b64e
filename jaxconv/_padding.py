"""Padding modes other than zeros, and their transposes, without gather or scatter."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._geometry import Geometry, ceil_div


def pad_zeros(a: Array, amounts: Sequence[tuple[int, int]], first_axis: int = 1) -> Array:
    """Pads consecutive axes with zeros. Negative amounts then crop."""
    grow, keep = [(0, 0, 0)] * a.ndim, [slice(None)] * a.ndim
    for axis, (lo, hi) in enumerate(amounts, first_axis):
        grow[axis] = (max(lo, 0), max(hi, 0), 0)
        keep[axis] = slice(max(-lo, 0), hi if hi < 0 else None)
    return lax.pad(a, jnp.zeros((), a.dtype), grow)[tuple(keep)]


def crop(a: Array, amounts: Sequence[tuple[int, int]], first_axis: int = 1) -> Array:
    """The transpose of `pad_zeros`."""
    return pad_zeros(a, [(-lo, -hi) for lo, hi in amounts], first_axis)


def _continuation(x: Array, axis: int, mode: str, length: int) -> Array:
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


def extend(x: Array, g: Geometry) -> Array:
    """Takes `x` of shape `(N, *g.size, C)` to `(N, *g.extended().size, C)`."""
    for axis, (lo, hi, mode) in enumerate(zip(g.low, g.high, g.modes), 1):
        if mode != "zeros":
            before = jnp.flip(_continuation(jnp.flip(x, axis), axis, mode, max(lo, 0)), axis)
            x = jnp.concatenate([before, x, _continuation(x, axis, mode, max(hi, 0))], axis)
    return x


def extend_transpose(extended: Array, g: Geometry) -> Array:
    """Adds every copy that `extend` makes back onto its source."""
    x = jax.ShapeDtypeStruct((extended.shape[0], *g.size, extended.shape[-1]), extended.dtype)
    return jax.linear_transpose(lambda x: extend(x, g), x)(extended)[0]
