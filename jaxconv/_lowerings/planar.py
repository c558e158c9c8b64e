"""Columns stored tap by tap, so that every copy and sum runs over a long row of positions.

That is the order of channels-first `im2col`, and the fast one for col2im onto few channels (stems,
RGB outputs).
"""

import jax.numpy as jnp
from jax import Array

from jaxconv._arrays import gemm, planes
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.loops import read, write
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._arrays.schedule import Schedule, column_schedule
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec.problem import Op, Task
from jaxconv._spec.sizes import known

Margins = list[tuple[int, int]]


def im2col(x: Array, p: Task, blocks: Blocks) -> Array:
    g = p.geometry
    return planes.unfold(pad_zeros(x[..., 0], planes.margins(g)), g, p.target)


def col2im(columns: Array, p: Task, blocks: Blocks) -> Array:
    g = p.geometry
    columns = columns.reshape(p.batch, *g.kernel, 1, *g.out)
    return crop(planes.fold(columns, g, p.accumulator, p.target), planes.margins(g), 2)


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g = p.geometry
    weights = kernel.reshape(-1, p.channels, p.features).swapaxes(0, 1).reshape(-1, p.features)
    once, per_block = _margins(p, blocks)

    def add(block: Block, image: Array) -> Array:
        columns = gemm.einsum("ko,mo->km", weights, block.read(dy).reshape(-1, p.features), p)
        columns = block.zero_repeats(
            columns.reshape(p.channels, *g.kernel, *block.size), g.rank + 1
        )
        part = crop(planes.fold(columns, g, p.accumulator, p.target), per_block, 2)
        start = [0, *(i * s for i, s in zip(block.start, (1, *g.stride)))]
        return write(image, start, read(image, start, part.shape) + part)

    size = [n + lo + hi for n, (lo, hi) in zip(g.size, once)]
    # Transposed once, after the loop. Inside it, XLA would transpose the whole image per block.
    total = blocks.fold(add, jnp.zeros((p.channels, p.batch, *size), p.accumulator))
    return jnp.moveaxis(crop(total, once, 2), 0, -1)


def _margins(p: Task, blocks: Blocks) -> tuple[Margins, Margins]:
    """The padding of the axes that blocks split, cropped once, and of the rest, per block."""
    axes = list(zip(planes.margins(p.geometry), blocks.counts[1:]))
    return [m if n > 1 else (0, 0) for m, n in axes], [(0, 0) if n > 1 else m for m, n in axes]


def _schedule(p: Task) -> Schedule:
    g, size = p.geometry, p.channels * p.accumulator.itemsize
    if p.op is not Op.INPUT_GRAD:
        return Schedule.at_once(p, p.known_batch * planes.held(g, g.out) * size)
    schedule = column_schedule(p)
    examples, *windows = schedule.blocks.size
    held = p.known_batch * g.reach + known(examples) * planes.held(g, tuple(windows))
    count, rows, width, depth = schedule.gemm or ()
    return schedule.replace(copies=held * size, gemm=(count, depth, width, rows))


LOWERING = Lowering(
    {Op.INPUT_GRAD: input_grad, Op.IM2COL: im2col, Op.COL2IM: col2im},
    _schedule,
    lambda p: planes.obstacle(p.geometry),
    one_group_at_a_time=lambda p: True,
)
