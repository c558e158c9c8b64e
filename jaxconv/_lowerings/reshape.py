"""Windows that do not overlap (1x1 layers, patch embeddings), for which im2col is a reshape.

The input is cut into cells, one per window: `(N, out[0], cell[0], out[1], cell[1], ..., C)`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._blocks import Block, Blocks, materialize, read, write
from jaxconv._geometry import Geometry, Shape
from jaxconv._lowerings import _shared
from jaxconv._padding import crop, pad_zeros
from jaxconv._problem import Op, Problem


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    cells = _to_cells(x, p.geometry)

    def compute(block: Block) -> Array:
        return _shared.columns_times_kernel(_columns(cells, p, block), kernel, p)

    return schedule(p).blocks.map(compute, (p.features,), p.dtype)


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    g, blocks = p.geometry, schedule(p).blocks

    def compute(block: Block) -> Array:
        columns = _shared.dy_times_kernel(block.read(dy), kernel, p).astype(p.dtype)
        columns = columns.reshape(*block.size, *g.kernel, p.channels)
        gaps = [(0, c - k) for c, k in zip(_cell(g), g.kernel)]
        axes = _interleave(range(g.rank + 1), range(g.rank + 1, 2 * g.rank + 1))
        return pad_zeros(columns, gaps, g.rank + 1).transpose(*axes, columns.ndim - 1)

    def store(block: Block, cells: Array) -> Array:
        return write(cells, _interleave(block.start, [0] * g.rank), compute(block))

    cells = blocks.fold(
        store, jnp.zeros((*_interleave(blocks.grid, _cell(g)), p.channels), p.dtype)
    )
    tiled = [n * c for n, c in zip(g.out, _cell(g))]
    image = cells.reshape(p.batch, *tiled, p.channels)
    return crop(image, _margins(g))


def kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    cells = _to_cells(x, p.geometry)
    return _shared.sum_columns_times_dy(
        lambda block: block.fresh(_columns(cells, p, block)),
        lambda block: block.read(dy),
        schedule(p).blocks,
        p,
    )


def _cell(g: Geometry) -> Shape:
    return tuple(s if n > 1 else k for n, k, s in zip(g.out, g.kernel, g.stride))


def _margins(g: Geometry) -> list[tuple[int, int]]:
    """The padding that makes the input a whole number of cells."""
    return [(lo, n * c - size - lo) for size, lo, n, c in zip(g.size, g.low, g.out, _cell(g))]


def _interleave(outer: Sequence[Any], inner: Sequence[Any]) -> tuple[Any, ...]:
    """`(outer[0], outer[1], inner[0], outer[2], inner[1], ...)`"""
    return (outer[0], *(i for pair in zip(outer[1:], inner) for i in pair))


def _to_cells(x: Array, g: Geometry) -> Array:
    shape = _interleave((x.shape[0], *g.out), _cell(g))
    return pad_zeros(x, _margins(g)).reshape(*shape, x.shape[-1])


def _columns(cells: Array, p: Problem, block: Block) -> Array:
    g, last = p.geometry, cells.ndim - 1

    def copy() -> Array:
        box = read(cells, _interleave(block.start, [0] * g.rank), _interleave(block.size, g.kernel))
        box = box.transpose(0, *range(1, last, 2), *range(2, last, 2), last)
        return box.reshape(*box.shape[:-2], -1)  # The last taps and the channels are one run.

    # With one tap or one window, nothing changes its order.
    return materialize(copy, p.on_cpu and min(g.taps, math.prod(g.out)) > 1)


def schedule(p: Problem) -> _shared.Schedule:
    g = p.geometry
    plain = math.prod(_cell(g)) == 1 and p.groups == 1 and p.dtype == p.accumulator
    if plain and p.op is not Op.KERNEL_GRAD:
        # The image is its own column matrix, so blocks would only add copies.
        grid = (p.batch, *g.out)
        return _shared.Schedule(Blocks.whole(grid), 0, _shared.gemm_shape(p, math.prod(grid)))
    return _shared.column_schedule(p)


def obstacle(p: Problem) -> str | None:
    g = p.geometry
    for axis, (k, s, d, n) in enumerate(zip(g.kernel, g.stride, g.dilation, g.out)):
        if k > 1 and (d > 1 or (k > s and n > 1)):
            return (
                f"its windows must be undilated and disjoint, but spatial axis {axis} has kernel "
                f"size {k}, stride {s} and dilation {d}"
            )
    return None
