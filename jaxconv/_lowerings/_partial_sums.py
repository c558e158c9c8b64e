"""The kernel gradient without a GEMM, for depthwise and small groups.

XLA's CPU backend does not vectorise a reduction over positions. So products are added
elementwise, several blocks at a time, into partial sums that stay in cache; only those are reduced.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._blocks import Blocks, repeat
from jaxconv._gather import gather_windows, take_pixels
from jaxconv._geometry import ceil_div
from jaxconv._lowerings import _shared
from jaxconv._problem import Op, Problem

_BLOCKS_PER_STEP = 7


def kernel_grad(
    x: Array, dy: Array, multiply: Callable[[Array, Array], Array], p: Problem
) -> Array:
    """Sums `multiply(columns, rows)`, of `(*positions, taps, C)` and `(*positions, 1, O)`."""
    g, blocks = p.geometry, schedule(p).blocks
    steps = ceil_div(blocks.count, _BLOCKS_PER_STEP)
    per_step = ceil_div(blocks.count, steps)

    def products(number: Array) -> Array:
        block = blocks[jnp.minimum(number, blocks.count - 1)]
        columns = gather_windows(x, g, block).reshape(*block.size, g.taps, -1)
        rows = take_pixels(dy, block.coordinates(), None)[..., None, :]
        terms = block.fresh(multiply(columns.astype(p.accumulator), rows.astype(p.accumulator)))
        return jnp.where(number < blocks.count, terms, 0) if blocks.count % per_step else terms

    def step(i: Array, total: Array) -> Array:
        terms = (products(i * per_step + j) for j in range(per_step))
        return functools.reduce(operator.add, terms, total)

    like = jax.eval_shape(products, np.int32(0))
    partial_sums = repeat(steps, step, jnp.zeros(like.shape, like.dtype))
    return partial_sums.reshape(math.prod(blocks.size), -1).sum(0, p.accumulator)


def schedule(p: Problem) -> _shared.Schedule:
    """The other two passes are one fused loop each, and hold nothing."""
    if p.op is not Op.KERNEL_GRAD:
        return _shared.Schedule(Blocks.whole((p.batch,)), 0)
    # The partial sums are read and written on every step, so they get a part of the workspace.
    smaller = p.replace(workspace=_shared.workspace(p) // 4)
    weights = math.prod(p.shape("kernel", ()))
    return _shared.fit(smaller, p.geometry.out, weights * p.accumulator.itemsize)
