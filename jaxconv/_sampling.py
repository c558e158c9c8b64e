"""Deformable convolution in blocks: im2col at fractional positions, and its gradients.

Arrays are `x (N, *S, offset groups, channels)`, `offsets (N, *out, offset groups, taps, rank)` and
`mask (N, *out, offset groups, taps)`.
"""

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

from jaxconv import _dtypes
from jaxconv._blocks import Block, Blocks, materialize, positions, unravel, write
from jaxconv._gather import take_rows
from jaxconv._lowerings import _shared
from jaxconv._problem import Problem

_FAR = 2**30  # Outside any image, and within int32.


def forward(p: Problem, x: Array, kernel: Array, offsets: Array, mask: Array) -> Array:
    @jax.checkpoint  # Without the custom rule, this is what keeps columns from being saved.
    def compute(start: Sequence[Array]) -> Array:
        block = Block(start, blocks.size)
        weights, corners = _corners(p, x, block, block.read(offsets), block.read(mask))
        y = _shared.columns_times_kernel(_interpolate(p, x, weights, corners), kernel, p)
        return y.astype(p.dtype).reshape(*block.size, p.features)

    blocks = _blocks(p, x)
    y = jnp.zeros_like(x, p.dtype, shape=p.shape("y", (p.batch,)))
    return blocks.fold(lambda block, y: write(y, block.start, compute(block.start)), y)


def gradients(p: Problem, operands: Sequence[Array], dy: Array) -> tuple[Array, ...]:
    """Rebuilds each block's columns, and adds into one image where autodiff would make many."""
    x, kernel, offsets, mask = operands

    def step(block: Block, grads: Sequence[Array]) -> Sequence[Array]:
        dx, dkernel, doffsets, dmask = grads
        locate = functools.partial(_corners, p, x, block)
        weights, pull_back, corners = jax.vjp(
            locate, block.read(offsets), block.read(mask), has_aux=True
        )
        columns = block.fresh(_interpolate(p, x, weights, corners))
        rows = block.read(dy)
        dkernel += _shared.columns_times_dy(columns, block.fresh(rows), p)
        dcolumns = _shared.dy_times_kernel(rows, kernel.astype(p.accumulator), p).reshape(
            columns.shape
        )
        dweights = []
        for weight, (index, inside) in zip(weights, corners):
            dweights.append(jnp.real((_pixels(p, x, index, inside) * dcolumns).sum(-1)))
            share = block.fresh(jnp.where(inside[..., None], _scale(dcolumns, weight), 0))
            dx = dx.at[index.ravel()].add(share.reshape(-1, x.shape[-1]), mode="promise_in_bounds")
        offsets_part, mask_part = pull_back([d.astype(w.dtype) for d, w in zip(dweights, weights)])
        return (
            dx,
            dkernel,
            write(doffsets, block.start, offsets_part),
            write(dmask, block.start, mask_part),
        )

    dx = jnp.zeros_like(x, p.accumulator).reshape(-1, x.shape[-1])
    shape = (p.geometry.taps * p.group_channels, p.groups, p.group_features)
    dkernel = jnp.zeros_like(kernel, p.accumulator, shape=shape).swapaxes(0, 1)
    zeros = (dx, dkernel, jnp.zeros_like(offsets), jnp.zeros_like(mask))
    dx, dkernel, *rest = _blocks(p, x).fold(step, zeros)
    grads = (dx, dkernel.swapaxes(0, 1), *rest)
    return tuple(
        g.reshape(a.shape).astype(_dtypes.widened(a.dtype)) for g, a in zip(grads, operands)
    )


def _blocks(p: Problem, x: Array) -> Blocks:
    """A position holds its columns, and an index and a weight for each corner of each sample."""
    g, size = p.geometry, p.accumulator.itemsize
    columns = g.taps * max(p.channels * size, x.shape[-2] * 2**g.rank * 8)
    weights = math.prod(p.shape("kernel", ()))
    return _shared.fit(p, g.out, max(columns, p.features * size), weights).blocks


def _corners(
    p: Problem, x: Array, block: Block, offsets: Array, mask: Array
) -> tuple[list[Array], list[tuple[Array, Array]]]:
    """For each corner around the samples: its weight; and its row of `x` and whether that exists.

    Each is `(*block.size, taps, offset groups)`.
    """
    g, real = p.geometry, jnp.finfo(p.accumulator).dtype
    offsets, mask = offsets.swapaxes(-2, -3).astype(real), mask.swapaxes(-1, -2).astype(real)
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


def _pixels(p: Problem, x: Array, index: Array, inside: Array) -> Array:
    pixels = take_rows(x.reshape(-1, x.shape[-1]), index).astype(p.accumulator)
    return jnp.where(inside[..., None], pixels, 0)


def _scale(pixels: Array, weight: Array) -> Array:
    return pixels * weight[..., None].astype(pixels.dtype)


def _interpolate(p: Problem, x: Array, weights: Sequence[Array], corners: Sequence[Any]) -> Array:
    def columns() -> Array:
        terms = (_scale(_pixels(p, x, *corner), w) for w, corner in zip(weights, corners))
        return functools.reduce(operator.add, terms)

    return materialize(columns, p.on_cpu)
