"""The gather and the GEMM, one phase of the result at a time, for an input with holes.

Holes are the zeros that lax's `lhs_dilation` puts between pixels, or that an input gradient would
put between the windows of a strided layer. Each of the `Phases` is an ordinary strided convolution
with a short kernel, so no hole is multiplied and nothing is overlap-added.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import gemm
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import take_pixels
from jaxconv._arrays.loops import Index, interleave, materialize, positions, read, sum_terms, write
from jaxconv._arrays.schedule import Counts, Schedule, gemm_counts, positions_in, workspace
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec import Op, Phases, Task, ceil_div


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    grad = forward(x.swapaxes(0, -1), jnp.moveaxis(dy, 0, -2), p, blocks)
    return jnp.moveaxis(grad, 0, -2)


class _Windows(Phases):
    """The windows of one axis, as `windows` in each of `count` phases, each of `length` taps."""

    @property
    def count(self) -> int:
        return min(self.period, self.axis.out)

    @property
    def windows(self) -> int:
        return ceil_div(self.axis.out, self.period)

    @property
    def length(self) -> int:
        return ceil_div(self.axis.kernel, self.tap_step)

    def tap(self, phase: Index, j: Array) -> tuple[Array, Array]:
        """A phase's `j`th tap, and whether it has one."""
        tap = self._table()[0, phase] + j * self.tap_step
        return tap, tap < self.axis.kernel

    def pixel(self, phase: Index, window: Array, j: Array) -> tuple[Array, Array]:
        """The pixel that a phase's `j`th tap reads in `window`, and whether both exist."""
        a = self.axis
        at = self._table()[1, phase] + j * self.pixel_step
        at += window * (self.count * a.stride // a.inflation)
        return at, self.tap(phase, j)[1] & (at >= 0) & (at < a.size)

    def _table(self) -> Array:
        return jnp.asarray(np.array(self.first(np.arange(self.count)), np.int32))


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    axes, rank, features = _axes(p), p.geometry.rank, kernel.shape[-1]
    taps, per_tap = tuple(a.length for a in axes), lax.collapse(kernel[None], -2)

    def take(a: Array, first: Array, places: list[tuple[Array, Array]]) -> Array:
        at, inside = zip(*places)
        keep = functools.reduce(operator.and_, inside)
        return materialize(lambda: take_pixels(a, [first, *at], keep), p.target)

    def one_phase(box: Block, phases: Sequence[Index]) -> Array:
        example, *windows = box.coordinates(taps)
        js = [positions((*box.size, *taps), rank + 1 + i) for i in range(rank)]
        columns = take(x, example, list(map(_Windows.pixel, axes, phases, windows, js)))
        js = [positions(taps, i) for i in range(rank)]
        weights = take(per_tap, jnp.int32(0), list(map(_Windows.tap, axes, phases, js)))
        weights = weights.reshape(-1, features)
        y = gemm.einsum("mk,ko->mo", columns.reshape(-1, weights.shape[0]), weights, p)
        return y.astype(p.dtype)

    def by_sums(box: Block) -> Array:
        """Every phase at once, as one fused sum over the taps, with the phases innermost."""
        (a,), (example, window) = axes, box.coordinates((axes[0].count,))
        phase = positions((1, 1, a.count), 2)
        weights = take(per_tap, jnp.int32(0), [a.tap(phase[0], positions((a.length, 1), 0))])

        def term(j: Index) -> Array:
            at, inside = a.pixel(phase, window, j)
            pixels = take_pixels(x, [example, at], inside).astype(p.accumulator)
            return pixels * read(weights, [j], (1,))[None].astype(p.accumulator)

        return materialize(lambda: sum_terms(a.length, term, 24).astype(p.dtype), p.target)

    def store(block: Block, result: Array) -> Array:
        first, counts = block.start[:rank], block.size[:rank]
        box = Block(block.start[rank:], block.size[rank:])
        if _is_thin(p):
            y = by_sums(box)
        elif math.prod(counts) == 1:
            y = one_phase(box, first).reshape(*interleave(box.size, counts), features)
        else:
            phases = list(np.indices(counts, np.int32).reshape(rank, -1))
            y = jax.vmap(functools.partial(one_phase, box))(phases)
            y = y.reshape(*block.size, features)
            y = y.transpose(*interleave(range(rank, 2 * rank + 1), range(rank)), y.ndim - 1)
        return write(result, interleave(box.start, first), y)

    shape = (*interleave(blocks.grid[rank:], blocks.grid[:rank]), features)
    result = blocks.fold(store, jnp.zeros(shape, p.dtype))
    result = result.reshape(x.shape[0], *(a.windows * a.count for a in axes), features)
    return result[:, *(slice(a.axis.out) for a in axes)]


def _axes(p: Task) -> list[_Windows]:
    """A kernel gradient is a forward pass with windows and taps exchanged."""
    return [_Windows(a.exchanged() if p.op is Op.KERNEL_GRAD else a) for a in p.geometry.axes]


def _is_thin(p: Task) -> bool:
    """One channel in hundreds of phases, whose GEMMs would be too small to pay for their calls."""
    lone = p.geometry.rank == p.channels == p.features == 1 and p.op is not Op.KERNEL_GRAD
    return p.target.is_cpu and lone and _axes(p)[0].count >= 256


def _schedule(p: Task) -> Schedule:
    """Blocks over `(*phases, examples, *windows)`, with one phase in each, or all of them."""
    axes, features, is_forward = _axes(p), p.features, p.op is Op.FORWARD
    examples, channels = (p.batch, p.channels) if is_forward else (p.channels, p.known_batch)
    depth = math.prod(a.length for a in axes) * channels
    periods = tuple(a.count for a in axes)
    together = (1,) * len(axes) if p.target.is_cpu and not _is_thin(p) else periods
    size = math.prod(together) * max(depth, features) * p.accumulator.itemsize
    grid = (examples, *(a.windows for a in axes))
    box = Blocks.of_at_most(workspace(p, depth * features) // size, grid)
    blocks = Blocks(periods + grid, together + box.size)
    copies = p.nbytes(p.result_role) * any(a.axis.out % a.count for a in axes) + p.nbytes("kernel")
    if p.op is Op.KERNEL_GRAD:
        copies += p.nbytes("x") + 2 * p.nbytes("y")
    rows = positions_in(box)
    return Schedule(blocks, rows * size, (math.prod(together), rows, depth, features), copies)


def _counts(p: Task, schedule: Schedule) -> Counts:
    count, rows, _, width = schedule.gemm or ()
    count, taps = count * schedule.blocks.count, math.prod(a.length for a in _axes(p))
    return gemm_counts(p, schedule) | {
        "phase_row": count * rows * taps,
        "phase_result_element": count * rows * width,
    }


def _worth_trying(p: Task) -> bool:
    """Without holes in the input, only a strided input gradient has phases."""
    strided = p.op is Op.INPUT_GRAD and not p.geometry.unit_stride
    # A CPU loops over the groups, and would gather features that are split over devices.
    suits_cpu = p.target.devices == 1 and (p.groups == 1 or p.group_channels > 1)
    return p.geometry.inflated or (strided and (suits_cpu or not p.target.is_cpu))


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    _counts,
    "each phase of the stride is a GEMM with no col2im",
    _worth_trying,
    available=lambda p: True,
    one_group_at_a_time=lambda p: True,
)
