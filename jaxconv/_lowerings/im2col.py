"""The gather and the GEMM, which compute any problem.

`im2col` gathers each window into a row of columns, and `col2im` adds such rows back onto their
pixels. Each pass is then one matrix product. Columns are large, so they exist one block at a time.
Where windows do not overlap, `BY_CELLS` makes the same columns with no gather.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import cells, gemm, walk
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import copies_runs, window_reader
from jaxconv._arrays.loops import UNROLL, VECTOR, materialize, unrolled
from jaxconv._arrays.overlap_add import overlap_add, overlap_add_blocks, terms_per_pixel
from jaxconv._arrays.schedule import (
    Counts,
    Schedule,
    column_schedule,
    gemm_counts,
    gemm_shape,
    padded_bytes,
    running_total_bytes,
)
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec import PASSES, Op, Problem, Task, known


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks, im2col: Any) -> Array:
    """y = im2col(x) @ W"""
    columns, kernel = im2col(x, p), gemm.operand(kernel, p)
    return blocks.map(
        lambda block: gemm.columns_times_kernel(columns(block), kernel, p), (p.features,), p.dtype
    )


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks, col2im: Any) -> Array:
    """dx = col2im(dy @ W.T)"""
    kernel = gemm.operand(kernel, p)
    return col2im(lambda b: gemm.dy_times_kernel(gemm.rows_of(dy, b, p), kernel, p), blocks, p)


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks, im2col: Any) -> Array:
    """dW = im2col(x).T @ dy"""
    columns = im2col(x, p)

    def part(block: Block) -> Array:
        rows = block.zero_repeats(gemm.rows_of(dy, block, p))
        return gemm.columns_times_dy(columns(block), rows, p)

    shape = (p.groups, p.geometry.taps * p.group_channels, p.group_features)
    return blocks.sum(part, shape, p.accumulator).swapaxes(0, 1)


def _passes(im2col: Any, col2im: Any) -> dict[Op, Callable[..., Array]]:
    return {
        Op.FORWARD: functools.partial(forward, im2col=im2col),
        Op.INPUT_GRAD: functools.partial(input_grad, col2im=col2im),
        Op.KERNEL_GRAD: functools.partial(kernel_grad, im2col=im2col),
    }


def _patches(x: Array, p: Task, blocks: Blocks) -> Array:
    g = p.geometry
    if not p.target.is_cpu and g.taps <= UNROLL:
        return jnp.stack(list(map(walk.Taps.of(x, g).read, range(g.taps))), _tap_axis(p))
    gather = window_reader(x, p)
    columns = materialize(lambda: gather(blocks.block(0)), p.target)
    return columns.reshape(p.batch, -1, g.taps).swapaxes(1, 2) if p.taps_first else columns


def _added_patches(columns: Array, p: Task, blocks: Blocks) -> Array:
    g, axis = p.geometry, _tap_axis(p)
    columns = lax.collapse(columns, axis, axis + g.rank)
    if not p.target.is_cpu and walk.worth_placing(g):
        taps = walk.placed(lambda tap: lax.index_in_dim(columns, tap, axis, False), g)
        return taps.map(lambda a, _: a.astype(p.accumulator)).reduce()
    rows = jnp.moveaxis(columns, axis, -2)
    return materialize(
        lambda: overlap_add(rows, g, g.low, g.size, p.accumulator).astype(p.dtype), p.target
    )


def _tap_axis(p: Task) -> int:
    return 1 if p.taps_first else p.geometry.rank + 1


def _columns_of(x: Array, p: Task) -> Callable[[Block], Array]:
    gather = window_reader(x, p)

    def copy(block: Block) -> Array:
        columns = gemm.operand(gather(block), p)
        return block.zero_repeats(columns) if p.op is Op.KERNEL_GRAD else columns

    return lambda block: materialize(lambda: copy(block), p.target)


def _schedule(p: Task) -> Schedule:
    copies = padded_bytes(p) if p.result_role != "x" and copies_runs(p) else 0
    if p.op not in PASSES:
        return Schedule.at_once(p, copies + p.taps_first * p.nbytes("columns"))
    schedule = column_schedule(p)
    if p.op is Op.INPUT_GRAD:
        terms = unrolled(math.prod(terms_per_pixel(p.geometry, schedule.blocks.size[1:])))
        schedule = schedule._replace(terms=terms)
        copies += running_total_bytes(p, schedule.blocks.count > 1)
    return schedule._replace(copies=copies + gemm.reordered_elements(p) * p.accumulator.itemsize)


def _counts(p: Task, schedule: Schedule) -> Counts:
    g = p.geometry
    if p.op is Op.INPUT_GRAD:
        examples, *windows = map(known, schedule.blocks.size)
        pixels = examples * math.prod(map(min, g.footprint(tuple(windows)), g.size))
        rows = schedule.blocks.count * pixels * math.prod(terms_per_pixel(g, tuple(windows)))
        kind, length, padded = "col2im", p.channels, False
    else:
        taps, padded = (g.kernel[-1], g.reach > g.pixels) if copies_runs(p) else (1, False)
        kind, rows, length = "gather", p.windows * g.taps // taps, taps * p.channels
    return gemm_counts(p, schedule) | {
        f"{kind}_row": rows,
        f"{kind}_element": rows * length,
        f"{kind}_leftover": rows * (length % VECTOR),
        "padded_element": padded * p.known_batch * g.reach * p.channels,
    }


def _mirrored(p: Task) -> bool:
    """Whether to compute the mirror image, whose columns hold features instead of channels."""
    g = p.geometry
    if p.target.devices > 1:  # The features may be split, and columns of them would be gathered.
        return False
    if p.windows < 8 * p.features:  # Mirroring the kernel would cost more.
        return False
    # How much smaller the columns must get. Mirroring turns the input gradient's col2im into a
    # gather, which is cheaper, and the forward pass's gather into col2im.
    smaller = {Op.INPUT_GRAD: 2 / 3, Op.KERNEL_GRAD: 2, Op.FORWARD: 3}[p.op]
    return smaller * g.pixels * p.features <= g.windows * p.channels


def _worth_trying(p: Task) -> bool:
    """For many small groups, a CPU would read all of a large image again for each group's GEMM."""
    small = p.geometry.taps <= 16 and p.group_channels <= 8 and p.group_features in (4, 8)
    many = p.op is Op.KERNEL_GRAD and small and p.groups >= 8 and p.elements("x") > 2**19
    return gemm.can_win(p) and not (many and p.target.is_cpu)


LOWERING = Lowering(
    _passes(_columns_of, overlap_add_blocks) | {Op.IM2COL: _patches, Op.COL2IM: _added_patches},
    _schedule,
    _counts,
    "the GEMM pays for the gather",
    _worth_trying,
    reads_kernel=gemm.reads_kernel,
    # A CPU's batched GEMM transposes its arrays in every block.
    one_group_at_a_time=lambda p: p.target.runs_in_turn,
    mirrored=_mirrored,
)


def _cell_schedule(p: Task) -> Schedule:
    g, size = p.geometry, math.prod(cells.cell(p.geometry))
    padded = p.windows * size * p.channels * p.nbytes("x") // p.elements("x")
    copies = padded * any(map(any, cells.margins(g)))
    # On a CPU without a fast product of bytes, XLA converts those too.
    multiplied = p.accumulator if p.target.is_cpu else gemm.gemm_type(p.operand_dtype, p)
    unconverted = p.operand_dtype == multiplied and p.dtype == p.accumulator
    if size == p.groups == 1 and p.op is not Op.KERNEL_GRAD and unconverted:
        # The image is its own column matrix, so blocks would only add copies.
        return Schedule.at_once(p, copies)._replace(gemm=gemm_shape(p, p.windows))
    copies += gemm.reordered_elements(p) * p.accumulator.itemsize
    return column_schedule(p)._replace(copies=copies)


def _cell_counts(p: Task, schedule: Schedule) -> Counts:
    g, counts = p.geometry, gemm_counts(p, schedule)
    copied = p.elements("columns") * (g.taps > 1 or not g.unit_stride)
    rows = copied // (g.kernel[-1] * p.channels)
    return counts | {"cell_element": counts["cell_element"] + copied, "cell_row": rows}


def _overlap(p: Problem) -> str | None:
    for axis, a in enumerate(p.geometry.axes):
        if a.kernel > 1 and (a.dilation > 1 or (a.kernel > a.stride and a.out > 1)):
            return (
                f"its windows must be undilated and disjoint, but spatial axis {axis} has kernel "
                f"size {a.kernel}, stride {a.stride} and dilation {a.dilation}"
            )
    return None


BY_CELLS = dataclasses.replace(
    LOWERING,
    computes=_passes(cells.im2col, cells.col2im),
    schedule=_cell_schedule,
    counts=_cell_counts,
    reason="disjoint windows need no gather",
    obstacle=_overlap,
    mirrored=lambda p: False,
)
