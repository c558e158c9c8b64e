"""Loops over blocks of positions, which bound the memory that an operation holds."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.loops import Index, plus, positions, read, repeat, times, unravel, write
from jaxconv._spec import Shape, ceil_div, is_symbolic


@dataclasses.dataclass(frozen=True)
class Block:
    """A box of positions. On each axis, its first `repeated` positions are in another block too."""

    start: Sequence[Index]
    size: Shape
    repeated: Sequence[Index] = ()

    @classmethod
    def whole(cls, grid: Shape) -> "Block":
        return cls([0] * len(grid), grid)

    def among(self, j: int) -> "Block":
        """The `j`th of the blocks whose places this one holds as vectors."""
        start, repeated = (
            [a if isinstance(a, int) else lax.index_in_dim(a, j, 0, False) for a in each]
            for each in (self.start, self.repeated)
        )
        return Block(start, self.size, repeated)

    def read(self, a: Array) -> Array:
        return read(a, self.start, self.size)

    def coordinates(self, trailing: Shape = ()) -> list[Array]:
        """One index array per axis, broadcastable over `(*size, *trailing)`."""
        shape = (*self.size, *trailing)
        return [plus(positions(shape, axis), i) for axis, i in enumerate(self.start)]

    def zero_repeats(self, a: Array, first_axis: int = 0) -> Array:
        """`a`, zeroed where a sum over blocks has already counted it."""
        for axis, repeated in enumerate(self.repeated, first_axis):
            if not isinstance(repeated, int):
                a = jnp.where(positions(a.shape, axis) >= repeated, a, jnp.zeros((), a.dtype))
        return a


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Equal boxes that cover a grid of positions `(batch, *spatial)`.

    Where the size does not divide an axis, the last box moves back to overlap its neighbour, so
    one loop body serves all boxes and a prime length gets boxes as good as any other.
    """

    grid: Shape
    size: Shape

    @classmethod
    def of_at_most(cls, limit: int, grid: Shape) -> "Blocks":
        """Large blocks of `limit` positions or fewer, each contiguous in memory."""
        size = []
        for n in reversed(grid):
            if is_symbolic(n):
                size.append(n)
                continue
            fewest = ceil_div(n, max(limit, 1))
            # A few more blocks are cheaper than masking an overlap.
            counts = range(fewest, min(fewest * 4 // 3, fewest + 64) + 1)
            exact = (count for count in counts if n % count == 0)
            size.append(ceil_div(n, next(exact, fewest)))
            limit //= n
        return cls(grid, tuple(reversed(size)))

    @property
    def counts(self) -> Shape:
        return tuple(1 if n == b else ceil_div(n, b) for n, b in zip(self.grid, self.size))

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def block(self, number: Index) -> Block:
        place = zip(unravel(number, self.counts), self.size, self.counts)
        start = [times(i, b) if count > 1 else 0 for i, b, count in place]
        repeated = [
            jnp.maximum(i - (n - b), 0) if n != b and n % b else 0
            for i, n, b in zip(start, self.grid, self.size)
        ]
        start = [i if isinstance(r, int) else i - r for i, r in zip(start, repeated)]
        return Block(start, self.size, repeated)

    def map(self, compute: Callable[[Block], Array], cell: Shape, dtype: np.dtype) -> Array:
        """The array of shape `(*grid, *cell)` whose boxes are `compute(block)`."""

        def box(block: Block) -> Array:
            return compute(block).astype(dtype).reshape(*self.size, *cell)

        if self.count == 1:
            return box(self.block(0))
        zeros = jnp.zeros((*self.grid, *cell), dtype)
        return self.fold(lambda block, result: write(result, block.start, box(block)), zeros)

    def sum(self, compute: Callable[[Block], Array], shape: Shape, dtype: np.dtype) -> Array:
        if self.count == 1:
            return compute(self.block(0))
        return self.fold(lambda block, total: total + compute(block), jnp.zeros(shape, dtype))

    def fold(self, step: Callable[[Block, Any], Any], initial: Any) -> Any:
        if self.count == 1:
            return step(self.block(0), initial)
        return repeat(self.count, lambda i, carry: step(self.block(i), carry), initial)
