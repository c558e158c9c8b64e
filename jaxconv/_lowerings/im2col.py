"""The gather and the GEMM, block by block. It computes any problem."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import gemm, shifts, staggering
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import copies_runs, window_reader
from jaxconv._arrays.loops import UNROLL, materialize
from jaxconv._arrays.overlap_add import overlap_add, overlap_add_blocks
from jaxconv._arrays.schedule import Schedule, column_schedule, padded_bytes, wide_bytes
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec.problem import PASSES, Op, Task


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    """y = im2col(x) @ W"""
    columns, kernel = _columns_of(x, p), gemm.operand(kernel, p)
    return blocks.map(
        lambda block: gemm.columns_times_kernel(columns(block), kernel, p), (p.features,), p.dtype
    )


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    """dx = col2im(dy @ W.T)"""
    kernel = gemm.operand(kernel, p)
    return overlap_add_blocks(
        lambda block: gemm.dy_times_kernel(block.read(dy), kernel, p), blocks, p
    )


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    """dW = im2col(x).T @ dy"""
    return gemm.sum_columns_times_dy(_columns_of(x, p), lambda block: block.read(dy), blocks, p)


def im2col(x: Array, p: Task, blocks: Blocks) -> Array:
    g = p.geometry
    if p.target.fuses_slices and g.taps <= UNROLL:
        return shifts.windows(x, g, _tap_axis(p))
    if p.target.fuses_slices and staggering.is_compact(g):
        return jnp.moveaxis(staggering.windows(x, g), -2, _tap_axis(p))
    gather = window_reader(x, p)
    columns = materialize(lambda: gather(blocks.block(0)), p.target)
    return columns.reshape(p.batch, -1, g.taps).swapaxes(1, 2) if p.taps_first else columns


def col2im(columns: Array, p: Task, blocks: Blocks) -> Array:
    g, axis = p.geometry, _tap_axis(p)
    columns = lax.collapse(columns, axis, axis + g.rank)
    if p.target.fuses_slices and shifts.worth_placing(g):
        return shifts.add_windows(columns, g, axis, p.accumulator)
    rows = jnp.moveaxis(columns, axis, -2)
    if p.target.fuses_slices and staggering.is_compact(g):
        return staggering.add_windows(rows, g, p.accumulator)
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
    summed_in_place = p.op is Op.INPUT_GRAD and schedule.blocks.size[1:] != p.geometry.out
    if summed_in_place and p.dtype != p.accumulator:
        copies += wide_bytes(p, "x")
    return schedule.replace(copies=copies)


def _mirrored(p: Task) -> bool:
    """The mirror image's columns hold the features instead of the channels."""
    g = p.geometry
    if p.target.devices > 1:  # The features may be split, and columns of them would be gathered.
        return False
    if p.known_batch * g.windows < 8 * p.features:  # Mirroring the kernel would cost more.
        return False
    # The input gradient trades col2im for a cheaper gather, and the forward pass the reverse.
    smaller = {Op.INPUT_GRAD: 2 / 3, Op.KERNEL_GRAD: 2, Op.FORWARD: 3}[p.op]
    return smaller * g.pixels * p.features <= g.windows * p.channels


LOWERING = Lowering(
    {
        Op.FORWARD: forward,
        Op.INPUT_GRAD: input_grad,
        Op.KERNEL_GRAD: kernel_grad,
        Op.IM2COL: im2col,
        Op.COL2IM: col2im,
    },
    _schedule,
    one_group_at_a_time=gemm.loops_over_groups,
    mirrored=_mirrored,
)
