"""Where the windows of a convolution lie."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax

from jaxconv._spec.axis import Axis
from jaxconv._spec.sizes import INDEX_LIMIT, Shape


def channels_last_numbers(rank: int) -> jax.lax.ConvDimensionNumbers:
    """Our layout in lax's words: `(N, *S, C)` for both images, and `(*K, C, O)` for the kernel."""
    image = (0, rank + 1, *range(1, rank + 1))
    return jax.lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)


def each_of_axes(name: str) -> "functools.cached_property[Shape]":
    """The property that gives a tuple of that attribute of each of its owner's `axes`."""
    return functools.cached_property(lambda g: tuple(getattr(axis, name) for axis in g.axes))


@dataclasses.dataclass(frozen=True)
class Geometry:
    """One `Axis` per spatial axis, whose properties it also gives as tuples."""

    axes: tuple[Axis, ...]

    size = each_of_axes("size")
    kernel = each_of_axes("kernel")
    stride = each_of_axes("stride")
    dilation = each_of_axes("dilation")
    inflation = each_of_axes("inflation")
    low = each_of_axes("low")
    span = each_of_axes("span")
    padded = each_of_axes("padded")
    out = each_of_axes("out")

    @property
    def padding(self) -> list[tuple[int, int]]:
        return [(axis.low, axis.high) for axis in self.axes]

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def pixels(self) -> int:
        return math.prod(self.size)

    @property
    def windows(self) -> int:
        return math.prod(self.out)

    @property
    def reach(self) -> int:
        """The positions of one example once it is padded, and before it is cropped."""
        return math.prod(a.size + max(a.low, 0) + max(a.high, 0) for a in self.axes)

    @property
    def unit_stride(self) -> bool:
        return all(a.stride == a.inflation == 1 for a in self.axes)

    @property
    def inflated(self) -> bool:
        return any(a.inflation > 1 for a in self.axes)

    def footprint(self, windows: Shape) -> Shape:
        """The extent of padded input under a box of adjacent windows."""
        return tuple(map(Axis.footprint, self.axes, windows))

    def map(self, change: Callable[[Axis], Axis]) -> "Geometry":
        return Geometry(tuple(map(change, self.axes)))

    def extended(self) -> "Geometry":
        return self if all(a.mode == "zeros" for a in self.axes) else self.map(Axis.extended)

    def unpadded(self) -> "Geometry":
        """The same windows over an image that already holds all its padding."""
        return self.map(lambda a: a.replace(size=a.padded, low=0, high=0, mode="zeros"))

    def mirrored(self) -> "Geometry":
        return self.map(Axis.mirrored)

    def on_one_window(self, taps: int) -> "Geometry":
        """With a first axis that holds just the `taps` values of one window."""
        return Geometry((Axis(taps, taps), *self.axes[1:]))

    def check(self) -> "Geometry":
        """Returns `self` if every axis has room for a window and every index fits."""
        for number, a in enumerate(self.axes):
            if a.padded < a.span:
                raise ValueError(
                    f"spatial axis {number} has no room for a window: size {a.size} with padding "
                    f"{a.low, a.high} gives {a.padded}, but kernel size {a.kernel} with dilation "
                    f"{a.dilation} needs at least {a.span}."
                )
            if a.size == 0 and a.mode != "zeros":
                raise ValueError(
                    f"padding_mode={a.mode!r} has nothing to repeat: spatial axis {number} "
                    "is empty. Use padding_mode='zeros'."
                )
        if self.reach >= INDEX_LIMIT:
            raise ValueError(
                f"size {self.size} with padding {self.padding} gives "
                f"{self.reach} positions per example, but there must be fewer than 2**31."
            )
        return self.check_copy(self.extended().pixels)

    def check_copy(self, padded: int, room: int = 2**22) -> "Geometry":
        """Returns `self` unless one channel's `padded` positions dwarf both it and its result."""
        if padded > 4 * max(self.pixels, self.windows) + room:
            raise ValueError(
                f"a window of {self.span} would pad an input of size {self.size} to {padded:,} "
                "values for each channel. Use a smaller window, or less padding."
            )
        return self
