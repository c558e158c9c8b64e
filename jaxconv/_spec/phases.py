"""Which taps meet pixels, where the input has holes.

Tap `t` of window `o` meets pixel `i` if `o * stride + t * dilation - low == i * inflation`. Windows
that lie one `period` apart meet pixels with the same taps, and make up a phase. A strided input
gradient has this form too, by `Axis.mirrored`.
"""

import dataclasses
import math
from typing import Any

from jaxconv._spec.axis import Axis


@dataclasses.dataclass(frozen=True)
class Phases:
    axis: Axis

    @property
    def period(self) -> int:
        return self.axis.inflation // math.gcd(self.axis.inflation, self.axis.stride)

    @property
    def tap_step(self) -> int:
        """From one tap that meets a pixel to the next."""
        return self.axis.inflation // math.gcd(self.axis.inflation, self.axis.dilation)

    @property
    def pixel_step(self) -> int:
        """How far apart the pixels lie that those two taps meet."""
        return self.tap_step * self.axis.dilation // self.axis.inflation

    def first(self, window: Any) -> tuple[Any, Any]:
        """The first tap of `window` that meets a pixel, and that pixel. It may be a NumPy array.

        If the window has only holes under it, the tap is one past the kernel's end or further.
        """
        a, step = self.axis, self.tap_step
        common, start = a.inflation // step, window * a.stride - a.low
        tap = -start // common % step * pow(a.dilation // common, -1, step) % step
        return tap + a.kernel * (start % common > 0), (start + tap * a.dilation) // a.inflation

    def taps(self, window: int) -> range:
        """The taps of `window` that meet pixels."""
        return range(self.first(window)[0], self.axis.kernel, self.tap_step)
