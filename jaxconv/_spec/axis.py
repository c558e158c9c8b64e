"""Windows along one spatial axis."""

import dataclasses
from typing import Any

from jaxconv._spec.sizes import ceil_div


@dataclasses.dataclass(frozen=True)
class Axis:
    """Tap `t` of window `o` reads an input of `size` at `o * stride + t * dilation - low`.

    With `inflation`, which is lax's `lhs_dilation`, the input's elements lie that far apart.
    """

    size: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0
    mode: str = "zeros"
    inflation: int = 1

    def replace(self, **changes: Any) -> "Axis":
        return dataclasses.replace(self, **changes)

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def length(self) -> int:
        return max((self.size - 1) * self.inflation + 1, 0)

    @property
    def padded(self) -> int:
        return self.length + self.low + self.high

    @property
    def out(self) -> int:
        """The number of windows."""
        return (self.padded - self.span) // self.stride + 1

    @property
    def plain(self) -> bool:
        """Whether each window is just its own pixel."""
        return (self.kernel, self.stride, self.low, self.high) == (1, 1, 0, 0)

    def footprint(self, windows: int) -> int:
        """The length of padded input under adjacent windows."""
        return (windows - 1) * self.stride + self.span

    def fitted(self, windows: int | None = None) -> "Axis":
        """The axis with just enough high padding for `windows`, by default as many as it has."""
        return self.replace(high=self.footprint(windows or self.out) - self.length - self.low)

    def mirrored(self) -> "Axis":
        """The windows over the output that reach each input position, with the taps reversed.

        They are those of the input gradient. Stride and holes change places.
        """
        a = self.replace(size=self.out, stride=self.inflation, inflation=self.stride)
        return a.replace(low=self.span - 1 - self.low).fitted(self.size)

    def exchanged(self) -> "Axis":
        """The same reads with windows and taps exchanged, as the kernel gradient makes them."""
        a = self.replace(kernel=self.out, stride=self.dilation, dilation=self.stride)
        return a.fitted(self.kernel)

    def extended(self) -> "Axis":
        """The same windows over an input that already holds any padding other than zeros."""
        if self.mode == "zeros":
            return self
        size = self.size + max(self.low, 0) + max(self.high, 0)
        return self.replace(size=size, low=min(self.low, 0), high=min(self.high, 0), mode="zeros")

    @property
    def live_taps(self) -> range:
        """All taps but those at either end that read only padding."""
        first = ceil_div(self.low - (self.out - 1) * self.stride, self.dilation)
        stop = ceil_div(self.length + self.low, self.dilation)
        return range(max(first, 0), min(stop, self.kernel))

    def with_taps(self, taps: range) -> "Axis":
        low = self.low - taps.start * self.dilation
        high = self.high - (self.kernel - taps.stop) * self.dilation
        return self.replace(kernel=len(taps), low=low, high=high)
