"""Winograd's minimal filtering at stride 1: up to four times fewer multiplications.

Tiles of the input and the kernel are transformed, multiplied point by point (one GEMM over
channels per point), and transformed back. Each transform is a single GEMM too. At most two axes
are tiled; the taps of any others join the channels, as in im2col.
"""

import dataclasses
import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import gemm, onednn
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.schedule import Counts, Schedule, fit, gemm_counts, workspace
from jaxconv._lowerings.interface import Lowering
from jaxconv._lowerings.winograd.cook_toom import MAX_TILE
from jaxconv._lowerings.winograd.tiling import cheapest_tiling, transform
from jaxconv._spec import Op, Problem, Task, ceil_div, dtypes, known


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks, by_onednn: bool = False) -> Array:
    """y = A.T @ ((B @ tiles(x)) @ (G @ W))"""
    t = cheapest_tiling(p)
    weights = jnp.moveaxis(kernel, t.axes, range(len(t.axes))).reshape(t.taps, -1, p.features)
    weights = transform(t.matrices.kernel, weights, p)

    def compute(block: Block) -> Array:
        points = _multiply(t.input_points(x, block), weights, p, by_onednn)
        return t.assemble(transform(t.matrices.output.T, points, p), block)

    return blocks.map(compute, (p.features,), p.dtype)


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks, by_onednn: bool = False) -> Array:
    """dW = G.T @ ((B @ tiles(x)).T @ (A @ tiles(dy)))"""
    t = cheapest_tiling(p)

    def part(block: Block) -> Array:
        points = transform(t.matrices.output, t.output_tiles(dy, block), p)
        return _multiply(t.input_points(x, block), points, p, by_onednn)

    total = blocks.sum(part, (t.points, t.depth, p.features), p.accumulator)
    sizes = [p.geometry.kernel[axis] for axis in (*t.axes, *t.other_axes)]
    grad = transform(t.matrices.kernel.T, total, p).reshape(*sizes, p.channels, p.features)
    return jnp.moveaxis(grad, range(len(t.axes)), t.axes)


def _multiply(a: Array, b: Array, p: Task, by_onednn: bool) -> Array:
    """One GEMM for each point: `a @ b`, or `a.mT @ b` in the kernel gradient."""
    if by_onednn:
        return onednn.matmul(a, b, transposed=p.op is Op.KERNEL_GRAD)
    # The last transform magnifies errors, so an accelerator must not round to TF32 or bfloat16.
    spec = "pmk,pmo->pko" if p.op is Op.KERNEL_GRAD else "pmk,pko->pmo"
    return gemm.einsum(spec, a, b, p.replace(precision=lax.Precision.HIGHEST))


def _schedule(p: Task) -> Schedule:
    t, out, size = cheapest_tiling(p), p.geometry.out, p.accumulator.itemsize
    tile_bytes = t.points * max(t.depth, p.features) * size
    periods = tuple(map(ceil_div, out, t.period))
    weights = t.points * t.depth * p.features
    fitted = fit(p, periods, tile_bytes * math.prod(t.interleaved), workspace(p, weights))
    examples, *counts = fitted.blocks.size
    extent = [min(count * period, n) for count, period, n in zip(counts, t.period, out)]
    blocks = Blocks((p.batch, *out), (examples, *extent))
    if fitted.workspace > workspace(p, weights):  # Under a wide dilation, even one period is large.
        blocks = Blocks.of_at_most(workspace(p, weights) // tile_bytes, blocks.grid)
    tiles = math.prod(map(known, t.grid(blocks.size)))
    sizes = (t.depth, tiles) if p.op is Op.KERNEL_GRAD else (tiles, t.depth)
    return Schedule(blocks, tiles * tile_bytes, (t.points, *sizes, p.features), 2 * weights * size)


def _counts(p: Task, schedule: Schedule) -> Counts:
    t = cheapest_tiling(p)
    points, rows, depth, width = schedule.gemm or ()
    points *= schedule.blocks.count
    images = depth * (rows + width) if p.op is Op.KERNEL_GRAD else rows * (depth + width)
    return gemm_counts(p, schedule) | {
        "winograd_point": points * images,
        "winograd_weight": t.points * t.depth * p.features,
    }


def _onednn_counts(p: Task, schedule: Schedule) -> Counts:
    counts, kind = _counts(p, schedule), "transposed_" * (p.op is Op.KERNEL_GRAD)
    return {
        "onednn_block": schedule.blocks.count,
        "onednn_winograd_product": counts["gemm_product"],
        "onednn_winograd_point": counts["winograd_point"],
        "onednn_winograd_weight": counts["winograd_weight"],
        f"onednn_winograd_{kind}element": counts[f"{kind}gemm_left_element"],
        "stored_element": counts["stored_element"],
    }


def _worth_trying(p: Task) -> bool:
    """Only on a CPU, and only where its error stays within 1e-5 of the largest values nearby."""
    return (
        p.target.is_cpu
        and p.operand_dtype == p.accumulator == dtypes.FLOAT32
        and dtypes.is_default_precision(p.precision)
        and min(p.channels, p.features) >= 32
        # The error grows with the length of a sum over channels, and over taps that are not tiled.
        and max(p.channels, p.features) * math.prod(p.geometry.kernel[:-2]) <= 512
    )


def _obstacle(p: Problem) -> str | None:
    g = p.geometry
    if not g.unit_stride or p.groups != 1:
        return f"it needs stride 1 and one group, got stride={g.stride} and groups={p.groups}"
    if not any(1 < k < MAX_TILE for k in g.kernel):
        return f"it needs an axis of 2 to {MAX_TILE - 1} taps, got {g.kernel}"
    return None


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    _counts,
    "it saves more products than its transforms cost",
    _worth_trying,
    _obstacle,
    exact=False,
)

BY_ONEDNN = dataclasses.replace(
    LOWERING,
    computes={op: functools.partial(f, by_onednn=True) for op, f in LOWERING.computes.items()},
    counts=_onednn_counts,
    available=lambda p: not p.geometry.inflated and p.accumulator == dtypes.FLOAT32,
    onednn_call=lambda p: "matmul",
)
