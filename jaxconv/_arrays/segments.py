"""Packed sequences: which taps of a causal window lie in the window's own segment.

Time is the first spatial axis. `changes` is true at each step whose id differs from the one before.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays.gather import kept
from jaxconv._arrays.loops import Index, positions, unravel
from jaxconv._arrays.padding import pad_zeros
from jaxconv._arrays.walk import Taps
from jaxconv._spec import Geometry


def steps_since_change(changes: Array) -> Array:
    """For each step, how many steps before it are in its segment."""
    time = changes.ndim - 1
    at = positions(changes.shape, time)
    return at - lax.cummax(jnp.where(changes, at, 0), time)


def steps_until_change(changes: Array) -> Array:
    """For each step, how many steps after it are in its segment."""
    backward = pad_zeros(jnp.flip(changes, -1), [(1, -1)], changes.ndim - 1)
    return jnp.flip(steps_since_change(backward), -1)


def reach(changes: Array, g: Geometry) -> Array:
    """For each window, how many steps back it may read."""
    return steps_since_change(changes)[:, g.size[0] - g.out[0] :]


def lag(tap: Index, g: Geometry) -> Index:
    """How many steps back a tap reads."""
    return (g.kernel[0] - 1 - unravel(tap, g.kernel)[0]) * g.dilation[0]


def masked(taps: Taps, g: Geometry, limit: Array) -> Taps:
    """`taps`, with zeros in the windows whose `limit` is below a tap's lag."""
    return taps.map(lambda pixels, tap: kept(pixels, lag(tap, g) <= limit))
