"""Window indices, and the gather that copies windows.

Images are `(N, *size, C)`, read as one row of channels per pixel, and padding is zeros. A tap
outside the image reads row 0 and is then masked. That is as fast as reading a padded copy, and
saves making one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Block
from jaxconv._arrays.loops import Index, materialize, plus, positions, times, unravel, within
from jaxconv._arrays.padding import pad_zeros
from jaxconv._spec import INDEX_LIMIT, Geometry, Task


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
        index = plus(times(index, n), coordinate)
    return _take_inside(x.reshape(-1, x.shape[-1]), index, inside)


def _take_inside(rows: Array, index: Array, inside: Array | None) -> Array:
    if inside is None:
        return take_rows(rows, index)
    return kept(take_rows(rows, kept(index, inside)), inside)


def kept(a: Array, keep: Array) -> Array:
    """`a`, zeroed where `keep`, which has its leading axes, is false. That removes a NaN too."""
    return lax.select(lax.broadcast_in_dim(keep, a.shape, range(keep.ndim)), a, lax.full_like(a, 0))


def once_per_tap(compute: Callable[[int, Index], Any]) -> Callable[[int, Index], Any]:
    """Caches `compute(axis, tap)` for static taps, so that each is traced only once per axis."""
    cached = functools.cache(compute)
    return lambda axis, tap: (cached if isinstance(tap, int) else compute)(axis, tap)


def _gatherer(x: Array, g: Geometry, block: Sequence[Array]) -> Callable[[Sequence[Index]], Array]:
    """The function from a tap's coordinates to what it reads, in the windows at `block`."""
    example, *windows = block
    rows, first_row = x.reshape(-1, x.shape[-1]), times(example, g.pixels)

    @once_per_tap
    def along(axis: int, tap: Index) -> tuple[Array, Array | None]:
        a = g.axes[axis]
        at = plus(times(windows[axis], a.stride), plus(times(tap, a.dilation), -a.low))
        inside = within(at, a.size) if max(a.low, a.high) > 0 else None
        row = times(at, math.prod(g.size[axis + 1 :]))
        return row if axis else plus(first_row, row), inside

    def read_tap(tap: Sequence[Index]) -> Array:
        terms, masks = zip(*map(along, range(g.rank), tap))
        masks = tuple(mask for mask in masks if mask is not None)
        index = functools.reduce(plus, terms)
        inside = functools.reduce(lax.bitwise_and, masks) if masks else None
        return _take_inside(rows, index, inside)

    return read_tap


def tap_gatherer(x: Array, g: Geometry) -> Callable[[Index], Array]:
    """The function from a tap's number to what it reads in every window."""
    read_tap = _gatherer(x, g, Block.whole((x.shape[0], *g.out)).coordinates())
    return lambda tap: read_tap(unravel(tap, g.kernel))


def reads_image(g: Geometry, tap: Index) -> Any:
    """For each window, whether `tap` reads the image and not its padding."""
    masks: Sequence[Array] = [
        within(at, a.size)
        for axis, (a, t) in enumerate(zip(g.axes, unravel(tap, g.kernel)), 1)
        if max(a.low, a.high) > 0
        for at in [plus(times(positions((1, *g.out, 1), axis), a.stride), t * a.dilation - a.low)]
    ]
    return functools.reduce(lax.bitwise_and, masks) if masks else np.True_


def gather_windows(x: Array, g: Geometry, block: Block) -> Array:
    """im2col for one block of windows: `(*block.size, *g.kernel, C)`."""
    shape = (*block.size, *g.kernel)
    taps = [positions(shape, axis) for axis in range(g.rank + 1, len(shape))]
    return _gatherer(x, g, block.coordinates(g.kernel))(taps)


def copies_runs(p: Task) -> bool:
    """Whether `window_reader` copies all the taps along the last axis as one run.

    A pixel of few channels is too short a row to copy fast. Runs need a padded copy of the input.
    """
    g = p.geometry
    short = p.channels < 16 and g.dilation[-1] == 1 and g.kernel[-1] > 1
    small = g.reach < min(4 * g.pixels, INDEX_LIMIT // 4 // p.channels)
    return p.target.is_cpu and short and small


def window_reader(x: Array, p: Task) -> Callable[[Block], Array]:
    """`gather_windows` in its fastest form for `x`; the last axes of its result may be merged."""
    g, channels = p.geometry, p.channels
    if not copies_runs(p):
        return lambda block: gather_windows(x, g, block)
    if any(map(any, g.padding)):
        x = materialize(functools.partial(pad_zeros, x, g.padding), p.target)
    rows = x.reshape(-1, g.padded[-1] * channels)

    def read_runs(block: Block) -> Array:
        row, *windows = block.coordinates(g.kernel[:-1])
        shape = (*block.size, *g.kernel[:-1])
        for axis, window in enumerate(windows[:-1]):
            tap = positions(shape, g.rank + 1 + axis)
            at = plus(times(window, g.stride[axis]), times(tap, g.dilation[axis]))
            row = plus(times(row, g.padded[axis]), at)
        column = times(windows[-1], g.stride[-1] * channels)
        return take_runs(rows, row, column, g.kernel[-1] * channels)

    return read_runs


def along_axis(axis: int, ndim: int) -> lax.GatherDimensionNumbers:
    """The numbers of a gather that takes a list of indices along one axis, and keeps the others."""
    others = tuple(i for i in range(ndim) if i != axis)
    return lax.GatherDimensionNumbers(others, (axis,), (axis,))
