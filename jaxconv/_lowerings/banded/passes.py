"""The passes as GEMMs with the band, a block of rows at a time.

On a long signal, a padded or cropped copy of a whole array would cost more than the GEMMs. So each
block pads its own part of the input, and writes its part of the result in place.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import gemm
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import window_reader
from jaxconv._arrays.loops import VECTOR, Index, materialize, positions, read, sum_terms, write
from jaxconv._arrays.padding import pad_zeros
from jaxconv._arrays.schedule import Counts, Schedule, column_schedule, gemm_counts
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._lowerings.banded.runs import Runs
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec import INDEX_LIMIT, Axis, Geometry, Op, Task, dtypes, is_symbolic, known

_LARGEST_BAND = 2**22


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    runs = Runs(p)
    wide, taps = runs.wide, runs.taps()
    kernel = kernel.reshape(math.prod(p.geometry.kernel[:-1]), -1)
    band = kernel.at[:, taps].get(mode="fill", fill_value=0).reshape(-1, wide.features)
    in_band = jnp.tile(taps < kernel.shape[1], (len(kernel), 1))

    def step(block: Block, result: Array) -> Array:
        y = _product(_columns(x, wide, block), band, in_band, "mk", p).astype(p.dtype)
        return _store(result, y.reshape(*block.size[:-1], -1, p.features), block, runs)

    return blocks.fold(step, jnp.zeros(p.result_shape, p.dtype))


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    """The gradient of the band, summed along its diagonals."""
    runs, (*outer, out) = Runs(p), p.geometry.out
    wide = runs.wide
    row = Axis(out, runs.width, runs.width).fitted(wide.geometry.out[-1])
    rows_of_dy = Geometry((*(Axis(n, 1) for n in outer), row))
    x, dy = x.squeeze(), dy.squeeze()  # XLA copies an array that enters a loop with an axis of 1.

    def part(block: Block) -> Array:
        rows = gemm.operand(_under(dy, rows_of_dy, block, p), p).reshape(*block.size, -1)
        window = block.coordinates()[-1][..., None] * runs.width
        window += positions(rows.shape, rows.ndim - 1) // p.features
        counted = jnp.broadcast_to(window < out, rows.shape)
        rows, counted = (block.zero_repeats(a).reshape(-1, wide.features) for a in (rows, counted))
        return _product(_columns(x, wide, block), rows, counted, "km", p)

    shape = wide.geometry.taps * p.channels, wide.features
    return runs.sum_diagonals(blocks.sum(part, shape, p.accumulator))


def _product(a: Array, b: Array, counted: Array, axes: str, p: Task) -> Array:
    """`a @ b`, less the products with zeros of `b` that are not `counted`. `a` has `axes`.

    Those products matter only where they turn a NaN or an infinity into more NaNs. The results that
    are still not finite without them come from a plain loop, and the others keep their bits.
    """

    def by_gemm(a: Array) -> Array:
        return gemm.einsum(f"{axes},kn->mn", a, b, p)

    def term(k: Index) -> Array:
        left = lax.dynamic_index_in_dim(a, k, axes.index("k"), False)[:, None]
        right, keep = (lax.dynamic_index_in_dim(each, k) for each in (b, counted))
        return jnp.where(keep, left.astype(p.accumulator) * right.astype(p.accumulator), 0)

    def again() -> Array:
        plain = sum_terms(len(b), term, VECTOR)
        return jnp.where(jnp.isfinite(plain), by_gemm(jnp.where(jnp.isfinite(a), a, 0)), plain)

    y = by_gemm(a)
    if dtypes.kind(y.dtype) < dtypes.FLOAT:
        return y
    return lax.cond(jnp.isfinite(y.sum()), lambda: y, again)


def _columns(x: Array, wide: Task, block: Block) -> Array:
    """The runs of a block, as a matrix."""
    box = _under(x, wide.geometry, block, wide)
    axes = (a.replace(size=n, low=0, high=0) for a, n in zip(wide.geometry.axes, box.shape[1:]))
    gather = window_reader(box, wide.replace(geometry=Geometry(tuple(axes))))
    columns = materialize(lambda: gemm.operand(gather(Block.whole(block.size)), wide), wide.target)
    return columns.reshape(-1, wide.geometry.taps * wide.channels)


def _under(a: Array, g: Geometry, block: Block, p: Task) -> Array:
    """What the windows of a block read, with its padding."""
    size = g.footprint(block.size[1:])
    inside = tuple(map(min, size, g.size))
    wanted = [i * axis.stride - axis.low for i, axis in zip(block.start[1:], g.axes)]
    start = [jnp.clip(i, 0, n - m) for i, n, m in zip(wanted, g.size, inside)]
    a = a.reshape(p.batch, *g.size, -1)
    box = read(as_bits(a), [block.start[0], *start], (block.size[0], *inside))
    margins = [(max(low, 0), max(high, 0)) for low, high in g.padding]
    padded = materialize(lambda: pad_zeros(box, margins), p.target)
    offset = [i - j + low for i, j, (low, _) in zip(wanted, start, margins)]
    return from_bits(read(padded, [0, *offset], (block.size[0], *size)), a.dtype)


def _store(result: Array, y: Array, block: Block, runs: Runs) -> Array:
    """Writes a block's rows. If the last juts out, it moves back, and keeps what is there."""
    out, axis, y = runs.axis.out, y.ndim - 2, y[..., : runs.axis.out, :]
    *outer, first = *block.start[:-1], block.start[-1] * runs.width
    if y.shape[axis] == out or out % runs.width == 0:
        return write(result, [*outer, first], y)
    back = jnp.maximum(first + y.shape[axis] - out, 0)
    start, size = [*outer, first - back], y.shape[:-1]

    def merged() -> Array:
        moved = read(pad_zeros(y, [(runs.width, 0)], axis), [*[0] * axis, runs.width - back], size)
        before = from_bits(read(as_bits(result), start, size), y.dtype)
        return jnp.where(positions(y.shape, axis) >= back, moved, before)

    return write(result, start, materialize(merged, runs.task.target))


def _available(p: Task) -> bool:
    """It branches in every block, which suits only a CPU. Only the last axis may have holes."""
    if not p.target.is_cpu or is_symbolic(p.batch):
        return False
    runs = Runs(p)
    reach = runs.axis.footprint(runs.width) + runs.axis.inflation, runs.wide.geometry.reach
    small = runs.wide.elements("kernel") <= _LARGEST_BAND and max(reach) < INDEX_LIMIT
    return small and not runs.wide.geometry.inflated


def _schedule(p: Task) -> Schedule:
    """A block is copied several times, so it gets half of the usual workspace."""
    wide = Runs(p).wide
    schedule = column_schedule(wide.replace(workspace=p.workspace or p.target.workspace[0] // 2))
    examples, *windows = map(known, schedule.blocks.size)
    sizes = zip(wide.geometry.footprint(tuple(windows)), wide.geometry.axes)
    box = examples * math.prod(min(n, a.size) + max(a.low, 0) + max(a.high, 0) for n, a in sizes)
    copies = 2 * box * wide.channels + 3 * wide.elements("kernel")
    return schedule._replace(copies=copies * p.accumulator.itemsize)


def _counts(p: Task, schedule: Schedule) -> Counts:
    wide = Runs(p).wide
    return gemm_counts(wide, schedule) | {
        "banded_column_element": wide.elements("columns"),
        "banded_padded_element": wide.known_batch * wide.geometry.reach * wide.channels,
        "banded_weight": wide.elements("kernel"),
    }


def _worth_trying(p: Task) -> bool:
    """Its test for NaNs is a branch, which is cheap only on one CPU."""
    few_channels = max(p.channels, p.features) <= 4
    return p.target.runs_in_turn and few_channels and dtypes.kind(p.accumulator) >= dtypes.FLOAT


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    _counts,
    "adjacent windows of few channels make a wide GEMM",
    _worth_trying,
    available=_available,
)
