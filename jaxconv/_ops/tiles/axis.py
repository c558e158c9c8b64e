"""Overlapping tiles along one spatial axis, and the weights that blend them."""

import dataclasses
import math
from fractions import Fraction
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arrays.gather import take_runs
from jaxconv._spec.sizes import ceil_div

Blend = Literal["gaussian", "uniform", "crop"]


@dataclasses.dataclass(frozen=True)
class TiledAxis:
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

    def start(self, number: Array) -> Array:
        return jnp.minimum(number * self.step, self.last_start)

    def of_result(self, tile: int, scale: Fraction) -> "TiledAxis":
        """Where the results lie, if each is `tile` long and has `scale` pixels for one of ours."""
        trimmed = math.ceil(self.tile * scale) - tile
        step = int(self.step * scale) if self.count > 1 else tile
        return TiledAxis(math.ceil(self.size * scale) - trimmed, tile, step)

    def weights(self, numbers: Array, blend: str, dtype: np.dtype) -> Array:
        """A row of weights for each tile in `numbers`. At each pixel, all tiles' weights sum to 1.

        Tiles far from both ends have the same weights. So the sums are taken on a shorter axis
        that has only a few such tiles, and the program holds no constant as long as the input.
        """
        margin = ceil_div(self.tile, self.step)
        skipped = max(self.count - 2 * margin - 2, 0)
        short = dataclasses.replace(self, size=self.size - skipped * self.step)
        numbers = jnp.minimum(numbers, jnp.maximum(margin, numbers - skipped))
        starts = np.minimum(np.arange(short.count) * self.step, short.last_start)
        at = np.arange(self.inside)

        def under_tiles(values: np.ndarray) -> Array:
            row = jnp.zeros_like(numbers)
            return take_runs(jnp.asarray(values[None]), row, short.start(numbers), self.inside)

        if blend == "crop":
            # A pixel comes from the tile in which it lies deepest, or the first such.
            depth = np.minimum(at, self.tile - 1 - at)
            deepest, owner = np.full(short.size, -1), np.zeros(short.size, np.int32)
            for number, start in enumerate(starts):
                span = slice(start, start + self.inside)
                owner[span][depth > deepest[span]] = number
                deepest[span] = np.maximum(deepest[span], depth)
            return under_tiles(owner) == numbers[:, None]
        deviations = (at - (self.tile - 1) / 2) / (self.tile / 8)
        profile = np.exp(-(deviations**2) / 2) if blend == "gaussian" else np.ones(at.shape)
        total = np.zeros(short.size)
        for start in starts:
            total[start : start + self.inside] += profile
        return profile[None].astype(dtype) / under_tiles(total.astype(dtype))
