"""The kernel gradient without a GEMM, for depthwise and small groups.

XLA's CPU backend does not vectorise a reduction over positions. So products are added
elementwise, several blocks at a time, into partial sums that stay in cache; only those are reduced.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import gather_windows, kept, take_pixels
from jaxconv._arrays.loops import repeat
from jaxconv._arrays.schedule import Schedule, fit, wide_bytes, workspace
from jaxconv._arrays.workarounds import as_bits_if_needed, from_bits
from jaxconv._spec.problem import Task
from jaxconv._spec.sizes import ceil_div

_BLOCKS_PER_STEP = 7


def kernel_grad(
    x: Array,
    dy: Array,
    multiply: Callable[[Array, Array], Array],
    p: Task,
    blocks: Blocks,
    keep: Callable[[Block], Array] | None = None,
) -> Array:
    """Sums `multiply(columns, rows)` over all positions.

    `columns` of `x` are `(*positions, taps, C)`, and `rows` of `dy` are `(*positions, 1, O)`.
    A tap reads zero where `keep(block)`, which broadcasts to `(*positions, taps)`, is false.
    """
    g = p.geometry
    steps = ceil_div(blocks.count, _BLOCKS_PER_STEP)
    per_step = ceil_div(blocks.count, steps)
    x_bits, dy_bits = as_bits_if_needed(x), as_bits_if_needed(dy)

    def products(number: Array) -> Array:
        block = blocks.block(jnp.minimum(number, blocks.count - 1))
        columns = from_bits(gather_windows(x_bits, g, block), x.dtype)
        columns = columns.reshape(*block.size, g.taps, -1)
        columns = kept(columns, keep(block)) if keep else columns
        rows = from_bits(take_pixels(dy_bits, block.coordinates(), None), dy.dtype)[..., None, :]
        terms = block.zero_repeats(multiply(*(a.astype(p.accumulator) for a in (columns, rows))))
        return jnp.where(number < blocks.count, terms, 0) if blocks.count % per_step else terms

    def step(i: Array, total: Array) -> Array:
        terms = (products(i * per_step + j) for j in range(per_step))
        return functools.reduce(operator.add, terms, total)

    like = jax.eval_shape(products, np.int32(0))
    partial_sums = repeat(steps, step, jnp.zeros(like.shape, like.dtype))
    return lax.collapse(partial_sums, 0, len(blocks.size)).sum(0, p.accumulator)


def schedule(p: Task) -> Schedule:
    # The partial sums are read and written on every step, so they get a part of the workspace.
    return fit(p, p.geometry.out, wide_bytes(p, "kernel"), workspace(p) // 4)
