"""What lowerings have in common: the block schedule, and GEMMs that sum in the right type."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxconv import _dtypes
from jaxconv._blocks import Block, Blocks
from jaxconv._geometry import Shape
from jaxconv._problem import Op, Problem

MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Schedule:
    blocks: Blocks
    workspace: int  # bytes of columns in one block
    gemm: Shape | None = None  # (GEMMs, M, K, N) in one block


def workspace(p: Problem, weights: int = 0) -> int:
    """The cap in bytes, for a GEMM whose other operand has `weights` elements."""
    if p.workspace is not None:
        return p.workspace
    if not p.on_cpu:
        return 1024 * MIB  # A loop step costs kernel launches, so split only to save memory.
    # Columns should stay in cache, and a buffer past 32 MB is page-faulted afresh on every call.
    # But each block reads all the weights, so large weights need large blocks to pay for them.
    return min(max(4 * MIB, 2 * weights * p.accumulator.itemsize), 8 * MIB)


def fit(p: Problem, grid: Shape, position_bytes: int, weights: int = 0) -> Schedule:
    """The largest blocks of `(batch, *grid)` that fit the workspace."""
    blocks = Blocks.of_at_most(workspace(p, weights) // position_bytes, (p.batch, *grid))
    return Schedule(blocks, math.prod(blocks.size) * position_bytes)


def column_schedule(p: Problem) -> Schedule:
    """Blocks for one GEMM per group, between columns and `y`."""
    depth, width = p.geometry.taps * p.group_channels, p.group_features
    column_type = p.accumulator if p.op is Op.INPUT_GRAD else p.operand_dtype
    if p.op is Op.FORWARD and p.groups == 1 and depth <= width and p.dtype == p.accumulator:
        # One GEMM writes the result in place, where blocks would zero it and copy into it. For a
        # result that is wider than the columns, that is worth more than keeping them in cache.
        roomy = p.replace(workspace=p.workspace or max(workspace(p), 16 * MIB))
        whole = fit(roomy, p.geometry.out, depth * column_type.itemsize)
        if whole.blocks.count == 1:
            return dataclasses.replace(whole, gemm=gemm_shape(p, math.prod(whole.blocks.size)))
    position_bytes = max(depth * column_type.itemsize, width * p.accumulator.itemsize) * p.groups
    schedule = fit(p, p.geometry.out, position_bytes, depth * p.features)
    return dataclasses.replace(schedule, gemm=gemm_shape(p, math.prod(schedule.blocks.size)))


def gemm_shape(p: Problem, rows: int) -> Shape:
    depth, width = p.geometry.taps * p.group_channels, p.group_features
    return {
        Op.FORWARD: (p.groups, rows, depth, width),
        Op.INPUT_GRAD: (p.groups, rows, width, depth),
        Op.KERNEL_GRAD: (p.groups, depth, rows, width),
    }[p.op]


def einsum(spec: str, a: Array, b: Array, p: Problem) -> Array:
    """A contraction summed in `p.accumulator`."""
    native = {("bfloat16", "float32"), ("float16", "float32"), ("int8", "int32")}
    if a.dtype != b.dtype or (a.dtype.name, p.accumulator.name) not in native:
        a, b = a.astype(p.accumulator), b.astype(p.accumulator)
    # Dot algorithms name an accelerator's instructions. On a CPU lax's convolution ignores them.
    precision = "highest" if p.on_cpu and _dtypes.is_dot_algorithm(p.precision) else p.precision
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=p.accumulator)


def _grouped(kernel: Array, p: Problem) -> Array:
    """The kernel as `(groups, taps * channels, features)`."""
    return kernel.reshape(-1, p.groups, p.group_features).transpose(1, 0, 2)


def _grouped_columns(columns: Array, p: Problem) -> Array:
    """Columns as `(groups, positions, taps * channels)`."""
    columns = columns.reshape(-1, p.geometry.taps, p.groups, p.group_channels)
    return columns.transpose(2, 0, 1, 3).reshape(p.groups, -1, p.geometry.taps * p.group_channels)


def columns_times_kernel(columns: Array, kernel: Array, p: Problem) -> Array:
    """`columns @ W`, as `(positions, groups, features)`."""
    y = einsum("gmk,gko->gmo", _grouped_columns(columns, p), _grouped(kernel, p), p)
    return y.transpose(1, 0, 2)


def dy_times_kernel(dy: Array, kernel: Array, p: Problem) -> Array:
    """`dy @ W.T`, as `(*positions, taps, channels)`."""
    rows = dy.reshape(-1, p.groups, p.group_features)
    columns = einsum("gmo,gko->gmk", rows.swapaxes(0, 1), _grouped(kernel, p), p)
    columns = columns.reshape(p.groups, -1, p.geometry.taps, p.group_channels)
    return columns.transpose(1, 2, 0, 3).reshape(*dy.shape[:-1], p.geometry.taps, p.channels)


def columns_times_dy(columns: Array, dy: Array, p: Problem) -> Array:
    """`columns.T @ dy`, as `(groups, taps * channels, features)`."""
    rows = dy.reshape(-1, p.groups, p.group_features).swapaxes(0, 1)
    return einsum("gmk,gmo->gko", _grouped_columns(columns, p), rows, p)


def sum_columns_times_dy(
    columns_of: Callable[[Block], Array],
    dy_of: Callable[[Block], Array],
    blocks: Blocks,
    p: Problem,
) -> Array:
    """`columns.T @ dy` summed over blocks, in the shape of the kernel."""

    def part(block: Block) -> Array:
        return columns_times_dy(columns_of(block), block.fresh(dy_of(block)), p)

    shape = (p.groups, p.geometry.taps * p.group_channels, p.group_features)
    return blocks.sum(part, shape, p.accumulator).swapaxes(0, 1)


def mirrors(p: Problem) -> bool:
    """Whether to run `p.mirrored()`, whose columns hold the features instead of the channels."""
    g = p.geometry
    # It has a window per input position, which is waste where the output is much smaller.
    if not g.unit_stride or math.prod(g.size) > 2 * math.prod(g.out):
        return False
    if p.op is Op.KERNEL_GRAD and not p.on_cpu:
        return False  # It branches on the data, for which an accelerator would wait.
    # The input gradient trades col2im for a cheaper gather, and the forward pass the reverse.
    narrower = {Op.INPUT_GRAD: 1, Op.KERNEL_GRAD: 2, Op.FORWARD: 4}[p.op]
    return narrower * p.features <= p.channels


def mirrored_kernel(kernel: Array, p: Problem) -> Array:
    """The kernel of `p.mirrored()`: taps reversed, channels and features exchanged."""
    taps = kernel.reshape(-1, p.group_channels, p.groups, p.group_features)[::-1]
    return taps.transpose(0, 3, 2, 1).reshape(*p.geometry.kernel, p.group_features, p.channels)
