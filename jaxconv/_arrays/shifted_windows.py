"""Deformable convolution in blocks: im2col at fractional positions, and its gradients.

Arrays are `x (N, *S, offset groups, channels)`, `offsets (N, *out, offset groups, taps, rank)` and
optionally `mask (N, *out, offset groups, taps)`.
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


@dataclasses.dataclass(frozen=True)
class Layer:
    problem: Problem
    offset_groups: int

    def task(self, batch: int, target: Target) -> Task:
        """Over the image that `operands` returns."""

        def cropped(a: Axis) -> Axis:
            size, low = max(a.size + min(a.low, 0) + min(a.high, 0), 0), max(a.low, 0)
            return a.replace(size=size, low=low, high=a.padded - size - low)

        p = self.problem
        return p.replace(geometry=p.geometry.extended().map(cropped)).on(batch, target)

    def operands(self, x: Array, kernel: Array, offsets: Array, *mask: Array) -> list[Array]:
        """From channels-last arrays to the shapes above."""
        g = self.problem.geometry
        # Offsets can reach anywhere, so what negative padding crops must really be gone.
        crops = [(min(lo, 0), min(hi, 0)) for lo, hi in g.padding]
        x = padding.pad_zeros(padding.extend(x, g), crops)
        samples = (*offsets.shape[:-1], self.offset_groups, g.taps)
        x = x.reshape(*x.shape[:-1], self.offset_groups, x.shape[-1] // self.offset_groups)
        return [x, kernel, offsets.reshape(*samples, g.rank), *(a.reshape(samples) for a in mask)]


@dataclasses.dataclass(frozen=True)
class Forward:
    layer: Layer

    def __call__(self, target: Target, x: Array, *rest: Array) -> list[Array]:
        p = self.layer.task(x.shape[0], target)
        if p.empty:
            return [jnp.zeros(p.result_shape, p.dtype)]
        if self.layer.problem.custom_vjp:  # Only JAX's own gradient needs a wide image to sum in.
            x = x.astype(p.operand_dtype)
        return [_forward(p, *self.layer.operands(x, *rest))]


class WithCustomVjp(Forward):
    def __call__(self, target: Target, *operands: Array) -> list[Array]:
        return _with_custom_vjp(Forward(self.layer), target, *operands)


def _save(f: Forward, target: Target, *operands: Array) -> tuple[list[Array], Sequence[Array]]:
    return f(target, *operands), operands


def _pull_back(f: Forward, target: Target, operands: Any, cts: list[Array]) -> tuple[Array, ...]:
    (x, *rest), (dy,) = operands, cts
    p = f.layer.task(dy.shape[0], target)
    if p.empty:
        return tuple(map(jnp.zeros_like, operands))
    grads = _gradients(p, f.layer.operands(x.astype(p.operand_dtype), *rest), dy)
    return jax.vjp(f.layer.operands, *operands)[1](grads)


_with_custom_vjp = jax.custom_vjp(Forward.__call__, nondiff_argnums=(0, 1))
_with_custom_vjp.defvjp(_save, _pull_back)

_store = functools.partial(write, differentiable=True)


def _forward(p: Task, x: Array, kernel: Array, *shifts: Array) -> Array:
    @jax.checkpoint  # Without the custom rule, this is what keeps columns from being saved.
    def compute(start: Sequence[Array]) -> Array:
        block = Block(start, blocks.size)
        weights, corners = _corners(p, x, block, *map(block.read, shifts))
        y = gemm.columns_times_kernel(_interpolate(p, x, weights, corners), kernel, p)
        return y.astype(p.dtype).reshape(*block.size, p.features)

    blocks = _blocks(p, x)
    y = jnp.zeros(p.result_shape, p.dtype)
    return blocks.fold(lambda block, y: _store(y, block.start, compute(block.start)), y)


def _gradients(p: Task, operands: Sequence[Array], dy: Array) -> list[Array]:
    """Rebuilds each block's columns, and adds into one image where autodiff would make many."""
    x, kernel, *shifts = operands

    def step(block: Block, grads: Sequence[Array]) -> Sequence[Array]:
        dx, dkernel, *dshifts = grads
        locate = functools.partial(_corners, p, x, block)
        weights, pull_back, corners = jax.vjp(locate, *map(block.read, shifts), has_aux=True)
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
    zeros = (dx, dkernel, *map(jnp.zeros_like, shifts))
    dx, dkernel, *rest = _blocks(p, x).fold(step, zeros)
    grads = (dx, dkernel.swapaxes(0, 1), *rest)
    return [g.reshape(a.shape).astype(dtypes.widened(a.dtype)) for g, a in zip(grads, operands)]


def _blocks(p: Task, x: Array) -> Blocks:
    """A position holds its columns, and an index and a weight for each corner of each sample."""
    g, size = p.geometry, p.accumulator.itemsize
    columns = g.taps * max(p.channels * size, x.shape[-2] * 2**g.rank * 8)
    weights = math.prod(p.shape("kernel", ()))
    return fit(p, g.out, max(columns, p.features * size), workspace(p, weights)).blocks


def _corners(
    p: Task, x: Array, block: Block, offsets: Array, mask: Array | None = None
) -> tuple[list[Array], list[tuple[Array, Array]]]:
    """For each corner around the samples: its weight; and its row of `x` and whether that exists.

    Each is `(*block.size, taps, offset groups)`.
    """
    g, real = p.geometry, jnp.finfo(p.accumulator).dtype
    offsets = offsets.swapaxes(-2, -3).astype(real)
    mask = (
        jnp.ones(offsets.shape[:-1], real) if mask is None else mask.swapaxes(-1, -2).astype(real)
    )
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
