"""Windows as shifted slices of the padded image, for a compiler that fuses them into their reader.

Slices need no indices, so a sum or a stack of them is one GPU kernel. Images are `(N, *size, C)`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays.gather import tap_gatherer
from jaxconv._arrays.loops import UNROLL, Index, materialize, read, unravel
from jaxconv._arrays.overlap_add import terms_per_pixel
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import known
from jaxconv._spec.target import Target


def tap_slicer(x: Array, g: Geometry) -> Callable[[Index], Array]:
    """The function from a tap's number to what it reads in every window."""
    return slicer(pad_zeros(x, g.padding), g)


def slicer(padded: Array, g: Geometry, first_axis: int = 1) -> Callable[[Index], Array]:
    """`tap_slicer` for an image that holds its padding, and whose spatial axes may lie anywhere."""
    strides = [1] * padded.ndim
    strides[first_axis : first_axis + g.rank] = _stride(g)

    def read_tap(tap: Index) -> Array:
        start = [*[0] * first_axis, *_offset(tap, g)]
        box = read(padded, start, (*padded.shape[:first_axis], *_reach(g)))
        return lax.slice(box, (0,) * padded.ndim, box.shape, strides)

    return read_tap


def tap_reader(x: Array, g: Geometry, target: Target) -> Callable[[Index], Array]:
    """The faster way to read taps: a gather on a CPU, and slices on an accelerator."""
    return (tap_gatherer if target.is_cpu else tap_slicer)(x, g)


def reduce_window(x: Any, initial: Any, operation: Any, g: Geometry) -> Any:
    """`lax.reduce_window` over the windows of `g`, of one image or of a tuple of them."""
    kernel, stride, dilation = ((1, *each, 1) for each in (g.kernel, g.stride, g.dilation))
    padding = [(0, 0), *g.padding, (0, 0)]
    return lax.reduce_window(x, initial, operation, kernel, stride, padding, None, dilation)


def in_rows(g: Geometry, batch: int, target: Target) -> tuple[Geometry, int]:
    """For a lone long row of windows: `g` with whole shorter rows, and their length. Else `(g, 0)`.

    XLA splits a loop's outermost axis among the cores. If that is also the innermost and the parts
    are unequal, the loop is not vectorised, and one more sample can make it ten times slower.
    """
    if not (target.is_cpu and known(batch) * g.windows == g.out[-1] > 2**14):
        return g, 0
    row = next((n for n in range(2048, 127, -1) if g.windows % n == 0), 1024)
    *outer, a = g.axes
    spare = -a.out % row * a.stride
    return Geometry((*outer, a.replace(high=a.high + spare))), row


def from_rows(rows: Callable[[], Array], g: Geometry, channels: int, target: Target) -> Array:
    """The result for `g`, from that of `in_rows`. A loop that fused this reshape is slow."""
    y = materialize(lambda: rows().reshape(-1, channels)[: g.windows], target)
    return y.reshape(1, *g.out, channels)


def place(values: Array, tap: int, g: Geometry) -> Array:
    """The transpose of reading `tap`: each window's value at the pixel under it, else zeros."""
    axes = zip(_offset(tap, g), g.padded, _reach(g), _stride(g))
    gaps = [(0, 0, 0), *((i, n - i - reach, s - 1) for i, n, reach, s in axes), (0, 0, 0)]
    return crop(lax.pad(values, jnp.zeros((), values.dtype), gaps), g.padding)


def worth_placing(g: Geometry) -> bool:
    """Whether to sum `place` over the taps. Under a large stride, that would add mostly zeros."""
    return g.taps <= min(UNROLL, 4 * math.prod(terms_per_pixel(g, g.out)))


def _offset(tap: Index, g: Geometry) -> Sequence[Index]:
    return [t * d for t, d in zip(unravel(tap, g.kernel), g.dilation)]


def _stride(g: Geometry) -> Sequence[int]:
    return [s if n > 1 else 1 for s, n in zip(g.stride, g.out)]


def _reach(g: Geometry) -> Sequence[int]:
    """On each axis, the length from the first window's tap to the last window's."""
    return [(n - 1) * s + 1 for n, s in zip(g.out, g.stride)]
