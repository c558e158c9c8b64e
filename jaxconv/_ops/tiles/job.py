"""What both loops over tiles share: where the tiles and their results lie, and one step."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arrays.loops import unravel
from jaxconv._ops.tiles import scales
from jaxconv._ops.tiles.batches import Tiles
from jaxconv._spec import Shape, dtypes


@dataclasses.dataclass(frozen=True)
class Result:
    """One of the arrays that the model returns."""

    tiles: Tiles
    like: jax.ShapeDtypeStruct  # What the model returns for a batch of tiles.
    blend: str

    def shape(self, batch: Shape) -> Shape:
        size = tuple(t.size for t in self.tiles.tilings)
        return self.tiles.axes.join(batch, size, self.tiles.channels(self.like))

    @property
    def dtype(self) -> np.dtype:
        returned = self.like.dtype
        is_kept = self.blend == "crop" or dtypes.kind(returned) >= dtypes.FLOAT
        return returned if is_kept else np.dtype(f"f{max(returned.itemsize, 4)}")

    @property
    def summed(self) -> np.dtype:
        """The type in which the tiles' shares are added."""
        return np.dtype("uint8") if self.dtype == np.bool_ else dtypes.widened(self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """The model `fn` over `count` tiles, which are numbered in row-major order."""

    fn: Any
    source: Tiles
    count: int
    results: list[Result]
    tree: Any  # How `fn` nests its results.

    @classmethod
    def of(cls, fn: Any, tiles: Tiles, scale: Any, blend: str, x: Any, examples: int) -> "Job":
        @functools.cache
        def traced(tile: Shape) -> tuple[list[Any], Any]:
            cell = tiles.axes.join((tiles.batch_size,), tile, tiles.channels(x))
            return jax.tree.flatten(jax.eval_shape(lambda x: fn(jnp.zeros_like(x, shape=cell)), x))

        def size(number: int, tile: Shape) -> Shape:
            return tiles.size_of_result(traced(tile)[0][number])

        likes, tree = traced(tiles.tile)
        if not likes:
            raise TypeError(f"fn must return at least one array, got {tree}.")
        lengths = [size(i, tiles.tile) for i in range(len(likes))]
        each_scale = [
            given or scales.infer(tiles.tile, lengths[i], functools.partial(size, i))
            for i, given in enumerate(scales.for_each(tree, scale, tiles.axes.rank))
        ]

        def placed(tiles: Tiles, number: int) -> list[Tiles]:
            axes = range(tiles.axes.rank), tiles.tilings, lengths[number], each_scale[number]
            return [dataclasses.replace(tiles, tilings=t) for t in zip(*map(scales.place, *axes))]

        # The tiles lie as close as the result that is trimmed the most needs them.
        source = functools.reduce(lambda tiles, i: placed(tiles, i)[0], range(len(likes)), tiles)
        results = [Result(placed(source, i)[1], like, blend) for i, like in enumerate(likes)]
        return cls(fn, source, examples * math.prod(source.counts), results, tree)

    def place(self, first: Array) -> list[Array]:
        """Where the batch lies that starts with tile `first`. Repeats fill the last batch."""
        n, counts = self.source.batch_size, self.source.counts
        numbers = jnp.minimum(first + jnp.arange(n, dtype=np.int32), self.count - 1)
        example, tile = jnp.divmod(numbers, math.prod(counts))
        place = example, *unravel(tile, counts)
        return [jnp.broadcast_to(jnp.asarray(i, np.int32), (n,)) for i in place]

    def shares(self, tiles: Array, first: Array) -> list[Array]:
        """What a batch of tiles adds to each result."""
        counted = first + jnp.arange(self.source.batch_size, dtype=np.int32) < self.count
        return [
            result.tiles.weigh(y.astype(result.summed), self.place(first), result.blend, counted)
            for result, y in zip(self.results, jax.tree.leaves(self.fn(tiles)))
        ]
