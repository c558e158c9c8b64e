"""im2col and col2im with no gather, for windows that do not overlap: 1x1 layers, and patches.

The image is cut into cells, one per window: `(N, out[0], cell[0], out[1], cell[1], ..., C)`.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxconv._arrays import gemm
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.loops import interleave, materialize, read, write
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._spec import Geometry, Op, Shape, Task


def cell(g: Geometry) -> Shape:
    return tuple(s if n > 1 else k for n, k, s in zip(g.out, g.kernel, g.stride))


def margins(g: Geometry) -> list[tuple[int, int]]:
    """The padding that makes the image a whole number of cells."""
    return [(lo, n * c - size - lo) for size, lo, n, c in zip(g.size, g.low, g.out, cell(g))]


def im2col(x: Array, p: Task) -> Callable[[Block], Array]:
    """The function from a block to its columns."""
    g, padded, last = p.geometry, pad_zeros(x, margins(p.geometry)), 2 * p.geometry.rank + 1

    def columns(block: Block) -> Array:
        if block.size == x.shape[:-1] and all(a.plain for a in g.axes):
            return x
        # Each block reshapes anew. XLA would copy an array that enters a loop with an axis of 1.
        cells = padded.reshape(*interleave((p.batch, *g.out), cell(g)), p.channels)

        def copy() -> Array:
            start, size = interleave(block.start, [0] * g.rank), interleave(block.size, g.kernel)
            box = gemm.operand(read(cells, start, size), p)
            box = box.transpose(0, *range(1, last, 2), *range(2, last, 2), last)
            return box.reshape(*box.shape[:-2], -1)  # The last taps and the channels are one run.

        # With one tap or one window, the transpose moves nothing.
        box = materialize(copy, p.target) if min(g.taps, g.windows) > 1 else copy()
        return block.zero_repeats(box) if p.op is Op.KERNEL_GRAD else box

    return columns


def col2im(columns_of: Callable[[Block], Array], blocks: Blocks, p: Task) -> Array:
    """The image from columns that exist one block at a time."""
    g = p.geometry
    gaps = [(0, c - k) for c, k in zip(cell(g), g.kernel)]
    axes = interleave(range(g.rank + 1), range(g.rank + 1, 2 * g.rank + 1))

    def store(block: Block, cells: Array) -> Array:
        columns = columns_of(block).astype(p.dtype).reshape(*block.size, *g.kernel, p.channels)
        box = pad_zeros(columns, gaps, g.rank + 1).transpose(*axes, columns.ndim - 1)
        return write(cells, interleave(block.start, [0] * g.rank), box)

    cells = blocks.fold(store, jnp.zeros((*interleave(blocks.grid, cell(g)), p.channels), p.dtype))
    tiled = [n * c for n, c in zip(g.out, cell(g))]
    return crop(cells.reshape(p.batch, *tiled, p.channels), margins(g))
