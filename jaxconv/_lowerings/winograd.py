"""Winograd's minimal filtering at stride 1: up to four times fewer multiplications.

Tiles of the input and the kernel are transformed, multiplied point by point (one GEMM over
channels per point), and transformed back. Each transform is a single GEMM too. At most two axes
are tiled; the taps of any others join the channels, as in im2col.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv import _dtypes
from jaxconv._blocks import Block, Blocks, materialize, positions
from jaxconv._gather import take_pixels
from jaxconv._geometry import Shape, ceil_div
from jaxconv._lowerings import _cook_toom, _shared
from jaxconv._problem import Op, Problem


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    """y = A.T @ ((B @ tiles(x)) @ (G @ W))"""
    t = _tiling(p)
    weights = jnp.moveaxis(kernel, t.axes, range(len(t.axes))).reshape(t.taps, -1, p.features)
    weights = _transform(t.matrices.kernel, weights, p)

    def compute(block: Block) -> Array:
        points = _shared.einsum("pmk,pko->pmo", t.input_points(x, block), weights, p)
        return t.assemble(_transform(t.matrices.output.T, points, p), block)

    return schedule(p).blocks.map(compute, (p.features,), p.dtype)


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    return forward(dy, _shared.mirrored_kernel(kernel, p), p.mirrored())


def kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    """dW = G.T @ ((B @ tiles(x)).T @ (A @ tiles(dy)))"""
    t = _tiling(p)

    def part(block: Block) -> Array:
        points = _transform(t.matrices.output, t.output_tiles(dy, block), p)
        return _shared.einsum("pmk,pmo->pko", t.input_points(x, block), points, p)

    total = schedule(p).blocks.sum(part, (t.points, t.depth, p.features), p.accumulator)
    sizes = [p.geometry.kernel[axis] for axis in (*t.axes, *t.other_axes)]
    grad = _transform(t.matrices.kernel.T, total, p).reshape(*sizes, p.channels, p.features)
    return jnp.moveaxis(grad, range(len(t.axes)), t.axes)


def _transform(matrix: np.ndarray, a: Array, p: Problem) -> Array:
    rows = a.astype(p.accumulator).reshape(len(a), -1)
    result = jnp.matmul(matrix.astype(p.accumulator), rows, precision="highest")
    return result.reshape(len(matrix), *a.shape[1:])


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """Tiles of `outputs` positions per axis, 1 where an axis is not tiled.

    A tile's positions are a dilation apart, so `dilation` tiles interleave to fill one `period`.
    """

    p: Problem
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
    def matrices(self) -> _cook_toom.Transforms:
        kernel = self.p.geometry.kernel
        return _cook_toom.transforms([(self.outputs[axis], kernel[axis]) for axis in self.axes])

    def grid(self, size: Shape) -> Shape:
        """The tiles per axis that cover `(examples, *spatial)` output positions."""
        axes = zip(size[1:], self.period, self.interleaved)
        return (size[0], *(ceil_div(n, period) * d for n, period, d in axes))

    def _offsets(self, block: Block, tile: Shape, taps: Shape = ()) -> list[Array]:
        """Coordinates from the block's corner, over the axes `(*tile, *grid, *taps)`."""
        shape = (*tile, *self.grid(block.size), *taps)
        index = [positions(shape, axis) for axis in range(len(shape))]
        example, *tiles = index[len(tile) : len(tile) + len(block.size)]
        steps = dict(zip(self.axes, index)) | dict(
            zip(self.other_axes, index[len(tile) + len(block.size) :])
        )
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
            return take_pixels(x, at, _all((i >= 0) & (i < n) for i, n in zip(at[1:], g.size)))

        tiles = materialize(gather, self.p.on_cpu).reshape(self.points, -1, self.depth)
        return _transform(self.matrices.input, tiles, self.p)

    def output_tiles(self, dy: Array, block: Block) -> Array:
        """`(outputs, tiles, O)`, with zeros past the block and where another block counts."""
        tile = tuple(self.outputs[axis] for axis in self.axes)

        def gather() -> Array:
            offsets = self._offsets(block, tile)
            counted = _all(
                (i >= r) & (i < n) for i, r, n in zip(offsets, block.repeated, block.size)
            )
            return take_pixels(dy, [i + start for i, start in zip(offsets, block.start)], counted)

        return materialize(gather, self.p.on_cpu).reshape(math.prod(tile), -1, self.p.features)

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

        return materialize(gather, self.p.on_cpu)

    def cost(self) -> float:
        """An estimate, in multiply-adds of a large GEMM."""
        p = self.p
        tiles = math.prod(self.grid((p.known_batch, *p.geometry.out)))
        transforms = self.depth * (2 * _COPY + self.points) + p.features * (
            _COPY + math.prod(self.outputs)
        )
        weights = self.depth * p.features
        return self.points * (tiles * (_SMALL_GEMM * weights + transforms) + _KERNEL * weights)


_COPY = 14  # to copy one element
_SMALL_GEMM = 1.3  # one multiply-add in a batch of small GEMMs
_KERNEL = 80  # to make one element of the transformed kernel, in memory that is new to the call


def _all(conditions: Iterable[Array]) -> Array:
    return functools.reduce(operator.and_, conditions)


def _tiling(p: Problem) -> _Tiling:
    """The cheapest tiling of the last two axes that can be tiled."""
    kernel = p.geometry.kernel
    axes = [axis for axis, k in enumerate(kernel) if 1 < k < _cook_toom.MAX_TILE][-2:]
    choices = [
        range(1, _cook_toom.MAX_TILE + 2 - k) if axis in axes else [1]
        for axis, k in enumerate(kernel)
    ]
    tilings = (_Tiling(p, outputs) for outputs in itertools.product(*choices) if max(outputs) > 1)
    return min(tilings, key=_Tiling.cost)


def saving(p: Problem) -> float:
    """How many times faster than im2col this lowering is estimated to be."""
    p = p.mirrored() if p.op is Op.INPUT_GRAD else p
    columns = p.known_batch * math.prod(p.geometry.out) * p.geometry.taps * p.channels
    return columns * (p.features + _COPY) / _tiling(p).cost()


def schedule(p: Problem) -> _shared.Schedule:
    if p.op is Op.INPUT_GRAD:
        return schedule(p.mirrored())
    t, out = _tiling(p), p.geometry.out
    tile_bytes = t.points * max(t.depth, p.features) * p.accumulator.itemsize
    periods = tuple(map(ceil_div, out, t.period))
    weights = t.points * t.depth * p.features
    fitted = _shared.fit(p, periods, tile_bytes * math.prod(t.interleaved), weights)
    examples, *size = fitted.blocks.size
    size = [min(count * period, n) for count, period, n in zip(size, t.period, out)]
    blocks = Blocks((p.batch, *out), (examples, *size))
    tiles = math.prod(t.grid(blocks.size))
    gemm = (t.depth, tiles) if p.op is Op.KERNEL_GRAD else (tiles, t.depth)
    return _shared.Schedule(blocks, fitted.workspace, (t.points, *gemm, p.features))


def obstacle(p: Problem) -> str | None:
    g = p.geometry
    if not g.unit_stride or p.groups != 1:
        return f"it needs stride 1 and one group, got stride={g.stride} and groups={p.groups}"
    if not any(1 < k < _cook_toom.MAX_TILE for k in g.kernel):
        return f"it needs an axis of 2 to {_cook_toom.MAX_TILE - 1} taps, got {g.kernel}"
    if _dtypes.kind(p.operand_dtype) < _dtypes.FLOAT:
        return f"its transforms round, so it cannot be exact in {p.operand_dtype}"
    return None
