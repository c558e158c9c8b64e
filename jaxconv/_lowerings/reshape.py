"""Windows that do not overlap (1x1 layers, patch embeddings), for which im2col is a reshape.

The input is cut into cells, one per window: `(N, out[0], cell[0], out[1], cell[1], ..., C)`.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array

from jaxconv._arrays import gemm
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.loops import interleave, materialize, read, write
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._arrays.schedule import Counts, Schedule, column_schedule, gemm_counts, gemm_shape
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Op, Problem, Task
from jaxconv._spec.sizes import Shape


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    x, kernel = pad_zeros(x, _margins(p.geometry)), gemm.operand(kernel, p)

    def compute(block: Block) -> Array:
        return gemm.columns_times_kernel(_columns(x, p, block), kernel, p)

    return blocks.map(compute, (p.features,), p.dtype)


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g, kernel = p.geometry, gemm.operand(kernel, p)

    def compute(block: Block) -> Array:
        columns = gemm.dy_times_kernel(gemm.rows_of(dy, block, p), kernel, p).astype(p.dtype)
        columns = columns.reshape(*block.size, *g.kernel, p.channels)
        gaps = [(0, c - k) for c, k in zip(_cell(g), g.kernel)]
        axes = interleave(range(g.rank + 1), range(g.rank + 1, 2 * g.rank + 1))
        return pad_zeros(columns, gaps, g.rank + 1).transpose(*axes, columns.ndim - 1)

    def store(block: Block, cells: Array) -> Array:
        return write(cells, interleave(block.start, [0] * g.rank), compute(block))

    cells = blocks.fold(store, jnp.zeros((*interleave(blocks.grid, _cell(g)), p.channels), p.dtype))
    tiled = [n * c for n, c in zip(g.out, _cell(g))]
    image = cells.reshape(p.batch, *tiled, p.channels)
    return crop(image, _margins(g))


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    columns = functools.partial(_columns, pad_zeros(x, _margins(p.geometry)), p)
    return gemm.sum_columns_times_dy(lambda b: b.zero_repeats(columns(b)), dy, blocks, p)


def _cell(g: Geometry) -> Shape:
    return tuple(s if n > 1 else k for n, k, s in zip(g.out, g.kernel, g.stride))


def _margins(g: Geometry) -> list[tuple[int, int]]:
    """The padding that makes the input a whole number of cells."""
    return [(lo, n * c - size - lo) for size, lo, n, c in zip(g.size, g.low, g.out, _cell(g))]


def _columns(padded: Array, p: Task, block: Block) -> Array:
    # Each block reshapes anew. XLA would copy an array that enters a loop with an axis of size 1.
    g = p.geometry
    cells = padded.reshape(*interleave((p.batch, *g.out), _cell(g)), p.channels)
    last = cells.ndim - 1

    def copy() -> Array:
        box = read(cells, interleave(block.start, [0] * g.rank), interleave(block.size, g.kernel))
        box = gemm.operand(box, p).transpose(0, *range(1, last, 2), *range(2, last, 2), last)
        return box.reshape(*box.shape[:-2], -1)  # The last taps and the channels are one run.

    # With one tap or one window, the transpose moves nothing.
    return materialize(copy, p.target) if min(g.taps, g.windows) > 1 else copy()


def _schedule(p: Task) -> Schedule:
    g = p.geometry
    cells = p.windows * math.prod(_cell(g)) * p.channels
    copies = cells * p.nbytes("x") // p.elements("x") if any(map(any, _margins(g))) else 0
    # On a CPU without a fast product of bytes, XLA converts those too.
    unconverted = p.operand_dtype == (
        p.accumulator if p.target.is_cpu else gemm.gemm_type(p.operand_dtype, p)
    )
    plain = math.prod(_cell(g)) == 1 and p.groups == 1
    if plain and p.op is not Op.KERNEL_GRAD and p.dtype == p.accumulator and unconverted:
        # The image is its own column matrix, so blocks would only add copies.
        return Schedule.at_once(p, copies).replace(gemm=gemm_shape(p, p.windows))
    return column_schedule(p).replace(copies=copies + gemm.reordered_bytes(p))


def _counts(p: Task, schedule: Schedule) -> Counts:
    reordered = p.geometry.taps > 1 or not p.geometry.unit_stride
    counts = gemm_counts(p, schedule)
    return counts | {"cell_element": counts["cell_element"] + reordered * p.elements("columns")}


def _obstacle(p: Problem) -> str | None:
    g = p.geometry
    for axis, (k, s, d, n) in enumerate(zip(g.kernel, g.stride, g.dilation, g.out)):
        if k > 1 and (d > 1 or (k > s and n > 1)):
            return (
                f"its windows must be undilated and disjoint, but spatial axis {axis} has kernel "
                f"size {k}, stride {s} and dilation {d}"
            )
    return None


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.INPUT_GRAD: input_grad, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    _counts,
    "disjoint windows need no gather",
    gemm.can_win,
    _obstacle,
    reads_kernel=gemm.reads_kernel,
    one_group_at_a_time=gemm.loops_over_groups,
)
