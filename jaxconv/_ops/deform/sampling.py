"""Deformable convolution in blocks: im2col at fractional positions, and its gradients.

A sample is what one tap of one window reads, for one offset group. It is interpolated between the
pixels at its `2**rank` corners.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import gemm, padding
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import take_rows
from jaxconv._arrays.loops import Index, materialize, positions, unravel, write
from jaxconv._arrays.schedule import fit, workspace
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Problem, Task
from jaxconv._spec.target import Target

_FAR = 2**30  # Outside any image, and within int32.

_store = functools.partial(write, differentiable=True)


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
    @jax.checkpoint  # Where JAX differentiates this function, it would otherwise save the columns.
    def compute(start: Sequence[Array]) -> Array:
        block = Block(start, blocks.size)
        weights, corners = _corners(p, first, x, block, *map(block.read, shifts))
        y = gemm.columns_times_kernel(_interpolate(p, x, weights, corners), kernel, p)
        return y.astype(p.dtype).reshape(*block.size, p.features)

    blocks = _blocks(p, shifts[0])
    y = jnp.zeros((*blocks.grid, p.features), p.dtype)
    return blocks.fold(lambda block, y: _store(y, block.start, compute(block.start)), y)


def _gradients(dy: Array, p: Task, first: Index, x: Array, kernel: Array, *shifts: Array) -> Any:
    """Rebuilds each block's columns. It adds into one image, where JAX makes one per corner."""

    def step(block: Block, grads: Sequence[Array]) -> Sequence[Array]:
        dx, dkernel, *dshifts = grads
        locate = functools.partial(_corners, p, first, x, block)
        wide = (block.read(a).astype(d.dtype) for a, d in zip(shifts, dshifts))
        weights, pull_back, corners = jax.vjp(locate, *wide, has_aux=True)
        columns = block.zero_repeats(_interpolate(p, x, weights, corners))
        rows = block.read(dy)
        dkernel += gemm.columns_times_dy(columns, block.zero_repeats(rows), p)
        dcolumns = gemm.dy_times_kernel(rows, kernel.astype(p.accumulator), p).reshape(
            columns.shape
        )
        dweights = []
        for weight, (index, inside) in zip(weights, corners):
            dweights.append(jnp.real((_pixels(p, x, index, inside) * dcolumns).sum(-1)))
            share = block.zero_repeats(jnp.where(inside[..., None], _scale(dcolumns, weight), 0))
            dx = dx.at[index.ravel()].add(share.reshape(-1, x.shape[-1]), mode="promise_in_bounds")
        parts = pull_back([d.astype(w.dtype) for d, w in zip(dweights, weights)])
        return dx, dkernel, *(_store(a, block.start, part) for a, part in zip(dshifts, parts))

    dx = jnp.zeros_like(x, p.accumulator).reshape(-1, x.shape[-1])
    shape = (p.geometry.taps * p.group_channels, p.groups, p.group_features)
    dkernel = jnp.zeros(shape, p.accumulator).swapaxes(0, 1)
    dshifts = (jnp.zeros_like(a, dtypes.widened(dtypes.floating(a.dtype))) for a in shifts)
    # A step holds two more arrays like the columns for each corner, so its blocks are smaller.
    dx, dkernel, *rest = _blocks(p, shifts[0], 2).fold(step, (dx, dkernel, *dshifts))
    return [dx, dkernel.swapaxes(0, 1), *rest]


def _blocks(p: Task, offsets: Array, divisor: int = 1) -> Blocks:
    """A position holds its columns, and an index and a weight for each corner of each sample."""
    g, size = p.geometry, p.accumulator.itemsize
    columns = g.taps * max(p.channels * size, offsets.shape[-3] * 2**g.rank * 8)
    cap = workspace(p, math.prod(p.shape("kernel", ()))) // divisor
    return fit(p, offsets.shape[1:-3], max(columns, p.features * size), cap).blocks


def _corners(
    p: Task, first: Index, x: Array, block: Block, offsets: Array, mask: Array | None = None
) -> tuple[list[Array], list[tuple[Array, Array]]]:
    """The weight of each corner of the samples; then its row of `x`, and whether that exists.

    All these arrays are `(*block.size, taps, offset groups)`.
    """
    g, real = p.geometry, jnp.finfo(p.accumulator).dtype
    offsets = offsets.swapaxes(-2, -3).astype(real)
    mask = jnp.ones_like(offsets[..., 0]) if mask is None else mask.swapaxes(-1, -2).astype(real)
    example, *windows = block.coordinates(mask.shape[-2:])
    windows[0] += first
    taps = unravel(positions(mask.shape, mask.ndim - 2), g.kernel)
    sides = []
    for axis, (window, tap) in enumerate(zip(windows, taps)):
        # The grid position stays an integer, so a large image costs the fraction no precision.
        offset = jnp.clip(offsets[..., axis], -_FAR, _FAR)
        whole = lax.stop_gradient(jnp.floor(offset))
        at = window * g.stride[axis] + tap * g.dilation[axis] - g.low[axis] + whole.astype(np.int32)
        shares = (at, 1 - (offset - whole)), (at + 1, offset - whole)
        sides.append([(*padding.source(g.axes[axis], i), share) for i, share in shares])
    weights, corners = [], []
    for corner in itertools.product(*sides):
        index, inside, weight = example, jnp.ones((), bool), mask
        for (at, exists, share), n in zip(corner, g.size):
            index, inside, weight = index * n + at, inside & exists, weight * share
        index = index * x.shape[-2] + positions(mask.shape, mask.ndim - 1)
        weights.append(weight)
        corners.append((jnp.where(inside, index, 0), inside))
    return weights, corners


def _pixels(p: Task, x: Array, index: Array, inside: Array) -> Array:
    pixels = take_rows(x.reshape(-1, x.shape[-1]), index).astype(p.accumulator)
    return jnp.where(inside[..., None], pixels, 0)


def _scale(pixels: Array, weight: Array) -> Array:
    return pixels * weight[..., None].astype(pixels.dtype)


def _interpolate(p: Task, x: Array, weights: Sequence[Array], corners: Sequence[Any]) -> Array:
    def columns() -> Array:
        terms = (_scale(_pixels(p, x, *corner), w) for w, corner in zip(weights, corners))
        return functools.reduce(operator.add, terms)

    return materialize(columns, p.target)
