"""Overlapping tiles along one spatial axis, and the weights that blend them."""

import dataclasses
import math
from fractions import Fraction
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arrays.gather import take_runs
from jaxconv._spec import ceil_div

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
        at, starts = np.arange(self.inside, dtype=np.int32), self.start(numbers)[:, None]
        if blend == "crop":  # A pixel comes from the tile whose centre is nearest, or the first.
            before, after = (self.start(numbers + i)[:, None] - starts for i in (-1, 1))
            twice = jnp.asarray(2 * at[None] - (self.tile - 1))  # Twice the offset from the centre.
            return ((twice > before) | (starts == 0)) & ((twice <= after) | (after == 0))
        margin = ceil_div(self.tile, self.step)
        skipped = max(self.count - 2 * margin - 2, 0)
        short = dataclasses.replace(self, size=self.size - skipped * self.step)
        numbers = jnp.minimum(numbers, jnp.maximum(margin, numbers - skipped))
        deviations = (at - (self.tile - 1) / 2) / (self.tile / 8)
        profile = np.exp(-(deviations**2) / 2) if blend == "gaussian" else np.ones(at.shape)
        total = np.zeros((1, short.size))
        for start in np.minimum(np.arange(short.count) * self.step, short.last_start):
            total[:, start : start + self.inside] += profile
        sums = take_runs(jnp.asarray(total, dtype), 0 * numbers, short.start(numbers), self.inside)
        return profile[None].astype(dtype) / sums
