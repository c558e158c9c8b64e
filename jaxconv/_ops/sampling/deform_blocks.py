"""Deformable convolution in blocks: im2col at fractional positions, and its gradients.

A sample is what one tap of one window reads, for one offset group.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxconv._arrays import gemm
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.loops import Index, positions, unravel
from jaxconv._arrays.schedule import fit, workspace
from jaxconv._ops.sampling.sampler import Sampler, in_blocks, store
from jaxconv._spec import Geometry, Problem, Target, Task, dtypes


@dataclasses.dataclass(frozen=True)
class Deformation:
    """The programs of a deformable layer, on channels-last `(x, kernel, offsets, *mask)`.

    If they run on slices of the result's rows, each row's number comes as a last operand.
    """

    problem: Problem
    offset_groups: int

    def forward(self, target: Target, rows: Geometry, *operands: Array) -> list[Array]:
        return [_forward(*self._arguments(target, rows, *operands))]

    def vjp(self, target: Target, rows: Geometry, *arrays: Array) -> Sequence[Array]:
        """From the operands and `dy`, the gradient of each operand. 16-bit floats give float32."""
        gradients = _gradients(arrays[-1], *self._arguments(target, rows, *arrays[:-1]))
        return [g.reshape(a.shape) for g, a in zip(gradients, arrays)]

    def _arguments(self, target: Target, rows: Geometry, *operands: Array) -> list[Any]:
        """The task, the number of its first row, and the operands with `G` offset groups.

        `x` is `(N, *S, G, channels)`, `offsets` are `(N, *out, G, taps, rank)`, and `mask` is
        `(N, *out, G, taps)`.
        """
        (x, kernel, offsets, *mask), g = operands, self.problem.geometry
        p, first = self.problem.on(x.shape[0], target), mask.pop()[0, 0] if rows.rank else 0
        samples = (*offsets.shape[:-1], self.offset_groups, g.taps)
        x = x.reshape(*x.shape[:-1], self.offset_groups, x.shape[-1] // self.offset_groups)
        shifts = offsets.reshape(*samples, g.rank), *(a.reshape(samples) for a in mask)
        return [p, first, x, kernel, *shifts]


def _forward(p: Task, first: Index, x: Array, kernel: Array, *shifts: Array) -> Array:
    def compute(block: Block) -> Array:
        sampler, moves = _sampler(p, x), _moves(p, *map(block.read, shifts))
        columns = sampler.read(_corners(p, sampler, first, block, moves), moves)
        return gemm.columns_times_kernel(columns, kernel, p)

    return in_blocks(_blocks(p, shifts[0]), compute, p.features, p.dtype)


def _gradients(dy: Array, p: Task, first: Index, x: Array, kernel: Array, *shifts: Array) -> Any:
    """Rebuilds each block's columns."""

    def step(block: Block, grads: Sequence[Array]) -> Sequence[Array]:
        (dx, dkernel, *dshifts), rows = grads, block.read(dy)
        wide = [block.read(a).astype(d.dtype) for a, d in zip(shifts, dshifts)]
        moves, to_shifts = jax.vjp(functools.partial(_moves, p), *wide)
        corners = _corners(p, sampler, first, block, moves)
        columns = block.zero_repeats(sampler.read(corners, moves).reshape(*block.size, -1))
        dkernel += gemm.columns_times_dy(columns, block.zero_repeats(rows), p)
        dcolumns = gemm.dy_times_kernel(rows, kernel.astype(p.accumulator), p)
        dx, slopes = sampler.pull_back(block, corners, moves, dcolumns, dx)
        return dx, dkernel, *(store(a, block.start, b) for a, b in zip(dshifts, to_shifts(slopes)))

    dx = jnp.zeros_like((sampler := _sampler(p, x)).rows, p.accumulator)
    shape = (p.geometry.taps * p.group_channels, p.groups, p.group_features)
    dkernel = jnp.zeros(shape, p.accumulator).swapaxes(0, 1)
    dshifts = (jnp.zeros_like(a, dtypes.widened(dtypes.floating(a.dtype))) for a in shifts)
    # A step holds one more array like the columns for each corner, so its blocks are smaller.
    dx, dkernel, *rest = _blocks(p, shifts[0], 2).fold(step, (dx, dkernel, *dshifts))
    return [dx, dkernel.swapaxes(0, 1), *rest]


def _blocks(p: Task, offsets: Array, divisor: int = 1) -> Blocks:
    """A position holds its columns, and an index and a weight for each corner of each sample."""
    g, size = p.geometry, p.accumulator.itemsize
    columns = g.taps * max(p.channels * size, offsets.shape[-3] * 2**g.rank * 8)
    cap = workspace(p, math.prod(p.shape("kernel", ()))) // divisor
    return fit(p, offsets.shape[1:-3], max(columns, p.features * size), cap).blocks


def _sampler(p: Task, x: Array) -> Sampler:
    rows = x.reshape(-1, x.shape[-1])
    return Sampler(rows, p.geometry.axes, x.shape[-2], 2, p.accumulator, p.target)


def _moves(p: Task, offsets: Array, *mask: Array) -> list[Array]:
    """The sampler's shifts, each `(*block.size, taps, offset groups)`."""
    parts = *jnp.unstack(offsets, axis=-1), *mask
    return [a.swapaxes(-1, -2).astype(jnp.finfo(p.accumulator).dtype) for a in parts]


def _corners(p: Task, sampler: Sampler, first: Index, block: Block, moves: list[Array]) -> Array:
    g, shape = p.geometry, moves[0].shape
    example, *windows = block.coordinates(shape[-2:])
    windows[0] += first
    taps = unravel(positions(shape, len(shape) - 2), g.kernel)
    bases = [i * a.stride + tap * a.dilation - a.low for a, i, tap in zip(g.axes, windows, taps)]
    start = example * (g.pixels * sampler.groups) + positions(shape, len(shape) - 1)
    return sampler.corners(start, bases, moves)
