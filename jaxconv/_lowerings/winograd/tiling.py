"""Tiles of an image: their size, and how they are gathered, transformed and put together."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Block
from jaxconv._arrays.gather import take_pixels
from jaxconv._arrays.loops import materialize, positions
from jaxconv._lowerings.winograd import cook_toom
from jaxconv._spec import Shape, Task


def transform(matrix: np.ndarray, a: Array, p: Task) -> Array:
    rows = a.astype(p.accumulator).reshape(len(a), -1)
    result = jnp.matmul(matrix.astype(p.accumulator), rows, precision="highest")
    return result.reshape(len(matrix), *a.shape[1:])


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Tiles of `outputs` positions per axis, 1 where an axis is not tiled.

    A tile's positions are a dilation apart, so `dilation` tiles interleave to fill one `period`.
    """

    p: Task
    outputs: Shape

    @property
    def axes(self) -> list[int]:
        return [axis for axis, m in enumerate(self.outputs) if m > 1]

    @property
    def other_axes(self) -> list[int]:
        return [axis for axis, m in enumerate(self.outputs) if m == 1]

    @property
    def taps(self) -> int:
        return math.prod(self.p.geometry.kernel[axis] for axis in self.axes)

    @property
    def inputs(self) -> Shape:
        return tuple(self.outputs[axis] + self.p.geometry.kernel[axis] - 1 for axis in self.axes)

    @property
    def points(self) -> int:
        return math.prod(self.inputs)

    @property
    def depth(self) -> int:
        return self.p.geometry.taps // self.taps * self.p.channels

    @property
    def interleaved(self) -> Shape:
        return tuple(d if m > 1 else 1 for m, d in zip(self.outputs, self.p.geometry.dilation))

    @property
    def period(self) -> Shape:
        return tuple(m * d for m, d in zip(self.outputs, self.interleaved))

    @property
    def matrices(self) -> cook_toom.Transforms:
        kernel = self.p.geometry.kernel
        return cook_toom.transforms([(self.outputs[axis], kernel[axis]) for axis in self.axes])

    def grid(self, size: Shape) -> Shape:
        """The tiles per axis that cover `(examples, *spatial)` output positions."""
        axes = zip(size[1:], self.period, self.interleaved)
        return (size[0], *(n // period * d + min(n % period, d) for n, period, d in axes))

    def _offsets(self, block: Block, tile: Shape, taps: Shape = ()) -> list[Array]:
        """Coordinates from the block's corner, over the axes `(*tile, *grid, *taps)`."""
        shape = (*tile, *self.grid(block.size), *taps)
        index = [positions(shape, axis) for axis in range(len(shape))]
        (example, *tiles), untiled = index[len(tile) :], len(tile) + len(block.size)
        steps = dict(zip(self.axes, index)) | dict(zip(self.other_axes, index[untiled:]))
        offsets = [example]
        for axis, (i, period, d) in enumerate(zip(tiles, self.period, self.interleaved)):
            corner = lax.div(i, np.int32(d)) * period + lax.rem(i, np.int32(d))
            offsets.append(corner + steps.get(axis, 0) * self.p.geometry.dilation[axis])
        return offsets

    def input_points(self, x: Array, block: Block) -> Array:
        """`B @ tiles(x)`: `(points, tiles, depth)`."""
        g = self.p.geometry

        def gather() -> Array:
            offsets = self._offsets(block, self.inputs, tuple(g.kernel[a] for a in self.other_axes))
            at = [i + start - lo for i, start, lo in zip(offsets, block.start, (0, *g.low))]
            return take_pixels(x, at, _within(at[1:], [0] * g.rank, g.size))

        tiles = materialize(gather, self.p.target).reshape(self.points, -1, self.depth)
        return transform(self.matrices.input, tiles, self.p)

    def output_tiles(self, dy: Array, block: Block) -> Array:
        """`(outputs, tiles, O)`, with zeros past the block and where another block counts."""
        tile = tuple(self.outputs[axis] for axis in self.axes)

        def gather() -> Array:
            offsets = self._offsets(block, tile)
            counted = _within(offsets, block.repeated, block.size)
            return take_pixels(dy, [i + start for i, start in zip(offsets, block.start)], counted)

        return materialize(gather, self.p.target).reshape(math.prod(tile), -1, self.p.features)

    def assemble(self, tiles: Array, block: Block) -> Array:
        """The inverse of `output_tiles`."""

        def gather() -> Array:
            within, at = jnp.zeros((), np.int32), [positions(block.size, 0)]
            for axis, (m, d) in enumerate(zip(self.outputs, self.interleaved), 1):
                i = positions(block.size, axis)
                step = lax.div(i, np.int32(d))
                within = within * m + lax.rem(step, np.int32(m))
                at.append(lax.div(step, np.int32(m)) * d + lax.rem(i, np.int32(d)))
            shaped = tiles.reshape(len(tiles), *self.grid(block.size), self.p.features)
            return take_pixels(shaped, [within, *at], None)

        return materialize(gather, self.p.target)

    def cost(self) -> float:
        """An estimate, in multiply-adds of a large GEMM."""
        p = self.p
        tiles = math.prod(self.grid((p.known_batch, *p.geometry.out)))
        transforms = self.depth * (2 * _COPY + self.points) + p.features * (
            _COPY + math.prod(self.outputs)
        )
        weights = self.depth * p.features
        return self.points * (tiles * (_SMALL_GEMM * weights + transforms) + _KERNEL * weights)


# These are set by hand, not fitted: they only choose the tile.
_COPY = 14  # to copy one element
_SMALL_GEMM = 1.3  # one multiply-add in a batch of small GEMMs
_KERNEL = 80  # to make one element of the transformed kernel, in memory that is new to the call


def _within(at: list[Array], starts: Iterable[Any], stops: Shape) -> Array:
    inside = ((i >= start) & (i < stop) for i, start, stop in zip(at, starts, stops))
    return functools.reduce(operator.and_, inside)


def cheapest_tiling(p: Task) -> Tiling:
    """The cheapest tiling of the last two axes that can be tiled."""
    kernel = p.geometry.kernel
    axes = [axis for axis, k in enumerate(kernel) if 1 < k < cook_toom.MAX_TILE][-2:]
    choices = [
        range(1, cook_toom.MAX_TILE + 2 - k) if axis in axes else [1]
        for axis, k in enumerate(kernel)
    ]
    tilings = (Tiling(p, outputs) for outputs in itertools.product(*choices) if max(outputs) > 1)
    return min(tilings, key=Tiling.cost)
