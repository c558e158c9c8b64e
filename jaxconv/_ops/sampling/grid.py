"""Channels-first images, read at the points of a grid that runs from -1 to 1."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.loops import materialize
from jaxconv._ops.programs import compiled
from jaxconv._ops.sampling.sampler import FAR, Sampler, in_blocks, store
from jaxconv._primitive import narrow, windowed
from jaxconv._spec import Axis, Geometry, Shape, Target, dtypes


@compiled(0)
def sampled(method: "Method", x: Array, grid: Array) -> Array:
    """From `(N, C, *size)` and `(N, *out, rank)` to `(N, C, *out)`."""
    cell = windowed.Cell((x.shape[1], *grid.shape[1:-1]), x.dtype)
    if 0 in (*x.shape, *grid.shape):
        return jnp.zeros((x.shape[0], *cell.shape), x.dtype)
    # It needs no slices: it holds only each image and each gradient once more, channels last.
    return windowed.run(
        "sampling", method.forward, Geometry(()), "bbb", cell, x, grid, vjp=method.vjp
    )


@dataclasses.dataclass(frozen=True)
class Method:
    """The programs for one set of PyTorch's options."""

    mode: str
    padding_mode: str
    align_corners: bool

    def forward(self, target: Target, _: Geometry, x: Array, grid: Array) -> list[Array]:
        sampler, points, blocks = self._parts(target, x, grid, 1)

        def values(block: Block) -> Array:
            at = self._places(sampler, _widened(block, points))
            return sampler.read(_corners(sampler, grid, block, at), at)

        return [_planes(in_blocks(blocks, values, x.shape[1], x.dtype), grid.shape[:-1])]

    def vjp(self, target: Target, _: Geometry, x: Array, grid: Array, dy: Array) -> list[Array]:
        (sampler, points, blocks), dy = self._parts(target, x, grid, 4), _rows(dy)

        def step(block: Block, grads: Any) -> Any:
            (dx, dpoints), (rows, wide) = grads, (_widened(block, a) for a in (dy, points))
            at, to_points = jax.vjp(functools.partial(self._places, sampler), wide)
            dx, slopes = sampler.pull_back(block, _corners(sampler, grid, block, at), at, rows, dx)
            return dx, store(dpoints, block.start, to_points(slopes)[0].astype(grid.dtype))

        zeros = jnp.zeros_like(sampler.rows, sampler.dtype), jnp.zeros_like(points)
        dx, dpoints = blocks.fold(step, zeros)
        return [_planes(dx, (x.shape[0], *x.shape[2:])), dpoints.reshape(grid.shape)]

    def _parts(
        self, target: Target, x: Array, grid: Array, copies: int
    ) -> tuple[Sampler, Array, Blocks]:
        """The sampler, all points in one list, and blocks that hold `copies` of their samples."""
        dtype, points = dtypes.widened(x.dtype), grid.reshape(-1, grid.shape[-1])
        sides = {"nearest": 1, "bilinear": 2, "bicubic": 4}[self.mode]
        axes = [Axis(n, 1) for n in x.shape[2:]]
        if sides == 4 and self.padding_mode != "zeros":  # It pads each pixel, and not the point.
            mirror = "reflect" if self.align_corners else "symmetric"
            mode = "replicate" if self.padding_mode == "border" else mirror
            axes = [a.replace(low=FAR + 2, high=FAR + 3 - a.size, mode=mode) for a in axes]
        size = (copies * x.shape[1] + 4 * sides ** len(axes)) * dtype.itemsize
        room = target.workspace[1] // target.copies_per_device
        blocks = Blocks.of_at_most(room // size, points.shape[:1])
        return Sampler(_rows(x), axes, 1, sides, dtype, target), points, blocks

    def _places(self, sampler: Sampler, points: Array) -> list[Array]:
        """Along each axis, where the points lie in pixels."""

        def place(axis: int, n: int, points: Array) -> Array:
            edge, point = 0 if self.align_corners else 0.5, points[:, -1 - axis]
            span = n - 1 + 2 * edge
            at = (point + 1) * (span / 2) - edge
            if self.mode == "bicubic":
                return at
            if self.padding_mode == "reflection" and span:
                at = abs(at + edge - 2 * span * jnp.round((at + edge) / (2 * span))) - edge
            if self.padding_mode != "zeros":  # As in PyTorch, the edge has no slope, and NaN is 0.
                at = jnp.where(at > 0, jnp.where(at < n - 1, at, n - 1), 0)
            elif self.mode == "nearest" or points.shape[1] == 3:  # These skip a NaN in PyTorch.
                at = jnp.where(jnp.isnan(at), FAR, at)
            return jnp.round(at) if self.mode == "nearest" else at

        each = (functools.partial(place, i, a.size) for i, a in enumerate(sampler.axes))
        return [materialize(f, sampler.target, points) for f in each]


def _widened(block: Block, a: Array) -> Array:
    """A block of `a`, with no float32 copy of the whole."""
    read = narrow.reader(lambda a: lambda start: Block(start, block.size).read(a), a, by_bits=True)
    return read(block.start).astype(dtypes.widened(a.dtype))


def _corners(sampler: Sampler, grid: Array, block: Block, at: list[Array]) -> Array:
    example = lax.div(block.coordinates()[0], np.int32(math.prod(grid.shape[1:-1])))
    return sampler.corners(example * math.prod(a.size for a in sampler.axes), [0] * len(at), at)


def _rows(planes: Array) -> Array:
    return planes.reshape(*planes.shape[:2], -1).swapaxes(1, 2).reshape(-1, planes.shape[1])


def _planes(rows: Array, shape: Shape) -> Array:
    """The inverse of `_rows`, where `shape` lacks the channels."""
    planes = rows.reshape(shape[0], -1, rows.shape[1]).swapaxes(1, 2)
    return planes.reshape(shape[0], rows.shape[1], *shape[1:])
