"""im2col and col2im with the last spatial axis innermost, for when channels are few or come first.

A copy then moves a whole row of positions, where a gather would move a handful of channels.
Planes include their padding, which `margins` gives.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.gather import take_pixels, take_runs
from jaxconv._arrays.loops import Index, as_bits, from_bits, materialize, positions
from jaxconv._arrays.overlap_add import sum_over_windows
from jaxconv._arrays.padding import pad_zeros
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import Shape, ceil_div
from jaxconv._spec.target import Target

_UNROLL = 32


def obstacle(g: Geometry) -> str | None:
    if max(g.kernel[-1], g.stride[-1]) > _UNROLL:
        return (
            f"it unrolls the last spatial axis, whose kernel size {g.kernel[-1]} and stride "
            f"{g.stride[-1]} must be at most {_UNROLL}"
        )
    return None


def _extent(g: Geometry, windows: Shape) -> Shape:
    """The footprint of `windows`, rounded up to whole strides along the last axis."""
    *outer, last = g.footprint(windows)
    return (*outer, ceil_div(last, g.stride[-1]) * g.stride[-1])


def held(g: Geometry, windows: Shape) -> int:
    """The elements that one plane holds on its way: padded, and unfolded along its last axis."""
    *outer, last = _extent(g, windows)
    return math.prod(outer) * (last + (g.kernel[-1] * windows[-1] if outer else 0))


def margins(g: Geometry) -> list[tuple[int, int]]:
    """The padding that takes the input to the extent of all its windows."""
    return [(lo, e - n - lo) for n, lo, e in zip(g.size, g.low, _extent(g, g.out))]


def unfold(planes: Array, g: Geometry, target: Target) -> Array:
    """Planes `(A, *extent)` to columns `(A, *K, *windows)`."""
    k, s, d, n = g.kernel[-1], g.stride[-1], g.dilation[-1], g.out[-1]

    def along_last_axis() -> Array:
        taps = [planes[..., tap * d : tap * d + (n - 1) * s + 1 : s] for tap in range(k)]
        return from_bits(jnp.stack(list(map(as_bits, taps)), 1), planes.dtype)

    if g.rank == 1:
        return along_last_axis()
    # What is left are whole rows, and at stride 1 a tap's rows follow one another.
    height = g.out[-2] if g.stride[-2] == 1 else 1
    rows = materialize(lambda: along_last_axis().reshape(-1, planes.shape[-2] * n), target)

    def copy() -> Array:
        shape = (planes.shape[0], *g.kernel, *g.out[:-2], g.out[-2] // height)
        plane, *axes = (positions(shape, axis) for axis in range(len(shape)))
        taps, windows = axes[: g.rank], axes[g.rank :]
        *outer, top = (
            window * step + tap * gap
            for window, step, tap, gap in zip(windows, g.stride, taps, g.dilation)
        )
        row = plane * k + taps[-1]
        for size, coordinate in zip(planes.shape[1:], outer):
            row = row * size + coordinate
        # Flat, since XLA would copy a result that has an axis of size 1.
        return take_runs(rows, row, top * n, height * n).reshape(-1, height * n)

    return materialize(copy, target).reshape(planes.shape[0], *g.kernel, *g.out)


def fold(columns: Array, g: Geometry, dtype: np.dtype, target: Target) -> Array:
    """Columns `(A, *K, N, *windows)` added onto planes `(A, N, *extent)`, in `dtype`."""
    windows = columns.shape[g.rank + 2 :]
    count, examples = columns.shape[0], columns.shape[g.rank + 1]
    *outer, length = _extent(g, windows)
    k, s, d = g.kernel[-1], g.stride[-1], g.dilation[-1]
    flat = columns.reshape(-1, windows[-1])  # With an axis of size 1, XLA would copy it first.

    def over_outer_axes() -> Array:
        shape = (count, k, examples, *outer)
        plane, last_tap, example, *pixels = (positions(shape, axis) for axis in range(len(shape)))
        rows = flat.reshape(count, -1, k, examples, *windows)

        def term(window: list[Array], tap: Index, covered: Array) -> Array:
            covered = lax.broadcast_to_rank(covered, len(shape))
            return take_pixels(rows, [plane, tap, last_tap, example, *window], covered).astype(
                dtype
            )

        return sum_over_windows(g, windows[:-1], pixels, term)

    rows = materialize(over_outer_axes, target) if outer else columns

    def phase(number: int) -> Array:
        total = jnp.zeros((count, examples, *outer, length // s), dtype)
        for tap in range(k):
            shift, lands_on = divmod(tap * d, s)
            if lands_on == number:
                amounts = [(shift, length // s - windows[-1] - shift)]
                total += pad_zeros(rows[:, tap].astype(dtype), amounts, total.ndim - 1)
        return total

    phases = [materialize(functools.partial(phase, number), target) for number in range(s)]
    return jnp.stack(phases, -1).reshape(count, examples, *outer, length)
