"""Packed sequences: where segments end, and the three passes of a depthwise layer on them.

`changes` is true at each step whose id differs from the one before.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import gather, partial_sums, shifts
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.loops import CHUNK, Index, positions, read, sum_terms
from jaxconv._arrays.padding import pad_zeros
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Task


def steps_since_change(changes: Array) -> Array:
    """For each step, how many before it are in its segment."""
    time = changes.ndim - 1
    at = positions(changes.shape, time)
    return at - lax.cummax(jnp.where(changes, at, 0), time)


def steps_until_change(changes: Array) -> Array:
    """For each step, how many after it are in its segment."""
    backward = pad_zeros(jnp.flip(changes, -1), [(1, -1)], changes.ndim - 1)
    return jnp.flip(steps_since_change(backward), -1)


def within_segment(a: Array, keep: Array) -> Array:
    """`a`, zeroed where `keep`, which has its leading axes, is false."""
    keep = lax.expand_dims(keep, range(keep.ndim, a.ndim))
    return jnp.where(keep, a, jnp.zeros((), a.dtype))


def behind_outputs(changes: Array, g: Geometry) -> Array:
    """`steps_since_change` at the outputs."""
    return steps_since_change(changes)[:, g.size[0] - g.out[0] :]


def lag(tap: Index, g: Geometry) -> Index:
    """How many steps back a tap reads."""
    return (g.kernel[0] - 1 - tap) * g.dilation[0]


def _weighted_sum(values: Callable[[Index], Array], kernel: Array, p: Task) -> Array:
    def term(tap: Index) -> Array:
        return values(tap).astype(p.accumulator) * read(kernel, [tap], (1,))

    return sum_terms(p.geometry.taps, term, CHUNK)


def _forward(p: Task, changes: Array, x: Array, kernel: Array) -> Array:
    g = p.geometry
    read_tap, behind = shifts.fastest_tap_reader(x, g, p.target), behind_outputs(changes, g)
    return _weighted_sum(lambda t: within_segment(read_tap(t), lag(t, g) <= behind), kernel, p)


def _input_grad(p: Task, changes: Array, y: Array, kernel: Array) -> Array:
    g = p.geometry
    read_tap, ahead = (
        shifts.fastest_tap_reader(y, g.mirrored(), p.target),
        steps_until_change(changes),
    )

    def values(tap: Index) -> Array:
        return within_segment(read_tap(g.taps - 1 - tap), lag(tap, g) <= ahead)

    return _weighted_sum(values, kernel, p)


def _kernel_grad(p: Task, changes: Array, x: Array, y: Array) -> Array:
    g = p.geometry
    behind = behind_outputs(changes, g)
    if not p.target.fuses_slices:

        def keep(block: Block) -> Array:
            reach = gather.take_pixels(behind[..., None], block.coordinates(), None)
            return lag(positions((1, 1, g.taps), 2), g) <= reach

        blocks = partial_sums.schedule(p).blocks
        return partial_sums.kernel_grad(x, y, jnp.multiply, p, blocks, keep)[:, None]
    read_tap = shifts.tap_reader(x, g)

    def sums(block: Block) -> Array:
        taps = (block.start[0] + i for i in range(*block.size))
        values = [within_segment(read_tap(t), lag(t, g) <= behind) for t in taps]
        products = jnp.stack(values, 2).astype(p.accumulator) * y[:, :, None].astype(p.accumulator)
        return products.sum((0, 1), p.accumulator)

    return Blocks.of_at_most(2 * CHUNK, g.kernel).map(sums, (1, p.channels), p.accumulator)


# By the array that each returns. Each is one fused loop, as in the "depthwise" lowering.
DEPTHWISE: dict[str, Callable[..., Array]] = {
    "y": _forward,
    "x": _input_grad,
    "kernel": _kernel_grad,
}
