"""Where the windows of a convolution lie."""

import dataclasses
import math

import jax

INDEX_LIMIT = 2**31  # Indices are int32 on every platform.

Shape = tuple[int, ...]


def is_symbolic(size: int) -> bool:
    """Whether `size` is a dimension variable of `jax.export`."""
    return jax.export.is_symbolic_dim(size)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def spans(kernel: Shape, dilation: Shape) -> Shape:
    """The length that a window covers along each axis."""
    return tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation))


def channels_last_numbers(rank: int) -> jax.lax.ConvDimensionNumbers:
    """Our layout in lax's words: `(N, *S, C)` for both images, and `(*K, C, O)` for the kernel."""
    image = (0, rank + 1, *range(1, rank + 1))
    return jax.lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Windows over an input of spatial shape `size`. Each field has one entry per axis.

    Tap `t` of window `o` reads the input at `o * stride + t * dilation - low`.
    """

    size: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    low: Shape
    high: Shape
    modes: tuple[str, ...]

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def span(self) -> Shape:
        return spans(self.kernel, self.dilation)

    @property
    def padded(self) -> Shape:
        return tuple(n + lo + hi for n, lo, hi in zip(self.size, self.low, self.high))

    @property
    def out(self) -> Shape:
        """The number of windows along each axis."""
        return tuple((n - w) // s + 1 for n, w, s in zip(self.padded, self.span, self.stride))

    @property
    def unit_stride(self) -> bool:
        return all(s == 1 for s in self.stride)

    def footprint(self, windows: Shape) -> Shape:
        """The extent of padded input under a box of adjacent windows."""
        return tuple((n - 1) * s + w for n, s, w in zip(windows, self.stride, self.span))

    def check(self) -> "Geometry":
        """Returns `self` if every axis has room for a window and every index fits."""
        for axis, (n, padded, span) in enumerate(zip(self.size, self.padded, self.span)):
            padding = (self.low[axis], self.high[axis])
            if padded < span:
                raise ValueError(
                    f"spatial axis {axis} has no room for a window: size {n} with padding "
                    f"{padding} gives {padded}, but kernel size {self.kernel[axis]} with dilation "
                    f"{self.dilation[axis]} needs at least {span}."
                )
            if n == 0 and self.modes[axis] != "zeros":
                raise ValueError(
                    f"padding_mode={self.modes[axis]!r} has nothing to repeat: spatial axis {axis} "
                    "is empty. Use padding_mode='zeros'."
                )
        reach = [n + max(lo, 0) + max(hi, 0) for n, lo, hi in zip(self.size, self.low, self.high)]
        if math.prod(reach) >= INDEX_LIMIT:
            raise ValueError(
                f"size {self.size} with padding {list(zip(self.low, self.high))} gives "
                f"{math.prod(reach)} positions per example, but there must be fewer than 2**31."
            )
        return self

    def extended(self) -> "Geometry":
        """The same windows over an input that already holds all padding other than zeros."""
        rows = [
            (n, lo, hi)
            if mode == "zeros"
            else (n + max(lo, 0) + max(hi, 0), min(lo, 0), min(hi, 0))
            for n, lo, hi, mode in zip(self.size, self.low, self.high, self.modes)
        ]
        size, low, high = zip(*rows)
        modes = ("zeros",) * self.rank
        return dataclasses.replace(self, size=size, low=low, high=high, modes=modes)

    def reversed(self) -> "Geometry":
        """At stride 1, the windows over the output that reach each input position."""
        low = tuple(w - 1 - lo for w, lo in zip(self.span, self.low))
        high = tuple(w - 1 - hi for w, hi in zip(self.span, self.high))
        return dataclasses.replace(self, size=self.out, low=low, high=high)
