"""Loops in bounded memory and bounded program size: over blocks of positions, and over taps."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._geometry import Shape, ceil_div, is_symbolic

Index = Any  # A Python int where it is known while tracing, else an int32 array.

_UNROLL = 72  # The most terms in one fused sum: 7x7 taps fit, and 3x3 taps of 8 channels.


def positions(shape: Shape, axis: int) -> Array:
    """`arange` along one axis of `shape`, broadcastable over the others."""
    sizes = [1] * len(shape)
    sizes[axis] = shape[axis]
    return lax.broadcasted_iota(np.int32, sizes, axis)


def unravel(index: Index, shape: Shape) -> list[Index]:
    """Row-major coordinates of `index`. Axes of size 1 get a static 0."""
    coordinates: list[Index] = []
    for n in reversed(shape):
        if n == 1:
            coordinates.append(0)
        elif isinstance(index, int):
            coordinates.append(index % n)
            index //= n
        else:
            coordinates.append(lax.rem(index, np.int32(n)))
            index = lax.div(index, np.int32(n))
    return coordinates[::-1]


def _starts(start: Sequence[Index], ndim: int) -> list[Array]:
    return [jnp.asarray(i, np.int32) for i in (*start, *[0] * (ndim - len(start)))]


def read(a: Array, start: Sequence[Index], size: Shape) -> Array:
    """A box of the leading axes of `a`."""
    size = (*size, *a.shape[len(size) :])
    if all(isinstance(i, int) for i in start):
        start = (*start, *[0] * (a.ndim - len(start)))
        return lax.slice(a, start, [i + n for i, n in zip(start, size)])
    return lax.dynamic_slice(a, _starts(start, a.ndim), size, allow_negative_indices=False)


def write(a: Array, start: Sequence[Index], box: Array) -> Array:
    if box.shape == a.shape:
        return box
    return lax.dynamic_update_slice(a, box, _starts(start, a.ndim), allow_negative_indices=False)


def repeat(count: int, step: Callable[[Array, Any], Any], initial: Any) -> Any:
    return lax.fori_loop(0, count, lambda i, carry: step(i.astype(np.int32), carry), initial)


def sum_terms(count: int, term: Callable[[Index], Array]) -> Array:
    """`term(0) + ... + term(count - 1)`, in a program whose size is bounded."""

    def run(first: Index, length: int) -> Array:
        return functools.reduce(lax.add, (term(first + i) for i in range(length)))

    if count <= _UNROLL:
        return run(0, count)
    chunk = 16
    head = (count - 1) % chunk + 1
    # The first terms come first, so that whatever they cache is made outside the loop.
    first = run(0, head)
    return repeat(
        (count - head) // chunk, lambda i, total: total + run(head + i * chunk, chunk), first
    )


def materialize(compute: Callable[[], Array], cpu: bool) -> Array:
    """`compute()`, as a loop of its own on CPU, with exactly its result's shape."""
    if not cpu:
        return compute()
    # XLA fuses a following reshape into a gather, then divides every index to undo it, which
    # stops vectorisation and makes the copy three times slower. Nothing is fused across a
    # conditional. A barrier alone would do, but JAX 0.10 drops it before fusion.
    traced = jax.jit(compute)
    like = traced.eval_shape()
    always = lax.optimization_barrier(True)
    return lax.cond(always, traced, lambda: jnp.zeros_like(like))


@dataclasses.dataclass(frozen=True)
class Block:
    """A box of positions. On each axis, its first `repeated` slices are in another block too."""

    start: Sequence[Index]
    size: Shape
    repeated: Sequence[Index] = ()

    def read(self, a: Array) -> Array:
        return read(a, self.start, self.size)

    def coordinates(self, trailing: Shape = ()) -> list[Array]:
        """One index array per axis, broadcastable over `(*size, *trailing)`."""
        shape = (*self.size, *trailing)
        return [positions(shape, axis) + i for axis, i in enumerate(self.start)]

    def fresh(self, a: Array, first_axis: int = 0) -> Array:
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
    def whole(cls, grid: Shape) -> "Blocks":
        return cls(grid, grid)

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
            exact = (
                count
                for count in range(fewest, min(fewest * 4 // 3, fewest + 64) + 1)
                if n % count == 0
            )
            size.append(ceil_div(n, next(exact, fewest)))
            limit //= n
        return cls(grid, tuple(reversed(size)))

    @property
    def counts(self) -> Shape:
        return tuple(1 if n == b else ceil_div(n, b) for n, b in zip(self.grid, self.size))

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, number: Index) -> Block:
        start = [
            0 if isinstance(i, int) else i * b
            for i, b in zip(unravel(number, self.counts), self.size)
        ]
        repeated = [
            jnp.maximum(i - (n - b), 0) if n != b and n % b else 0
            for i, n, b in zip(start, self.grid, self.size)
        ]
        return Block([i - r for i, r in zip(start, repeated)], self.size, repeated)

    def map(self, compute: Callable[[Block], Array], cell: Shape, dtype: np.dtype) -> Array:
        """The array of shape `(*grid, *cell)` whose boxes are `compute(block)`."""

        def box(block: Block) -> Array:
            return compute(block).astype(dtype).reshape(*self.size, *cell)

        return self.fold(
            lambda block, result: write(result, block.start, box(block)),
            jnp.zeros((*self.grid, *cell), dtype),
        )

    def sum(self, compute: Callable[[Block], Array], shape: Shape, dtype: np.dtype) -> Array:
        return self.fold(lambda block, total: total + compute(block), jnp.zeros(shape, dtype))

    def fold(self, step: Callable[[Block, Any], Any], initial: Any) -> Any:
        if self.count == 1:
            return step(self[0], initial)
        return repeat(self.count, lambda i, carry: step(self[i], carry), initial)
