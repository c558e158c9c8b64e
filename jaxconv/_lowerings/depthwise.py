"""One input channel per group: each pass is one fused loop, with no GEMM and no columns.

The loop is vectorised over the channels. With a channel multiplier, the input's channels are first
repeated to match the output's, which keeps it long. A CPU gathers each tap's pixels, and an
accelerator slices them.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import partial_sums, shifts
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import take_pixels, take_rows
from jaxconv._arrays.loops import (
    UNROLL,
    Index,
    materialize,
    read,
    sum_terms,
)
from jaxconv._arrays.overlap_add import sum_over_windows
from jaxconv._arrays.schedule import Schedule, running_total_bytes, wide_bytes
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Op, Problem, Task


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    x, weights = _repeat_channels(x, p), _weights(kernel, p)
    y = materialize(lambda: _correlate(x, weights, p.geometry, p).astype(p.dtype), p.target)
    # Before a normalisation, XLA would skip the rounding and store twice the bytes.
    return lax.optimization_barrier(y) if p.target.fuses_slices and p.dtype != p.accumulator else y


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g, weights = p.geometry, _weights(kernel, p)
    dtype = p.dtype if p.group_features == 1 else p.accumulator

    def per_feature() -> Array:
        if p.target.fuses_slices and shifts.worth_placing(g):
            terms = (_weigh(shifts.place(dy, tap, g), weights, tap) for tap in range(g.taps))
            return functools.reduce(lax.add, terms).astype(dtype)
        if g.unit_stride and all(a.kernel <= a.out for a in g.axes):
            return _correlate(dy, weights[::-1], g.mirrored(), p).astype(dtype)
        return _spread(dy, weights, p).astype(dtype)

    dx = materialize(per_feature, p.target)
    return dx.reshape(*dx.shape[:-1], p.channels, p.group_features).sum(-1, dtype)


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    if not p.target.fuses_slices:
        return partial_sums.kernel_grad(_repeat_channels(x, p), dy, jnp.multiply, p, blocks)
    read_tap = shifts.tap_reader(x, p.geometry)

    def product(tap: Index) -> Array:
        return _repeat_channels(read_tap(tap), p).astype(p.accumulator) * dy.astype(p.accumulator)

    def sums(block: Block) -> Array:
        # XLA fuses the stack into this one reduction, so no product is stored. A reduction per tap
        # would read both images once per tap, and a variadic one would store every product.
        products = jnp.stack([product(block.start[0] + i) for i in range(*block.size)], -2)
        return products.sum(range(p.geometry.rank + 1), p.accumulator)

    return _taps_in_blocks(p).map(sums, (p.features,), p.accumulator)


def _taps_in_blocks(p: Task) -> Blocks:
    taps = p.geometry.taps
    return Blocks.of_at_most(UNROLL if taps <= UNROLL else UNROLL // 2, (taps,))


def _weights(kernel: Array, p: Task) -> Array:
    return kernel.reshape(-1, p.features).astype(p.accumulator)


def _repeat_channels(x: Array, p: Task) -> Array:
    if p.group_features == 1:
        return x
    return materialize(lambda: jnp.repeat(x, p.group_features, -1), p.target)


def _correlate(x: Array, weights: Array, g: Geometry, p: Task) -> Array:
    read_tap = shifts.fastest_tap_reader(x, g, p.target)
    return sum_terms(g.taps, lambda tap: _weigh(read_tap(tap), weights, tap), _taps_per_step(p))


def _weigh(pixels: Array, weights: Array, tap: Index) -> Array:
    pixels = pixels.astype(weights.dtype)
    return lax.mul(pixels, lax.broadcast_to_rank(read(weights, [tap], (1,)), pixels.ndim))


def _taps_per_step(p: Task) -> int:
    """A CPU keeps about a dozen weights in registers, so it adds a long sum a row at a time."""
    g = p.geometry
    if g.taps <= 16 or not p.target.cheap_loops:
        return UNROLL
    rows = (math.prod(g.kernel[axis:]) for axis in range(g.rank))
    return next((n for n in rows if 5 <= n <= 13), 10)


def _spread(dy: Array, weights: Array, p: Task) -> Array:
    """The transpose of `_correlate`. It visits only the taps that can reach a pixel."""
    g = p.geometry
    example, *pixels = Block.whole((p.batch, *g.size)).coordinates()

    def term(window: list[Array], tap: Index, covered: Array) -> Array:
        values = take_pixels(dy, [example, *window], covered).astype(p.accumulator)
        # Indexed per example, the weights are fused in, not stored as an image of their own.
        tap = jnp.broadcast_to(jnp.where(covered, tap, 0), values.shape[:-1])
        return values * take_rows(weights, tap)

    return sum_over_windows(g, g.out, [i + lo for i, lo in zip(pixels, g.low)], term)


def _schedule(p: Task) -> Schedule:
    """Only a CPU's kernel gradient has blocks of positions."""
    if p.target.fuses_slices:
        loops = p.geometry.taps > UNROLL and p.op is not Op.KERNEL_GRAD
        return Schedule.at_once(p, running_total_bytes(p, loops))
    repeated = p.group_features * wide_bytes(p, "x") if p.group_features > 1 else 0
    if p.op is Op.KERNEL_GRAD:
        return partial_sums.schedule(p).replace(copies=repeated)
    return Schedule.at_once(
        p, repeated + running_total_bytes(p, p.geometry.taps > _taps_per_step(p))
    )


def _obstacle(p: Problem) -> str | None:
    if p.group_channels != 1:
        return f"it needs one channel per group, but {p.channels} channels are in {p.groups} groups"
    return None


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.INPUT_GRAD: input_grad, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    _obstacle,
)
