"""Cuts a batch of tiles from an array, and adds their weighted results to another."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays.padding import pad_zeros
from jaxconv._ops.layout import Layout
from jaxconv._ops.tiles.axis import TiledAxis
from jaxconv._primitive import narrow
from jaxconv._spec import Shape, dtypes

# The sums of a result. Those of a 16-bit result are float32, and come with 16-bit zeros that are
# added at the end. Both then have the same cotangent, so the gradient reads the smaller.
Total = tuple[Array, ...]


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The tiles of arrays that have one batch axis.

    A `place` locates a batch of tiles: an array of their examples, and then one array for each
    spatial axis with their numbers along it.
    """

    axes: Layout
    tilings: tuple[TiledAxis, ...]
    batch_size: int

    @property
    def counts(self) -> Shape:
        return tuple(t.count for t in self.tilings)

    @property
    def tile(self) -> Shape:
        return tuple(t.tile for t in self.tilings)

    def channels(self, a: Array | jax.ShapeDtypeStruct) -> int:
        return self.axes.split("x", a.shape)[2]

    def read(self, x: Array, place: Sequence[Array]) -> Array:
        box = self.axes.join((1,), tuple(t.inside for t in self.tilings), self.channels(x))
        numbers = lax.GatherDimensionNumbers(*self._numbers)
        tiles = lax.gather(x, self._starts(place), numbers, box, mode="promise_in_bounds")
        return self._pad(tiles, 1)

    def reader(self, x: Array) -> narrow.Read:
        return narrow.reader(lambda a: functools.partial(self.read, a), x, by_bits=True)

    def add(self, total: Total, place: Sequence[Array], tiles: Array) -> Total:
        def cut(place: Any, ct: Array, _: Array) -> list[Array]:
            return [ct, self._pad(self.reader(ct)(place), -1).astype(dtypes.FLOAT32)]

        sums, *zeros = total
        if zeros:
            *zeros, tiles = narrow.transposed_as(cut, jnp.stack(place), *zeros, tiles)
        # Unlike a dynamic update's, a scatter's transpose touches only the tile.
        at, numbers = self._starts(place), lax.ScatterDimensionNumbers(*self._numbers)
        return lax.scatter_add(sums, at, tiles, numbers, mode="promise_in_bounds"), *zeros

    def weigh(self, tiles: Array, place: Sequence[Array], blend: str, counted: Array) -> Array:
        """The share of each tile in the result. Tiles that are not `counted` have none."""
        tiles, first = self._pad(tiles, -1), self.axes.first_spatial_axis(tiles.ndim)
        dtype = tiles.real.dtype
        keep, scale = lax.expand_dims(counted, range(1, tiles.ndim)), []
        for axis, (t, i) in enumerate(zip(self.tilings, place[1:]), first):
            weights = t.weights(i, blend, dtype)
            weights = lax.expand_dims(weights, sorted({*range(1, tiles.ndim)} - {axis}))
            if blend == "crop":
                keep &= weights
            else:
                scale.append(weights.astype(tiles.dtype))
        # Selecting, not multiplying by zero, keeps a NaN in a cropped margin out of the result.
        return jnp.where(keep, math.prod(scale, start=tiles), jnp.zeros((), tiles.dtype))

    def size_of_result(self, like: Any) -> Shape:
        """The spatial shape of an array that `fn` returns for a batch of tiles."""
        if like.ndim != self.axes.rank + 2 or like.shape[0] != self.batch_size:
            raise ValueError(
                "fn must keep the axis of tiles, the spatial axes and a channel axis, as in shape "
                f"{self.axes.join((self.batch_size,), self.tile, 1)}, but returned {like.shape}."
            )
        return self.axes.split("fn's result", like.shape)[1]

    @property
    def _numbers(self) -> tuple[Shape, Shape, Shape]:
        first, rank = self.axes.first_spatial_axis(self.axes.rank + 2), self.axes.rank
        return tuple(range(1, rank + 2)), (0,), (0, *range(first, first + rank))

    def _starts(self, place: Sequence[Array]) -> Array:
        return jnp.stack([place[0], *map(TiledAxis.start, self.tilings, place[1:])], -1)

    def _pad(self, tiles: Array, sign: int) -> Array:
        amounts = [(0, sign * (t.tile - t.inside)) for t in self.tilings]
        return pad_zeros(tiles, amounts, self.axes.first_spatial_axis(tiles.ndim))
