"""Blocks that fit the workspace, and the memory and work that a computation takes."""

import math
from typing import NamedTuple

from jaxconv._arrays.blocks import Blocks
from jaxconv._arrays.gemm import gemm_type, reordered_elements
from jaxconv._arrays.loops import VECTOR
from jaxconv._spec import MIB, Op, Shape, Task, known

Counts = dict[str, float]  # How often a computation does each named thing.


class Schedule(NamedTuple):
    """The blocks in which a lowering works, and what it holds meanwhile."""

    blocks: Blocks
    workspace: int = 0  # bytes of columns in one block
    gemm: Shape | None = None  # (GEMMs, M, K, N) in one block
    copies: int = 0  # bytes of padded, converted or transposed whole arrays
    terms: int = 0  # parts that the program spells out one by one, and that take time to build

    @classmethod
    def at_once(cls, p: Task, copies: int = 0, terms: int = 0) -> "Schedule":
        grid = (p.batch, *p.geometry.out)
        return cls(Blocks(grid, grid), copies=copies, terms=terms)


def workspace(p: Task, weights: int = 0) -> int:
    """The most bytes in a block of columns, which a GEMM multiplies by `weights` elements."""
    least, most = p.target.workspace
    # Each block reads all the weights, so large weights need large blocks to pay for them.
    default = min(max(least, 2 * weights * p.accumulator.itemsize), most)
    return (p.workspace or default) // p.target.copies_per_device


def fit(p: Task, grid: Shape, position_bytes: int, cap: int) -> Schedule:
    """The largest blocks of `(batch, *grid)` that hold at most `cap` bytes, or one position."""
    blocks = Blocks.of_at_most(cap // position_bytes, (p.batch, *grid))
    return Schedule(blocks, positions_in(blocks) * position_bytes)


def positions_in(blocks: Blocks) -> int:
    return math.prod(map(known, blocks.size))


def column_schedule(p: Task) -> Schedule:
    """Blocks for one GEMM per group, between columns and `y`."""
    depth, width = p.geometry.taps * p.group_channels, p.group_features
    column_type = p.accumulator if p.op is Op.INPUT_GRAD else gemm_type(p.operand_dtype, p)
    if p.op is Op.FORWARD and p.groups == 1 and depth <= width and p.dtype == p.accumulator:
        # One GEMM writes the result in place, where blocks would zero it and copy into it. For a
        # result that is wider than the columns, that is worth more than keeping them in cache.
        roomy = p.replace(workspace=p.workspace or max(*p.target.workspace, 16 * MIB))
        whole = fit(p, p.geometry.out, depth * column_type.itemsize, workspace(roomy))
        if whole.blocks.count == 1:
            return whole._replace(gemm=gemm_shape(p, positions_in(whole.blocks)))
    position_bytes = max(depth * column_type.itemsize, width * p.accumulator.itemsize) * p.groups
    schedule = fit(p, p.geometry.out, position_bytes, workspace(p, depth * p.features))
    return schedule._replace(gemm=gemm_shape(p, positions_in(schedule.blocks)))


def gemm_shape(p: Task, rows: int) -> Shape:
    depth, width = p.geometry.taps * p.group_channels, p.group_features
    return {
        Op.FORWARD: (p.groups, rows, depth, width),
        Op.INPUT_GRAD: (p.groups, rows, width, depth),
        Op.KERNEL_GRAD: (p.groups, depth, rows, width),
    }[p.op]


def gemm_counts(p: Task, schedule: Schedule) -> Counts:
    """The work in the GEMMs of all blocks."""
    count, rows, depth, width = schedule.gemm or ()
    count *= schedule.blocks.count
    kind = "transposed_gemm" if p.op is Op.KERNEL_GRAD else "gemm"
    narrow = min(depth, width) < VECTOR and max(depth, width) < 2 * VECTOR
    return {
        "gemm_product": count * rows * depth * width,
        f"{kind}_left_element": count * rows * depth,
        f"{kind}_right_element": count * depth * width,
        "gemm_result_element": count * rows * width,
        "gemm_narrow_row": count * rows * narrow,
        "stored_element": p.elements(p.result_role) * (schedule.blocks.count > 1),
        "gemm_call": count,
        "cell_element": reordered_elements(p),
    }


def padded_bytes(p: Task) -> int:
    """The size of a padded copy of `x`, if there is padding."""
    g = p.geometry
    size = p.known_batch * g.reach * p.channels * p.operand_dtype.itemsize
    return size if any(map(any, g.padding)) else 0


def wide_bytes(p: Task, role: str) -> int:
    """The size of an array in the accumulator's type."""
    return p.elements(role) * p.accumulator.itemsize


def running_total_bytes(p: Task, loops: bool) -> int:
    """The size of the wide result that a sum keeps, if it `loops` and is then narrowed."""
    return wide_bytes(p, p.result_role) if loops and p.dtype != p.accumulator else 0
