"""Window indices, the gather that copies windows, and its transpose.

Images are `(N, *size, C)` and padding is zeros. A tap outside the image reads row 0 and is then
masked, which is as fast as reading a padded copy and saves making one.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._blocks import (
    Block,
    Blocks,
    Index,
    materialize,
    positions,
    read,
    sum_terms,
    unravel,
    write,
)
from jaxconv._geometry import INDEX_LIMIT, Geometry, Shape, ceil_div
from jaxconv._padding import pad_zeros


def take_rows(rows: Array, index: Array) -> Array:
    """`rows[index]` for indices known to be in bounds."""
    # A 2-D operand, flat indices and no bounds handling: the one form that XLA's CPU backend
    # turns into a vectorised copy per row. `jnp.take` is several times slower.
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    width = rows.shape[1]
    taken = lax.gather(rows, index.reshape(-1, 1), numbers, (1, width), mode="promise_in_bounds")
    return taken.reshape(*index.shape, width)


def take_runs(rows: Array, row: Array, column: Array, length: int) -> Array:
    """`rows[row, column : column + length]` for broadcastable indices known to be in bounds."""
    index = jnp.stack(jnp.broadcast_arrays(row, column), -1)
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0, 1))
    taken = lax.gather(rows, index.reshape(-1, 2), numbers, (1, length), mode="promise_in_bounds")
    return taken.reshape(*index.shape[:-1], length)


def take_pixels(x: Array, coordinates: Sequence[Array], inside: Array | None) -> Array:
    """The pixels of `x` at broadcastable `coordinates`, or zeros where not `inside`."""
    index = coordinates[0]
    for coordinate, n in zip(coordinates[1:], x.shape[1:-1]):
        index = index * n + coordinate
    return _take_inside(x.reshape(-1, x.shape[-1]), index, inside)


def _take_inside(rows: Array, index: Array, inside: Array | None) -> Array:
    if inside is None:
        return take_rows(rows, index)
    return _or_zero(inside, take_rows(rows, _or_zero(inside, index)))


def _or_zero(keep: Array, a: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(keep, a.shape, range(keep.ndim)), a, lax.full_like(a, 0))


def _once_per_tap(compute: Callable[[int, Index], Any]) -> Callable[[int, Index], Any]:
    """Shares the terms of `(axis, tap)` among the taps of other axes, which shortens tracing."""
    cached = functools.cache(compute)
    return lambda axis, tap: (cached if isinstance(tap, int) else compute)(axis, tap)


def tap_reader(x: Array, g: Geometry, block: Sequence[Array]) -> Callable[[Sequence[Index]], Array]:
    """The function from a tap's coordinates to what it reads, in the windows at `block`."""
    example, *windows = block
    rows, first_row = x.reshape(-1, x.shape[-1]), example * math.prod(g.size)

    @_once_per_tap
    def along(axis: int, tap: Index) -> tuple[Array, Array | None]:
        at = windows[axis] * g.stride[axis] + (tap * g.dilation[axis] - g.low[axis])
        padded = g.low[axis] > 0 or g.high[axis] > 0
        inside = (at >= 0) & (at < g.size[axis]) if padded else None
        row = at * math.prod(g.size[axis + 1 :])
        return row if axis else first_row + row, inside

    def read_tap(tap: Sequence[Index]) -> Array:
        terms, masks = zip(*map(along, range(g.rank), tap))
        masks = tuple(mask for mask in masks if mask is not None)
        index = functools.reduce(operator.add, terms)
        return _take_inside(rows, index, functools.reduce(operator.and_, masks) if masks else None)

    return read_tap


def gather_windows(x: Array, g: Geometry, block: Block) -> Array:
    """im2col for one block of windows: `(*block.size, *g.kernel, C)`."""
    shape = (*block.size, *g.kernel)
    taps = [positions(shape, axis) for axis in range(g.rank + 1, len(shape))]
    return tap_reader(x, g, block.coordinates(g.kernel))(taps)


def window_reader(x: Array, g: Geometry, cpu: bool) -> Callable[[Block], Array]:
    """`gather_windows` in its fastest form for `x`; the last axes of its result may be merged."""
    channels = x.shape[-1]
    padded_size = math.prod(g.padded) * channels
    few = channels < 16 and g.dilation[-1] == 1 and g.kernel[-1] > 1
    if not (cpu and few and padded_size < min(4 * math.prod(x.shape[1:]), INDEX_LIMIT // 4)):
        return lambda block: gather_windows(x, g, block)
    # A pixel is too short a row to copy well. Once the input is padded, the taps along the last
    # axis lie side by side, and are copied as one run.
    rows = materialize(lambda: pad_zeros(x, list(zip(g.low, g.high))), cpu)
    rows = rows.reshape(-1, g.padded[-1] * channels)

    def read_runs(block: Block) -> Array:
        row, *windows = block.coordinates(g.kernel[:-1])
        shape = (*block.size, *g.kernel[:-1])
        for axis, window in enumerate(windows[:-1]):
            tap = positions(shape, g.rank + 1 + axis)
            row = row * g.padded[axis] + window * g.stride[axis] + tap * g.dilation[axis]
        return take_runs(rows, row, windows[-1] * g.stride[-1] * channels, g.kernel[-1] * channels)

    return read_runs


def sum_over_windows(
    g: Geometry,
    windows: Shape,
    pixels: Sequence[Array],
    term: Callable[[list[Array], Index, Array], Array],
) -> Array:
    """Sums `term(window, flat_tap, covered)` over the windows that may cover each pixel.

    `pixels` count from the first tap of the first of `windows`. Each pixel pulls its own terms in
    a fixed order, so unlike a scatter the sum is deterministic and runs on all cores.
    """
    # Without dilation only every stride-th tap can land on a given pixel.
    axes = list(zip(pixels, windows, g.kernel, g.stride, g.dilation))
    counts = tuple(ceil_div(k, s) if d == 1 else k for _, _, k, s, d in axes)

    @_once_per_tap
    def along(axis: int, j: Index) -> tuple[Array, Index, Array]:
        at, n, k, s, d = axes[axis]
        tap = lax.rem(at, np.int32(s)) + j * s if d == 1 and s > 1 else j
        offset = at - tap * d
        window = lax.div(offset, np.int32(s))
        covered = (at >= 0) & (offset >= 0) & (window < n) & (tap < k)
        if d > 1 and s > 1:
            covered &= lax.rem(offset, np.int32(s)) == 0
        return window, tap * math.prod(g.kernel[axis + 1 : len(axes)]), covered

    def nth(number: Index) -> Array:
        window, taps, covered = zip(*map(along, range(len(axes)), unravel(number, counts)))
        tap = functools.reduce(operator.add, taps)
        return term(list(window), tap, functools.reduce(operator.and_, covered))

    return sum_terms(math.prod(counts), nth)


def overlap_add(
    columns: Array, g: Geometry, origin: Sequence[Index], extent: Shape, dtype: np.dtype
) -> Array:
    """col2im of `(N, *windows, taps, C)` onto the box of `extent` pixels at `origin`."""
    shape = (columns.shape[0], *extent)
    pixels = [positions(shape, axis) + i for axis, i in enumerate(origin, 1)]

    def term(window: list[Array], tap: Index, covered: Array) -> Array:
        return take_pixels(columns, [positions(shape, 0), *window, tap], covered).astype(dtype)

    return sum_over_windows(g, columns.shape[1:-2], pixels, term)


def overlap_add_blocks(
    columns_of: Callable[[Block], Array],
    g: Geometry,
    blocks: Blocks,
    channels: int,
    dtype: np.dtype,
    cpu: bool,
) -> Array:
    """col2im of columns that exist one block at a time."""
    if blocks.size[1:] == g.out:
        images = Blocks((blocks.grid[0],), blocks.size[:1])

        def whole_images(block: Block) -> Array:
            columns = columns_of(Block([*block.start, *[0] * g.rank], blocks.size))
            return materialize(lambda: overlap_add(columns, g, g.low, g.size, dtype), cpu)

        return images.map(whole_images, (*g.size, channels), dtype)

    extent = tuple(map(min, g.footprint(blocks.size[1:]), g.size))

    def add(block: Block, image: Array) -> Array:
        corner = [i * s - lo for i, s, lo in zip(block.start[1:], g.stride, g.low)]
        start = [_clip(i, n - e) for i, n, e in zip(corner, g.size, extent)]
        origin = [i - c for i, c in zip(start, corner)]
        columns = columns_of(block)
        part = materialize(lambda: overlap_add(block.fresh(columns), g, origin, extent, dtype), cpu)
        start = [block.start[0], *start]
        return write(image, start, read(image, start, part.shape) + part)

    return blocks.fold(add, jnp.zeros((blocks.grid[0], *g.size, channels), dtype))


def _clip(i: Index, top: int) -> Index:
    return min(max(i, 0), top) if isinstance(i, int) else jnp.clip(i, 0, top)
