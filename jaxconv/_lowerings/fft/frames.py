"""Overlap-save: the overlapping frames of an input, each of which gives one tile of the result."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jaxconv._spec import Axis, Geometry, Task, ceil_div, each_of_axes


def fast_length(least: int) -> int:
    """The next even length with no factor above 5. A large prime factor is many times slower."""
    odd = (3**i * 5**j for i in range(4) for j in range(3))
    return 1 if least == 1 else min(m << max((ceil_div(least, m) - 1).bit_length(), 1) for m in odd)


@dataclasses.dataclass(frozen=True)
class Framing:
    """Along one axis, a frame of `length` positions of padded input gives `tile` results."""

    axis: Axis
    tile: int
    length: int

    @classmethod
    def of(cls, a: Axis, count: int) -> "Framing":
        """With at most `count` frames."""
        tile = ceil_div(ceil_div(a.out, count), a.inflation) * a.inflation
        if tile < a.out:
            return cls(a, tile, fast_length(a.footprint(tile)))
        # A lone frame wraps round, so the zeros before the input also serve as those after it.
        shared = max(min(a.low, a.fitted().high), 0)
        least = max(a.footprint(a.out) - shared, a.span, (a.out - 1) * a.stride + 1)
        return cls(a, a.out, fast_length(least))

    @property
    def count(self) -> int:
        return ceil_div(self.axis.out, self.tile)

    @property
    def shift(self) -> int:
        """Where in a frame its first element lies, if the input has holes."""
        return self.axis.low % self.axis.inflation

    @property
    def inputs(self) -> Axis:
        """Windows over the input without its holes, one for each frame."""
        a = self.axis
        elements = max(ceil_div(self.length - self.shift, a.inflation), 1)
        step = ceil_div(self.tile * a.stride, a.inflation)
        return Axis(a.size, elements, step, low=a.low // a.inflation).fitted(self.count)

    @property
    def outputs(self) -> Axis:
        """Windows over the result, one for each tile."""
        return Axis(self.axis.out, self.tile, self.tile).fitted(self.count)


@dataclasses.dataclass(frozen=True)
class Frames:
    """A `Framing` for each spatial axis."""

    axes: tuple[Framing, ...]

    counts = each_of_axes("count")
    tile = each_of_axes("tile")
    lengths = each_of_axes("length")

    @property
    def points(self) -> int:
        return math.prod(self.lengths)

    @property
    def inputs(self) -> Geometry:
        return Geometry(tuple(f.inputs for f in self.axes))

    @property
    def outputs(self) -> Geometry:
        return Geometry(tuple(f.outputs for f in self.axes))


def _framings(a: Axis) -> Iterator[Framing]:
    a = a.fitted().replace(stride=1) if a.out == 1 else a
    a = a.replace(inflation=1) if a.size == 1 else a
    a = a.replace(dilation=1) if a.kernel == 1 else a
    if a.kernel == 1:
        yield Framing.of(a, a.out)
        return
    for doublings in range(-1, 9):
        count = ceil_div(a.out * a.stride, math.ceil(a.span * 2**doublings))
        yield Framing.of(a, count)
        if count == 1:
            return


@functools.lru_cache(maxsize=256)
def cheapest_frames(p: Task) -> Frames:
    """Long frames overlap less. Short ones stay in cache, and make the kernel's spectra small."""
    filters = p.group_channels * p.features

    def cost(f: Frames) -> float:
        frames = p.known_batch * math.prod(f.counts)
        transforms = frames * (p.channels + p.features) + 2 * filters
        # The weights are set by hand, not fitted. Each line has a price of its own, and one of
        # more than 2**14 points leaves the cache.
        price = sum(24 / n + math.log2(n) / 8 + math.sqrt(n >> 14) / 2 for n in f.lengths if n > 1)
        price += 1 + (f.points > 2**18)
        return f.points * (transforms * price + frames * filters / 8)

    return min(map(Frames, itertools.product(*map(_framings, p.geometry.axes))), key=cost)
