"""A row of results as a run of pixels times a banded matrix.

A window of few channels feeds too little arithmetic to pay for its copy. So `width` adjacent
windows along the last axis count as one, and each of them becomes a set of features:

    y[row, b] = sum(x[row * step + first + i] * band[i, b] for i in range(run))

`band[i, b]` is the tap with which window `b` reads pixel `i` of the run, and zero if it reads none.
Strides, dilation, groups and the holes of an upsampled input only change the band.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arrays.loops import positions
from jaxconv._spec import Axis, Geometry, Phases, Task, ceil_div


@dataclasses.dataclass(frozen=True)
class Runs:
    """The runs and the band of a forward pass or a kernel gradient."""

    task: Task

    @property
    def axis(self) -> Axis:
        return self.task.geometry.axes[-1]

    @property
    def width(self) -> int:
        """A wider row copies each pixel less often, but multiplies more zeros."""
        a, period = self.axis, Phases(self.axis).period
        features = 2 ** round(math.log2(32 * self.task.features * a.span / a.stride) / 2)
        return period * ceil_div(min(max(features, 16), 128), period * self.task.features)

    @property
    def wide(self) -> Task:
        """The layer whose windows are the runs, and whose kernel is the band."""
        p, a = self.task, self.axis
        first = ceil_div(-a.low, a.inflation)
        last = ((self.width - 1) * a.stride + a.span - 1 - a.low) // a.inflation
        step = self.width * a.stride // a.inflation
        runs = Axis(a.size, max(last - first + 1, 1), step, low=-first)
        g = Geometry((*p.geometry.axes[:-1], runs.fitted(ceil_div(a.out, self.width))))
        return p.replace(geometry=g, features=self.width * p.features, groups=1)

    def taps(self) -> Array:
        """For each place in the band, its index in the kernel's last three axes, or one too far."""
        p, a = self.task, self.axis
        shape = (self.wide.geometry.kernel[-1], p.channels, self.width, p.features)
        pixel, channel, window, feature = (positions(shape, axis) for axis in range(4))
        offset = pixel * a.inflation + a.low % a.inflation - window * a.stride
        tap, between = jnp.divmod(offset, a.dilation)
        group, channel = jnp.divmod(channel, p.group_channels)
        reads = (between == 0) & (tap >= 0) & (tap < a.kernel)
        index = (tap * p.group_channels + channel) * p.features + feature
        outside = a.kernel * p.group_channels * p.features
        index = jnp.where(reads & (group == feature // p.group_features), index, outside)
        return index.reshape(-1, self.width * p.features)

    def sum_diagonals(self, band: Array) -> Array:
        """For each weight of the kernel, the sum of its places in `band`."""
        p, a = self.task, self.axis
        # A tap's diagonal starts at the first window in which it meets a pixel. To find that,
        # windows and taps change places.
        phases = Phases(a.exchanged().replace(kernel=self.width, low=a.low % a.inflation))
        window, pixel = phases.first(np.arange(a.kernel)[:, None])
        step = phases.pixel_step * self.width + phases.tap_step
        later = np.arange(self.width // phases.tap_step) * step
        place = jnp.add(np.int32(pixel.clip(0) * self.width + window), np.int32(later[None]))
        run, groups = self.wide.geometry.kernel[-1], (p.groups, p.group_channels)
        band = band.reshape(-1, run, *groups, self.width, p.groups, p.group_features)
        band = jnp.diagonal(band, 0, 2, 5).transpose(0, 1, 3, 2, 5, 4)
        terms = band.reshape(len(band), run * self.width, -1).take(place, 1, mode="clip")
        return jnp.where((window < self.width)[None], terms.sum(2, band.dtype), 0)
