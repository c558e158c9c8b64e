"""Overlapping tiles along one spatial axis, and the weights that blend them."""

import dataclasses
import math
from fractions import Fraction

import numpy as np

from jaxconv._spec.sizes import ceil_div

BLENDS = ("gaussian", "uniform", "crop")


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Tile `i` starts at `i * step`, but the last moves back to end with the axis."""

    size: int
    tile: int
    step: int

    @property
    def count(self) -> int:
        return 1 + ceil_div(self.last_start, self.step)

    @property
    def last_start(self) -> int:
        return max(self.size - self.tile, 0)

    @property
    def inside(self) -> int:
        """How much of a tile lies on the axis."""
        return min(self.tile, self.size)

    def of_result(self, tile: int, scale: Fraction) -> "Tiling":
        """Where the results lie, if each is `tile` long and has `scale` pixels for one of ours."""
        trimmed = math.ceil(self.tile * scale) - tile
        step = int(self.step * scale) if self.count > 1 else tile
        return Tiling(math.ceil(self.size * scale) - trimmed, tile, step)

    @property
    def first_regular(self) -> int:
        """The first tile that has all its neighbours before it."""
        return ceil_div(self.tile, self.step)

    @property
    def repeats(self) -> int:
        """How many tiles after `first_regular` have its weights."""
        return max(self.count - 2 * self.first_regular - 2, 0)

    def weights(self, blend: str) -> np.ndarray:
        """A row per tile, without the `repeats`. At each pixel, the tiles' weights sum to 1."""
        short = dataclasses.replace(self, size=self.size - self.repeats * self.step)
        starts = np.minimum(np.arange(short.count) * self.step, short.last_start)
        at = np.arange(self.inside)
        pixels = starts[:, None] + at
        if blend == "crop":
            # The deepest tile wins, and of two as deep the first.
            depth = np.minimum(at, self.tile - 1 - at)
            rank = depth * short.count + np.arange(short.count)[::-1, None]
            best = np.zeros(short.size, rank.dtype)
            np.maximum.at(best, pixels, rank)
            return (rank == best[pixels]).astype(np.float64)
        deviations = (at - (self.tile - 1) / 2) / (self.tile / 8)
        profile = np.exp(-(deviations**2) / 2) if blend == "gaussian" else np.ones(at.shape)
        raw = np.broadcast_to(profile, pixels.shape)
        return raw / np.bincount(pixels.ravel(), raw.ravel())[pixels]
