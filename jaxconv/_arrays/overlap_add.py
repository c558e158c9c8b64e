"""The transpose of the gather: each pixel sums the windows that cover it, with no scatter."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import once_per_tap, take_pixels
from jaxconv._arrays.loops import (
    Index,
    materialize,
    plus,
    positions,
    read,
    sum_terms,
    times,
    unravel,
    within,
    write,
)
from jaxconv._spec import Axis, Geometry, Shape, Task, ceil_div


def _taps_per_pixel(a: Axis) -> int:
    """Without dilation only every stride-th tap can land on a given pixel."""
    return ceil_div(a.kernel, a.stride) if a.dilation == 1 else a.kernel


def terms_per_pixel(g: Geometry, windows: Shape) -> Shape:
    """Along each axis a pixel tries its taps or the windows, whichever are fewer."""
    return tuple(min(_taps_per_pixel(a), n) for a, n in zip(g.axes, windows))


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
    counts = terms_per_pixel(g, windows)

    @once_per_tap
    def along(axis: int, j: Index) -> tuple[Array, Index, Array]:
        a, n = g.axes[axis], windows[axis]
        by = _by_window if n < _taps_per_pixel(a) else _by_tap
        window, tap, covered = by(a, n, pixels[axis], j)
        return window, times(tap, math.prod(g.kernel[axis + 1 : len(windows)])), covered

    def nth(number: Index) -> Array:
        window, taps, covered = zip(*map(along, range(len(windows)), unravel(number, counts)))
        tap = functools.reduce(plus, taps)
        return term(list(window), tap, functools.reduce(lax.bitwise_and, covered))

    return sum_terms(math.prod(counts), nth)


def _by_window(a: Axis, _: int, at: Array, j: Index) -> tuple[Array, Index, Array]:
    tap, covered = _steps(plus(at, times(j, -a.stride)), a.dilation, a.kernel)
    return lax.full_like(at, j), tap, covered


def _by_tap(a: Axis, windows: int, at: Array, j: Index) -> tuple[Array, Index, Array]:
    if a.dilation > 1 or a.stride == 1:
        window, covered = _steps(plus(at, times(j, -a.dilation)), a.stride, windows)
        return window, j, covered
    # A negative `at` has a remainder that is no tap, or a quotient that is no window.
    tap = plus(lax.rem(at, np.int32(a.stride)), times(j, a.stride))
    window = plus(lax.div(at, np.int32(a.stride)), times(j, -1))
    return window, tap, lax.bitwise_and(within(window, windows), within(tap, a.kernel))


def _steps(offset: Array, step: int, count: int) -> tuple[Array, Array]:
    """How many steps make `offset`, and whether that is a whole number below `count`."""
    if step == 1:
        return offset, within(offset, count)
    n = lax.div(offset, np.int32(step))
    return n, lax.bitwise_and(within(n, count), lax.eq(times(n, step), offset))


def overlap_add(
    columns: Array, g: Geometry, origin: Sequence[Index], extent: Shape, dtype: np.dtype
) -> Array:
    """col2im of `(N, *windows, taps, C)` onto the box of `extent` pixels at `origin`."""
    shape = (columns.shape[0], *extent)
    pixels = [plus(positions(shape, axis), i) for axis, i in enumerate(origin, 1)]

    def term(window: list[Array], tap: Index, covered: Array) -> Array:
        return take_pixels(columns, [positions(shape, 0), *window, tap], covered).astype(dtype)

    return sum_over_windows(g, columns.shape[1:-2], pixels, term)


def overlap_add_blocks(columns_of: Callable[[Block], Array], blocks: Blocks, p: Task) -> Array:
    """col2im of columns that exist one block at a time."""
    g, channels, dtype = p.geometry, p.channels, p.accumulator
    extent = tuple(map(min, g.footprint(blocks.size[1:]), g.size))

    if blocks.count == 1:
        columns = columns_of(blocks.block(0))
        return materialize(lambda: overlap_add(columns, g, g.low, g.size, dtype), p.target)

    def add(block: Block, image: Array) -> Array:
        corner = [i * s - lo for i, s, lo in zip(block.start[1:], g.stride, g.low)]
        start = [jnp.clip(i, 0, n - e) for i, n, e in zip(corner, g.size, extent)]
        origin = [i - c for i, c in zip(start, corner)]
        columns = columns_of(block)
        part = materialize(
            lambda: overlap_add(block.zero_repeats(columns), g, origin, extent, dtype), p.target
        )
        start = [block.start[0], *start]
        return write(image, start, read(image, start, part.shape) + part)

    return blocks.fold(add, jnp.zeros((blocks.grid[0], *g.size, channels), dtype))
