"""Columns stored tap by tap, so that every copy and sum runs over a long row of positions.

That is the order of channels-first `im2col`, and the fast one for col2im onto few channels (stems,
RGB outputs). A plane is one channel of one padded image, with its last spatial axis innermost.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import gemm
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import take_pixels, take_runs
from jaxconv._arrays.loops import Index, materialize, positions, read, unrolled, write
from jaxconv._arrays.overlap_add import sum_over_windows, terms_per_pixel
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._arrays.schedule import Counts, Schedule, column_schedule, gemm_counts
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec import (
    PASSES,
    Axis,
    Geometry,
    Op,
    Phases,
    Problem,
    Shape,
    Target,
    Task,
    ceil_div,
    known,
)

_UNROLL = 32


def im2col(x: Array, p: Task, blocks: Blocks) -> Array:
    g = p.geometry
    return _unfold(pad_zeros(x[..., 0], _padding(g)), g, p.target)


def col2im(columns: Array, p: Task, blocks: Blocks) -> Array:
    g = p.geometry
    columns = columns.reshape(p.batch, *g.kernel, 1, *g.out)
    return crop(_fold(columns, g, p.accumulator, p.target), _padding(g), 2)


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g = p.geometry
    weights = kernel.reshape(-1, p.channels, p.features).swapaxes(0, 1).reshape(-1, p.features)

    def add(block: Block, image: Array) -> Array:
        rows = gemm.rows_of(dy, block, p).reshape(-1, p.features)
        columns = gemm.einsum("ko,mo->km", weights, rows, p).reshape(-1, *g.kernel, *block.size)
        part = _fold(block.zero_repeats(columns, g.rank + 1), g, p.accumulator, p.target)
        start = [0, *(i * s for i, s in zip(block.start, (1, *g.stride)))]
        return write(image, start, read(image, start, part.shape) + part)

    # Transposed once, after the loop. Inside it, XLA would transpose the whole image per block.
    total = blocks.fold(add, jnp.zeros((p.channels, p.batch, *_extent(g, g.out)), p.accumulator))
    return jnp.moveaxis(crop(total, _padding(g), 2), 0, -1)


def _extent(g: Geometry, windows: Shape) -> Shape:
    """The footprint of `windows`, rounded up to whole strides along the last axis."""
    *outer, last = g.footprint(windows)
    return (*outer, ceil_div(last, g.stride[-1]) * g.stride[-1])


def _held(g: Geometry, windows: Shape) -> int:
    """The temporary elements per plane: its padded copy, and that unfolded along the last axis."""
    *outer, last = _extent(g, windows)
    return math.prod(outer) * (last + (g.kernel[-1] * windows[-1] if outer else 0))


def _padding(g: Geometry) -> list[tuple[int, int]]:
    """The padding that takes the input to the extent of all its windows."""
    return [(lo, e - n - lo) for n, lo, e in zip(g.size, g.low, _extent(g, g.out))]


def _unfold(planes: Array, g: Geometry, target: Target) -> Array:
    """Planes `(A, *extent)` to columns `(A, *K, *windows)`."""
    k, s, d, n = g.kernel[-1], g.stride[-1], g.dilation[-1], g.out[-1]

    def along_last_axis() -> Array:
        taps = [planes[..., tap * d : tap * d + (n - 1) * s + 1 : s] for tap in range(k)]
        return from_bits(jnp.stack(list(map(as_bits, taps)), 1), planes.dtype)

    if g.rank == 1:
        return along_last_axis()
    # The other axes are unfolded by copying whole rows. At stride 1, a tap's rows are one run.
    height = g.out[-2] if g.stride[-2] == 1 else 1
    rows = materialize(lambda: along_last_axis().reshape(-1, planes.shape[-2] * n), target)

    def copy() -> Array:
        shape = (planes.shape[0], *g.kernel, *g.out[:-2], g.out[-2] // height)
        plane, *axes = (positions(shape, axis) for axis in range(len(shape)))
        taps, windows = axes[: g.rank], axes[g.rank :]
        *outer, top = (
            window * step + tap * gap
            for window, step, tap, gap in zip(windows, g.stride, taps, g.dilation)
        )
        row = plane * k + taps[-1]
        for size, coordinate in zip(planes.shape[1:], outer):
            row = row * size + coordinate
        # Flat, since XLA would copy a result that has an axis of size 1.
        return take_runs(rows, row, top * n, height * n).reshape(-1, height * n)

    return materialize(copy, target).reshape(planes.shape[0], *g.kernel, *g.out)


def _fold(columns: Array, g: Geometry, dtype: np.dtype, target: Target) -> Array:
    """Columns `(A, *K, N, *windows)` added onto planes `(A, N, *extent)`, in `dtype`."""
    windows = columns.shape[g.rank + 2 :]
    count, examples = columns.shape[0], columns.shape[g.rank + 1]
    *outer, length = _extent(g, windows)
    k, s, d = g.kernel[-1], g.stride[-1], g.dilation[-1]
    flat = columns.reshape(-1, windows[-1])  # With an axis of size 1, XLA would copy it first.

    def over_outer_axes() -> Array:
        shape = (count, k, examples, *outer)
        plane, last_tap, example, *pixels = (positions(shape, axis) for axis in range(len(shape)))
        rows = flat.reshape(count, -1, k, examples, *windows)

        def term(window: list[Array], tap: Index, covered: Array) -> Array:
            covered = lax.broadcast_to_rank(covered, len(shape))
            at = [plane, tap, last_tap, example, *window]
            return take_pixels(rows, at, covered).astype(dtype)

        return sum_over_windows(g, windows[:-1], pixels, term)

    rows = materialize(over_outer_axes, target) if outer else columns

    reversed_taps = Phases(Axis(length, k, s, d).mirrored())

    def phase(number: int) -> Array:
        total = jnp.zeros((count, examples, *outer, length // s), dtype)
        for tap in (k - 1 - tap for tap in reversed(reversed_taps.taps(number))):
            amounts = [(tap * d // s, length // s - windows[-1] - tap * d // s)]
            total += pad_zeros(rows[:, tap].astype(dtype), amounts, total.ndim - 1)
        return total

    phases = [materialize(functools.partial(phase, number), target) for number in range(s)]
    return jnp.stack(phases, -1).reshape(count, examples, *outer, length)


def _obstacle(p: Problem) -> str | None:
    g = p.geometry
    if max(g.kernel[-1], g.stride[-1]) > _UNROLL:
        return (
            f"it unrolls the last spatial axis, whose kernel size {g.kernel[-1]} and stride "
            f"{g.stride[-1]} must be at most {_UNROLL}"
        )
    return None


def _schedule(p: Task) -> Schedule:
    g, size = p.geometry, p.channels * p.accumulator.itemsize
    if p.op is not Op.INPUT_GRAD:
        return Schedule.at_once(p, p.known_batch * _held(g, g.out) * size)
    schedule = column_schedule(p)
    examples, *windows = schedule.blocks.size
    held = p.known_batch * g.reach + known(examples) * _held(g, tuple(windows))
    count, rows, width, depth = schedule.gemm or ()
    terms = g.kernel[-1] + unrolled(math.prod(terms_per_pixel(g, tuple(windows))[:-1]))
    return schedule._replace(copies=held * size, gemm=(count, depth, width, rows), terms=terms)


def _counts(p: Task, schedule: Schedule) -> Counts:
    return gemm_counts(p, schedule) | {
        "plane_element": p.elements("columns"),
        "plane_row": p.elements("columns") // schedule.blocks.size[-1],
        "plane_result_element": p.elements("x"),
    }


def _worth_trying(p: Task) -> bool:
    """It wins on a CPU: for channels-first patches, and for a pass onto few channels."""
    g = p.geometry
    if p.op not in PASSES:  # Planes are unfolded whole, which is waste if a stride skips most rows.
        return p.taps_first and _held(g, g.out) <= 2 * max(g.pixels, g.windows * g.taps)
    if p.target.devices > 1 and (p.groups > 1 or p.op is Op.FORWARD):
        return False  # It would gather features that are split over the devices.
    channels = p.group_channels if p.op is Op.INPUT_GRAD else p.group_features
    return p.target.is_cpu and gemm.can_win(p) and channels <= 24


LOWERING = Lowering(
    {Op.INPUT_GRAD: input_grad, Op.IM2COL: im2col, Op.COL2IM: col2im},
    _schedule,
    _counts,
    "rows of positions are longer than rows of channels",
    _worth_trying,
    _obstacle,
    one_group_at_a_time=lambda p: True,
)
