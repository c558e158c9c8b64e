"""The derivatives of a pool on an accelerator, where the taps are too many to unroll.

A CPU loops over the taps. On an accelerator each step of a loop launches kernels, so each function
here is one operation over whole windows. Arguments are as in `reductions.py`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import own_calls
from jaxconv._arrays.loops import positions, unravel
from jaxconv._spec import Geometry

_NO_PIXEL = np.int32(2**31 - 1)  # The number of the padding, which so loses every tie.


def reduce_window(x: Any, initial: Any, operation: Any, g: Geometry) -> Any:
    """`lax.reduce_window` over the windows of `g`, of one image or of a tuple of them."""
    kernel, stride, dilation = ((1, *each, 1) for each in (g.kernel, g.stride, g.dilation))
    padding = [(0, 0), *g.padding, (0, 0)]
    with own_calls.marked():
        return lax.reduce_window(x, initial, operation, kernel, stride, padding, None, dilation)


def winners(x: Array, least: np.ndarray, g: Geometry) -> Array:
    """Reduces pairs of a value and its pixel's number, and turns the best pixel into its tap."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (first, i), (second, j) = a, b
        first_is_nan, second_is_nan = first != first, second != second
        tie = (first == second) | (first_is_nan & second_is_nan)
        wins = lax.select(tie, i < j, first_is_nan | (first > second))
        return lax.select(wins, first, second), lax.select(wins, i, j)

    numbers = jnp.broadcast_to(lax.iota(np.int32, g.pixels).reshape(1, *g.size, 1), x.shape)
    _, pixel = reduce_window((x, numbers), (least, _NO_PIXEL), better, g)
    tap = jnp.zeros_like(pixel)
    for axis, (a, at) in enumerate(zip(g.axes, unravel(pixel, g.size)), 1):
        tap = tap * a.kernel + (at + a.low - positions(pixel.shape, axis) * a.stride) // a.dilation
    return jnp.where(pixel == _NO_PIXEL, -1, tap)


def at_winners(x: Array, won: Array, g: Geometry) -> Array:
    """Each window's value at its winning tap, or zero if it has none."""
    take = jax.vmap(jax.vmap(lambda row, pixel: row[pixel], -1, -1))
    return jnp.where(won >= 0, take(lax.collapse(x, 1, -1), pixels(won, g)), 0)


def onto_winners(dy: Array, won: Array, g: Geometry) -> Array:
    """The transpose of `at_winners`. As in lax, it is a scatter."""
    add = jax.vmap(jax.vmap(lambda a, pixel: jnp.zeros(g.pixels, a.dtype).at[pixel].add(a), -1, -1))
    dx = add(jnp.where(won >= 0, dy, 0), pixels(won, g))
    return dx.reshape(dy.shape[0], *g.size, dy.shape[-1])


def pixels(won: Array, g: Geometry) -> Array:
    """The number of the pixel under each winning tap, or 0 if there is none."""
    pixel = jnp.zeros_like(won, np.int32)
    for axis, (a, tap) in enumerate(zip(g.axes, unravel(won.astype(np.int32), g.kernel))):
        window = positions(won.shape, won.ndim - 1 - g.rank + axis)
        pixel = pixel * a.size + window * a.stride + (tap * a.dilation - a.low)
    return jnp.where(won >= 0, pixel, 0)


def onto_windows(dy: Array, g: Geometry) -> Array:
    """The transpose of a sum over windows: the same sum over `dy`, spread out by the stride."""
    zero, gaps = np.zeros((), dy.dtype), [(0, 0, s - 1) for s in (1, *g.stride, 1)]
    windows = g.mirrored().map(lambda a: a.replace(size=a.length, inflation=1))
    return reduce_window(lax.pad(dy, zero, gaps), zero, lax.add, windows)
