"""Few channels per group (stems, ResNeXt): the same GEMMs, on columns stored tap by tap.

Columns are `(groups, channels * taps, positions)`, so every copy is a long row of positions.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxconv import _planar
from jaxconv._blocks import Block, Blocks, Index, materialize, read, write
from jaxconv._lowerings import _shared
from jaxconv._padding import crop, pad_zeros
from jaxconv._problem import Op, Problem

Margins = list[tuple[int, int]]

schedule = _shared.column_schedule


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    blocks, weights = schedule(p).blocks, _weights(kernel, p).swapaxes(1, 2)
    columns = _columns_of(x, blocks, p)

    def compute(block: Block) -> Array:
        y = _shared.einsum("gok,gkm->gom", weights, columns(block), p)
        return materialize(lambda: y.reshape(p.features, -1).T, p.on_cpu)

    return blocks.map(compute, (p.features,), p.dtype)


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    g, blocks, weights = p.geometry, schedule(p).blocks, _weights(kernel, p)
    once, per_block = _margins(p, blocks)

    def add(block: Block, image: Array) -> Array:
        rows = block.read(dy).reshape(-1, p.groups, p.group_features).transpose(1, 0, 2)
        columns = _shared.einsum("gko,gmo->gkm", weights, rows, p)
        columns = block.fresh(columns.reshape(p.channels, *g.kernel, *block.size), g.rank + 1)
        part = crop(_planar.fold(columns, g, p.accumulator, p.on_cpu), per_block, 2)
        start = [0, *_corner(block, p)]
        return write(image, start, read(image, start, part.shape) + part)

    size = [n + lo + hi for n, (lo, hi) in zip(g.size, once)]
    # Transposed once, after the loop. Inside it, XLA would transpose the whole image per block.
    planes = blocks.fold(add, jnp.zeros((p.channels, p.batch, *size), p.accumulator))
    return jnp.moveaxis(crop(planes, once, 2), 0, -1)


def kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    blocks = schedule(p).blocks
    columns = _columns_of(x, blocks, p)

    def part(block: Block) -> Array:
        rows = block.fresh(block.read(dy)).reshape(-1, p.groups, p.group_features)
        return _shared.einsum("gkm,gmo->gko", columns(block), rows.transpose(1, 0, 2), p)

    shape = (p.groups, p.group_channels * p.geometry.taps, p.group_features)
    total = blocks.sum(part, shape, p.accumulator)
    total = total.reshape(p.groups, p.group_channels, -1, p.group_features)
    return total.transpose(2, 1, 0, 3).reshape(p.shape("kernel", ()))


def _weights(kernel: Array, p: Problem) -> Array:
    """The kernel as `(groups, channels * taps, features)`."""
    weights = kernel.reshape(-1, p.group_channels, p.groups, p.group_features)
    return weights.transpose(2, 1, 0, 3).reshape(p.groups, -1, p.group_features)


def _margins(p: Problem, blocks: Blocks) -> tuple[Margins, Margins]:
    """The padding of the axes that blocks split, applied once, and of the rest, per block."""
    axes = list(zip(_planar.margins(p.geometry), blocks.counts[1:]))
    return [m if n > 1 else (0, 0) for m, n in axes], [(0, 0) if n > 1 else m for m, n in axes]


def _corner(block: Block, p: Problem) -> list[Index]:
    return [i * s for i, s in zip(block.start, (1, *p.geometry.stride))]


def _columns_of(x: Array, blocks: Blocks, p: Problem) -> Callable[[Block], Array]:
    g = p.geometry
    once, per_block = _margins(p, blocks)
    x = pad_zeros(x, once)
    size = [e - lo - hi for e, (lo, hi) in zip(_planar.extent(g, blocks.size[1:]), per_block)]

    def columns(block: Block) -> Array:
        tile = read(x, _corner(block, p), (block.size[0], *size))
        planes = pad_zeros(jnp.moveaxis(tile, -1, 0), per_block, 2)
        columns = _planar.unfold(planes, g, block.size[1:], p.on_cpu)
        if p.op is Op.KERNEL_GRAD:
            columns = block.fresh(columns, g.rank + 1)
        return columns.reshape(p.groups, -1, math.prod(block.size))

    return columns


def obstacle(p: Problem) -> str | None:
    return _planar.obstacle(p.geometry)
