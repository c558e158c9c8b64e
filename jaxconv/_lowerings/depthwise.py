"""One input channel per group: each pass is one fused loop, with no GEMM and no columns.

The loop is vectorised over the features. With a channel multiplier, the input's channels are first
repeated to match them. For a packed task, each tap's pixels are masked as they are read.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import partial_sums, segments
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import take_pixels, take_rows
from jaxconv._arrays.loops import UNROLL, VECTOR, Index, materialize, positions, read, unrolled
from jaxconv._arrays.overlap_add import sum_over_windows, terms_per_pixel
from jaxconv._arrays.schedule import Counts, Schedule, running_total_bytes, wide_bytes
from jaxconv._arrays.walk import Taps, placed, worth_placing
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec import Op, Problem, Task


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks, changes: Any = None) -> Array:
    x, weights = _repeat_channels(x, p), _weights(kernel, p)
    y = materialize(lambda: _sum(_taps(x, p, changes), weights, p).astype(p.dtype), p.target)
    # Before a normalisation, an accelerator would skip the rounding and store twice the bytes.
    return y if p.target.is_cpu or p.dtype == p.accumulator else lax.optimization_barrier(y)


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks, changes: Any = None) -> Array:
    g, weights = p.geometry, _weights(kernel, p)
    dtype = p.dtype if p.group_features == 1 else p.accumulator

    def per_feature() -> Array:
        if not p.target.is_cpu and not p.packed and worth_placing(g):
            return _sum(placed(lambda _: dy, g), weights, p)
        if p.packed or (g.unit_stride and all(a.kernel <= a.out for a in g.axes)):
            return _sum(_mirrored_taps(dy, p, changes), weights, p)
        return _spread(dy, weights, p)

    dx = materialize(lambda: per_feature().astype(dtype), p.target)
    return dx.reshape(*dx.shape[:-1], p.channels, p.group_features).sum(-1, dtype)


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks, changes: Any = None) -> Array:
    g = p.geometry
    if p.target.is_cpu:
        keep = _block_mask(p, changes) if p.packed else None
        return partial_sums.kernel_grad(_repeat_channels(x, p), dy, jnp.multiply, p, blocks, keep)
    read_tap = _taps(x, p, changes).read

    def product(tap: Index) -> Array:
        return _repeat_channels(read_tap(tap), p).astype(p.accumulator) * dy.astype(p.accumulator)

    def sums(block: Block) -> Array:
        # XLA fuses the stack into this one reduction, so no product is stored. A reduction per tap
        # would read both images once per tap, and a variadic one would store every product.
        products = jnp.stack([product(block.start[0] + i) for i in range(*block.size)], -2)
        return products.sum(range(g.rank + 1), p.accumulator)

    taps = Blocks.of_at_most(UNROLL if g.taps <= UNROLL else UNROLL // 2, (g.taps,))
    return taps.map(sums, (p.features,), p.accumulator)


def _taps(x: Array, p: Task, changes: Any) -> Taps:
    """The pixel that each tap reads in each window."""
    g = p.geometry
    taps = Taps.of(x, g, gathers=p.target.is_cpu)
    return segments.masked(taps, g, segments.reach(changes, g)) if p.packed else taps


def _mirrored_taps(dy: Array, p: Task, changes: Any) -> Taps:
    """At stride 1, the window that reads each pixel with each tap."""
    g = p.geometry
    taps = Taps.of(dy, g.mirrored(), gathers=p.target.is_cpu).reversed()
    return segments.masked(taps, g, segments.steps_until_change(changes)) if p.packed else taps


def _block_mask(p: Task, changes: Array) -> Callable[[Block], Array]:
    """From a block of windows to which of their taps stay within the segment."""
    g = p.geometry
    reach = segments.reach(changes, g)[..., None]
    lags = segments.lag(positions((*[1] * (g.rank + 1), g.taps), g.rank + 1), g)
    return lambda block: lags <= take_pixels(reach, block.coordinates()[:2], None)


def _weights(kernel: Array, p: Task) -> Array:
    return kernel.reshape(-1, p.features).astype(p.accumulator)


def _repeat_channels(x: Array, p: Task) -> Array:
    if p.group_features == 1:
        return x
    return materialize(lambda: jnp.repeat(x, p.group_features, -1), p.target)


def _sum(taps: Taps, weights: Array, p: Task) -> Array:
    def weigh(pixels: Array, tap: Index) -> Array:
        weight = lax.broadcast_to_rank(read(weights, [tap], (1,)), pixels.ndim)
        return lax.mul(pixels.astype(weights.dtype), weight)

    return taps.map(weigh).reduce(unroll=_taps_per_step(p))


def _taps_per_step(p: Task) -> int:
    """A CPU keeps about a dozen weights in registers, so it adds a long sum a row at a time."""
    g = p.geometry
    if g.taps <= 16 or not p.target.is_cpu:
        return UNROLL
    rows = (math.prod(g.kernel[axis:]) for axis in range(g.rank))
    return next((n for n in rows if 5 <= n <= 13), 10)


def _spread(dy: Array, weights: Array, p: Task) -> Array:
    """The input gradient at any stride. Each pixel visits only the taps that can reach it."""
    g = p.geometry
    example, *pixels = Block.whole((p.batch, *g.size)).coordinates()

    def term(window: list[Array], tap: Index, covered: Array) -> Array:
        values = take_pixels(dy, [example, *window], covered).astype(p.accumulator)
        # With an index per example, XLA fuses the weights in. Otherwise it stores an image of them.
        tap = jnp.broadcast_to(jnp.where(covered, tap, 0), values.shape[:-1])
        return values * take_rows(weights, tap)

    return sum_over_windows(g, g.out, [i + lo for i, lo in zip(pixels, g.low)], term)


def _schedule(p: Task) -> Schedule:
    """Only a CPU's kernel gradient has blocks of positions."""
    repeats = p.target.is_cpu and p.group_features > 1
    repeated = repeats * p.group_features * wide_bytes(p, "x")
    if p.op is Op.KERNEL_GRAD and p.target.is_cpu:
        return partial_sums.schedule(p)._replace(copies=repeated)
    loops = p.op is not Op.KERNEL_GRAD and p.geometry.taps > _taps_per_step(p)
    terms = unrolled(_terms(p), _taps_per_step(p))
    return Schedule.at_once(p, repeated + running_total_bytes(p, loops), terms)


def _terms(p: Task) -> int:
    """How many products each sum has."""
    g = p.geometry
    return math.prod(terms_per_pixel(g, g.out)) if p.op is Op.INPUT_GRAD else g.taps


def _counts(p: Task, schedule: Schedule) -> Counts:
    g = p.geometry
    rows = _terms(p) * (p.known_batch * g.pixels if p.op is Op.INPUT_GRAD else p.windows)
    kind = "depthwise_kernel_grad" if p.op is Op.KERNEL_GRAD else "depthwise"
    return {
        f"{kind}_row": rows,
        f"{kind}_product": rows * p.features,
        f"{kind}_leftover": rows * (p.features % VECTOR),
        "depthwise_strided_row": rows * (p.op is Op.INPUT_GRAD and not g.unit_stride),
        "repeated_element": p.elements("x") * p.group_features * (p.group_features > 1),
        "partial_sum_byte": schedule.workspace,
    }


def _worth_trying(p: Task) -> bool:
    """With one group it wins only on a CPU, and its partial sums need a vector of features."""
    wide = p.op is not Op.KERNEL_GRAD or p.features >= VECTOR
    return p.groups > 1 or (p.target.is_cpu and wide)


def _obstacle(p: Problem) -> str | None:
    if p.group_channels != 1:
        return f"it needs one channel per group, but {p.channels} channels are in {p.groups} groups"
    return None


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.INPUT_GRAD: input_grad, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    _counts,
    "one channel per group makes a poor GEMM",
    _worth_trying,
    _obstacle,
    masks_segments=lambda p: p.geometry.unit_stride,
)
