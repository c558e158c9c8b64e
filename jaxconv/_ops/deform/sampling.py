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
from jaxconv._arrays.loops import materialize, positions, unravel, write
from jaxconv._arrays.schedule import fit, workspace
from jaxconv._spec import dtypes
from jaxconv._spec.axis import Axis
from jaxconv._spec.problem import Problem, Task
from jaxconv._spec.target import Target

_FAR = 2**30  # Outside any image, and within int32.

_store = functools.partial(write, differentiable=True)


@dataclasses.dataclass(frozen=True)
class Deformation:
    """The programs of a deformable layer, on channels-last `(x, kernel, offsets, *mask)`."""

    problem: Problem
    offset_groups: int

    def forward(self, target: Target, _: Any, *operands: Array) -> list[Array]:
        p = self._task(operands[0].shape[0], target)
        if p.empty:
            return [jnp.zeros(p.result_shape, p.dtype)]
        return [_forward(p, *self._reshaped(*operands))]

    def vjp(self, target: Target, _: Any, *arrays: Array) -> Sequence[Array]:
        """From the operands and `dy`, the gradient of each operand. 16-bit floats give float32."""
        *operands, dy = arrays
        p = self._task(dy.shape[0], target)
        if p.empty:
            return list(map(jnp.zeros_like, operands))
        gradients = _gradients(p, self._reshaped(*operands), dy)
        wide = (a.astype(g.dtype) for a, g in zip(operands, gradients))
        return jax.vjp(self._reshaped, *wide)[1](gradients)

    def _task(self, batch: int, target: Target) -> Task:
        """The task over the image that `_reshaped` returns."""

        def cropped(a: Axis) -> Axis:
            size, low = max(a.size + min(a.low, 0) + min(a.high, 0), 0), max(a.low, 0)
            return a.replace(size=size, low=low, high=a.padded - size - low)

        p = self.problem
        return p.replace(geometry=p.geometry.extended().map(cropped)).on(batch, target)

    def _reshaped(self, x: Array, kernel: Array, offsets: Array, *mask: Array) -> list[Array]:
        """The operands as the functions below take them, with `G` offset groups.

        `x` is `(N, *S, G, channels)`, `offsets` are `(N, *out, G, taps, rank)`, and `mask` is
        `(N, *out, G, taps)`.
        """
        g = self.problem.geometry
        # Offsets can reach anywhere, so what negative padding crops must really be gone.
        crops = [(min(lo, 0), min(hi, 0)) for lo, hi in g.padding]
        x = padding.pad_zeros(padding.extend(x, g), crops)
        samples = (*offsets.shape[:-1], self.offset_groups, g.taps)
        x = x.reshape(*x.shape[:-1], self.offset_groups, x.shape[-1] // self.offset_groups)
        return [x, kernel, offsets.reshape(*samples, g.rank), *(a.reshape(samples) for a in mask)]


def _forward(p: Task, x: Array, kernel: Array, *shifts: Array) -> Array:
    @jax.checkpoint  # Where JAX differentiates this function, it would otherwise save the columns.
    def compute(start: Sequence[Array]) -> Array:
        block = Block(start, blocks.size)
        weights, corners = _corners(p, x, block, *map(block.read, shifts))
        y = gemm.columns_times_kernel(_interpolate(p, x, weights, corners), kernel, p)
        return y.astype(p.dtype).reshape(*block.size, p.features)

    blocks = _blocks(p, x)
    y = jnp.zeros(p.result_shape, p.dtype)
    return blocks.fold(lambda block, y: _store(y, block.start, compute(block.start)), y)


def _gradients(p: Task, operands: Sequence[Array], dy: Array) -> list[Array]:
    """Rebuilds each block's columns. It adds into one image, where JAX makes one per corner."""
    x, kernel, *shifts = operands

    def step(block: Block, grads: Sequence[Array]) -> Sequence[Array]:
        dx, dkernel, *dshifts = grads
        locate = functools.partial(_corners, p, x, block)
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
    dx, dkernel, *rest = _blocks(p, x).fold(step, (dx, dkernel, *dshifts))
    grads = (dx, dkernel.swapaxes(0, 1), *rest)
    return [g.reshape(a.shape) for g, a in zip(grads, operands)]


def _blocks(p: Task, x: Array) -> Blocks:
    """A position holds its columns, and an index and a weight for each corner of each sample."""
    g, size = p.geometry, p.accumulator.itemsize
    columns = g.taps * max(p.channels * size, x.shape[-2] * 2**g.rank * 8)
    weights = math.prod(p.shape("kernel", ()))
    return fit(p, g.out, max(columns, p.features * size), workspace(p, weights)).blocks


def _corners(
    p: Task, x: Array, block: Block, offsets: Array, mask: Array | None = None
) -> tuple[list[Array], list[tuple[Array, Array]]]:
    """The weight of each corner of the samples; then its row of `x`, and whether that exists.

    All these arrays are `(*block.size, taps, offset groups)`.
    """
    g, real = p.geometry, jnp.finfo(p.accumulator).dtype
    offsets = offsets.swapaxes(-2, -3).astype(real)
    mask = jnp.ones_like(offsets[..., 0]) if mask is None else mask.swapaxes(-1, -2).astype(real)
    example, *windows = block.coordinates(mask.shape[-2:])
    taps = unravel(positions(mask.shape, mask.ndim - 2), g.kernel)
    sides = []
    for axis, (window, tap) in enumerate(zip(windows, taps)):
        # The grid position stays an integer, so a large image costs the fraction no precision.
        offset = jnp.clip(offsets[..., axis], -_FAR, _FAR)
        whole = lax.stop_gradient(jnp.floor(offset))
        at = window * g.stride[axis] + tap * g.dilation[axis] - g.low[axis] + whole.astype(np.int32)
        sides.append([(at, 1 - (offset - whole)), (at + 1, offset - whole)])
    weights, corners = [], []
    for corner in itertools.product(*sides):
        index, inside, weight = example, jnp.ones((), bool), mask
        for (at, share), n in zip(corner, g.size):
            index, inside, weight = index * n + at, inside & (at >= 0) & (at < n), weight * share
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
