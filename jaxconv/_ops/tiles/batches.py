"""Cuts a batch of tiles from an array, and adds their weighted results to another."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays.padding import pad_zeros
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._ops.layout import Layout
from jaxconv._ops.tiles.axis import TiledAxis
from jaxconv._spec import dtypes
from jaxconv._spec.sizes import Shape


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
        numbers = lax.GatherDimensionNumbers(self._cell, (0,), self._indexed)
        tiles = lax.gather(x, self._starts(place), numbers, box, mode="promise_in_bounds")
        return self._pad(tiles, 1)

    def reader(self, x: Array) -> Callable[[Sequence[Array]], Array]:
        """`read` for a loop, in which the time to read a 16-bit tile must not depend on `x`'s size.

        The values come from the bits of `x`, and the derivative from a float32 copy. That copy is
        only made for a gradient, which is then summed in float32 too.
        """
        if not dtypes.is_narrow_float(x.dtype):
            return functools.partial(self.read, x)

        @jax.custom_jvp
        def read(wide: Array, bits: Array, place: Sequence[Array]) -> Array:
            return from_bits(self.read(bits, place), dtype)

        read.defjvps(lambda tangent, _, *a: self.read(tangent, a[2]).astype(dtype), None, None)
        dtype = x.dtype
        return functools.partial(read, x.astype(dtypes.FLOAT32), as_bits(lax.stop_gradient(x)))

    def add(self, total: Array, place: Sequence[Array], tiles: Array) -> Array:
        # Unlike a dynamic update's, a scatter's transpose touches only the tile.
        numbers = lax.ScatterDimensionNumbers(self._cell, (0,), self._indexed)
        return lax.scatter_add(total, self._starts(place), tiles, numbers, mode="promise_in_bounds")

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
    def _cell(self) -> Shape:
        return tuple(range(1, self.axes.rank + 2))

    @property
    def _indexed(self) -> Shape:
        first = self.axes.first_spatial_axis(self.axes.rank + 2)
        return (0, *range(first, first + self.axes.rank))

    def _starts(self, place: Sequence[Array]) -> Array:
        return jnp.stack([place[0], *map(TiledAxis.start, self.tilings, place[1:])], -1)

    def _pad(self, tiles: Array, sign: int) -> Array:
        amounts = [(0, sign * (t.tile - t.inside)) for t in self.tilings]
        return pad_zeros(tiles, amounts, self.axes.first_spatial_axis(tiles.ndim))
