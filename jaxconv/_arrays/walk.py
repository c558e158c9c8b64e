"""The one walk over taps. It owns the padding, the unrolling and the shape of the rows.

An operation brings only its arithmetic on `Taps`. Images are `(N, *size, C)`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.gather import reads_image, tap_gatherer
from jaxconv._arrays.loops import (
    CHUNK,
    UNROLL,
    VECTOR,
    Index,
    entry,
    in_runs,
    materialize,
    positions,
    read,
    sum_terms,
    unravel,
)
from jaxconv._arrays.overlap_add import terms_per_pixel
from jaxconv._arrays.padding import crop, pad_zeros, padded, source
from jaxconv._spec import Axis, Geometry, Target, known


class Taps(NamedTuple):
    """`read(i)` is what the `i`th of `length` taps reads in every window, as one array."""

    read: Callable[[Index], Array]
    length: int
    inside: Any = None  # From `walk`, like `read`: where a tap reads the image and not its padding.

    @classmethod
    def of(cls, x: Array, g: Geometry, fill: Any = 0, gathers: bool = False) -> "Taps":
        """By slices of a padded copy, which XLA fuses into their reader. Or by a gather."""
        if not gathers:
            return cls.sliced(padded(x, g, fill), g)
        taps = cls(tap_gatherer(x, g), g.taps)
        return taps.map(lambda a, t: jnp.where(reads_image(g, t), a, fill)) if fill else taps

    @classmethod
    def sliced(cls, padded: Array, g: Geometry, first_axis: int = 1) -> "Taps":
        """For an image that holds its padding, and whose spatial axes may lie anywhere."""
        strides = [1] * padded.ndim
        strides[first_axis : first_axis + g.rank] = _stride(g)

        def read_tap(tap: Index) -> Array:
            start = [*[0] * first_axis, *_offset(tap, g)]
            box = read(padded, start, (*padded.shape[:first_axis], *_reach(g)))
            return lax.slice(box, (0,) * padded.ndim, box.shape, strides)

        return cls(read_tap, g.taps)

    @classmethod
    def taken(cls, x: Array, g: Geometry, fill: Any, first_axis: int) -> "Taps":
        """Like `sliced`, but slower and with no padded copy."""

        def read_tap(tap: Index) -> Array:
            starts = (positions(g.out, i) * a.stride - a.low for i, a in enumerate(g.axes))
            at, exists = zip(*map(source, g.axes, map(jnp.add, starts, _offset(tap, g))))
            others = [*range(first_axis), *range(first_axis + g.rank, x.ndim)]
            keep = jnp.expand_dims(functools.reduce(jnp.logical_and, exists), others)
            pixels = x.at[*[slice(None)] * first_axis, *at].get(mode="clip")
            return jnp.where(keep, pixels, jnp.asarray(fill, x.dtype))

        return cls(read_tap, g.taps)

    def among(self, taps: Sequence[int] | np.ndarray) -> "Taps":
        """Only those taps, in that order."""
        table = np.array(taps, np.int32)
        return Taps(lambda i: self.read(entry(table, i)), len(table))

    def reversed(self) -> "Taps":
        last, inside = self.length - 1, self.inside
        return Taps(lambda i: self.read(last - i), self.length, lambda i: inside(last - i))

    def map(self, f: Callable[[Array, Index], Array]) -> "Taps":
        """With `f(pixels, i)` in place of what each tap reads."""
        return self._replace(read=lambda i: f(self.read(i), i))

    def reduce(self, op: Any = lax.add, unroll: int = UNROLL) -> Array:
        """Each window's sum, or another reduction whose order does not matter."""
        return sum_terms(self.length, self.read, unroll, op)

    def fold(self, step: Callable[..., Any], carry: Any, unroll: int = CHUNK) -> Any:
        """`carry = step(carry, pixels, i)` for each tap, strictly in order."""

        def run(indices: Any, carry: Any) -> Any:
            return functools.reduce(lambda c, i: step(c, self.read(i), i), indices, carry)

        return in_runs(self.length, run, carry, unroll)


def walk(
    f: Callable[..., Array],
    g: Geometry,
    target: Target,
    *images: Array,
    per_window: Sequence[Array] = (),
    fill: Any = 0,
    may_gather: bool = True,
    stored: bool = True,
) -> Array:
    """`f` of the `Taps` of each image and of the arrays `per_window`, as one loop.

    `f` must treat all windows alike, since their axes may be reshaped. Padding reads as `fill`.
    """
    batch, row = images[0].shape[0], row_length(g, images[0].shape[0], target)
    spare = -g.windows % row if row else 0
    inner = Geometry((*g.axes[:-1], g.axes[-1].fitted(g.out[-1] + spare))) if spare else g
    # One CPU gathers long rows of channels, to save a padded copy. Anything else takes slices,
    # unless the padding would dwarf the image.
    wide = target.runs_in_turn and images[0].shape[-1] >= VECTOR
    dwarfs = target.devices == 1 and g.reach > 4 * max(g.pixels, g.windows)
    pads = any(max(pair) > 0 for pair in inner.padding)
    gathers, bare = may_gather and pads and (wide or dwarfs), inner
    if pads and not gathers:
        # Fused into the slices, the padding can make them a hundred times slower.
        pad = functools.partial(padded, g=inner, fill=fill)
        images, bare = tuple(materialize(pad, target, a) for a in images), inner.unpadded()

    def shaped(a: Any) -> Any:
        if not (row and jnp.ndim(a)):
            return a
        return jnp.broadcast_to(a, (1, *inner.out, a.shape[-1])).reshape(-1, row, a.shape[-1])

    def compute(*arrays: Array) -> Array:
        found = (Taps.of(a, bare, fill, gathers).map(lambda a, _: shaped(a)) for a in arrays)
        taps = (each._replace(inside=lambda t: shaped(reads_image(inner, t))) for each in found)
        return f(*taps, *(shaped(pad_zeros(a, [(0, spare)], g.rank)) for a in per_window))

    def from_rows(*arrays: Array) -> Array:  # A loop that fused this reshape would be slow.
        return materialize(compute, target, *arrays).reshape(inner.windows, -1)[: g.windows]

    run = from_rows if row else compute
    y = materialize(run, target, *images) if row or stored else run(*images)
    return y.reshape(batch, *g.out, math.prod(y.shape[1 if row else g.rank + 1 :]))


def row_length(g: Geometry, batch: int, target: Target) -> int:
    """Says how to fold one long signal into rows, such as 100,001 windows into 98 rows of 1,024.

    It returns 0 for anything else. XLA splits a loop's outermost axis among the cores. If that is
    also the innermost and the parts are unequal, the loop is not vectorised, and ten times slower.
    """
    if not (target.is_cpu and known(batch) * g.windows == g.out[-1] > 2**14):
        return 0
    return next((n for n in range(2048, 127, -1) if g.windows % n == 0), 1024)


def long_rows(g: Geometry, channels: int, least: float = VECTOR) -> tuple[Geometry, int]:
    """The same windows and their channels, reshaped so that the innermost loop is long.

    Axes without a window at the end join the channels. At stride 1, fewer than `least` channels
    then join the last axis, on which the taps lie that many elements apart.
    """
    axes, n = list(g.axes), channels
    while len(axes) > 1 and axes[-1].plain:
        n *= axes.pop().size
    if n < least and (a := axes[-1]).stride == 1:
        axes[-1], n = Axis(a.size * n, a.kernel, 1, a.dilation * n, a.low * n, a.high * n), 1
    return Geometry(tuple(axes)), n


def placed(term: Callable[[Index], Array], g: Geometry) -> Taps:
    """The transposed walk, by pads: each tap puts a window's `term(tap)` on the pixel under it."""

    def place(tap: Index) -> Array:
        values, axes = term(tap), zip(_offset(tap, g), g.padded, _reach(g), _stride(g))
        gaps = [(0, 0, 0), *((i, n - i - reach, s - 1) for i, n, reach, s in axes), (0, 0, 0)]
        return crop(lax.pad(values, jnp.zeros((), values.dtype), gaps), g.padding)

    return Taps(place, g.taps)


def worth_placing(g: Geometry) -> bool:
    """Whether `placed` is fast. Under a large stride, it would add mostly zeros."""
    return g.taps <= min(UNROLL, 4 * math.prod(terms_per_pixel(g, g.out)))


def _offset(tap: Index, g: Geometry) -> Sequence[Index]:
    return [t * d for t, d in zip(unravel(tap, g.kernel), g.dilation)]


def _stride(g: Geometry) -> Sequence[int]:
    return [s if n > 1 else 1 for s, n in zip(g.stride, g.out)]


def _reach(g: Geometry) -> Sequence[int]:
    """On each axis, the length from the first window's tap to the last window's."""
    return [(n - 1) * s + 1 for n, s in zip(g.out, g.stride)]
