"""The kernel gradient without a GEMM, for depthwise and small groups.

XLA's CPU backend does not vectorise a reduction over positions. So products are added
elementwise, several blocks at a time, into partial sums that stay in cache; only those are reduced.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import gather_windows, kept
from jaxconv._arrays.loops import Index, materialize, plus, repeat, times
from jaxconv._arrays.schedule import Schedule, fit, wide_bytes, workspace
from jaxconv._arrays.workarounds import as_bits_if_needed, from_bits
from jaxconv._spec import Task, ceil_div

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
    g, x_bits, dy_bits = p.geometry, as_bits_if_needed(x), as_bits_if_needed(dy)
    steps = ceil_div(blocks.count, _BLOCKS_PER_STEP)
    per_step = ceil_div(blocks.count, steps)
    last_step = (steps - 1) * per_step  # The number of its first block.

    def products(block: Block) -> Array:
        columns = from_bits(gather_windows(x_bits, g, block), x.dtype)
        columns = columns.reshape(*block.size, g.taps, -1)
        columns = kept(columns, keep(block)) if keep else columns
        rows = lax.expand_dims(from_bits(block.read(dy_bits), dy.dtype), [-2])
        return block.zero_repeats(multiply(*(a.astype(p.accumulator) for a in (columns, rows))))

    def terms(step: Index) -> Iterator[Array]:
        # The blocks are placed at once. XLA would compile a kernel for each one's coordinates.
        numbers = plus(lax.iota(np.int32, per_step), times(step, per_step))
        placed = blocks.block(lax.min(numbers, np.int32(blocks.count - 1)))
        for j in range(per_step):
            term, always_counts = products(placed.among(j)), j < blocks.count - last_step
            yield term if always_counts else kept(term, numbers[j] < blocks.count)

    if steps == 1:
        partial_sums = materialize(lambda: functools.reduce(lax.add, terms(0)), p.target)
    else:
        zeros = jnp.zeros_like(jax.eval_shape(lambda: next(terms(0))))
        partial_sums = repeat(steps, lambda i, a: functools.reduce(lax.add, terms(i), a), zeros)
    return lax.collapse(partial_sums, 0, len(blocks.size)).sum(0, p.accumulator)


def schedule(p: Task) -> Schedule:
    # The partial sums are read and written on every step, so they get a part of the workspace.
    fitted = fit(p, p.geometry.out, wide_bytes(p, "kernel"), workspace(p) // 4)
    return fitted._replace(terms=2 * min(fitted.blocks.count, _BLOCKS_PER_STEP))
