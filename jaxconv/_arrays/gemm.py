"""The three matrix products of a convolution, group by group, summed in the right type."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._spec import dtypes
from jaxconv._spec.problem import Problem, Task


def gemm_type(dtype: np.dtype, p: Task) -> np.dtype:
    """The type in which an operand of type `dtype` is multiplied."""
    # Most CPUs lack a 16-bit GEMM, and take half as long again to emulate it.
    halves = dtype.name in ("bfloat16", "float16") and p.target.has_matrix_units
    narrow = halves or dtypes.are_bytes(dtype)
    return dtype if narrow and p.accumulator.itemsize == 4 else p.accumulator


def operand(a: Array, p: Task) -> Array:
    """Converts `a` where that is cheapest: as it is copied, or once for all blocks."""
    return a.astype(gemm_type(a.dtype, p))


def einsum(spec: str, a: Array, b: Array, p: Task) -> Array:
    """A contraction summed in `p.accumulator`."""
    a, b = operand(a, p), operand(b, p)
    if dtypes.are_bytes(a.dtype, b.dtype):
        return _byte_einsum(spec, a, b).astype(p.accumulator)
    if a.dtype != b.dtype:
        a, b = a.astype(p.accumulator), b.astype(p.accumulator)
    if p.target.calls_cudnn and jax.__version_info__ < (0, 12):
        # XLA would fuse an operand's transpose into a Triton GEMM, which then fails to compile.
        a, b = map(lax.optimization_barrier, (a, b))
    # Without matrix units, lax's convolution ignores a dot algorithm.
    ignored = dtypes.is_dot_algorithm(p.precision) and not p.target.has_matrix_units
    precision = "highest" if ignored else p.precision
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=p.accumulator)


def _byte_einsum(spec: str, a: Array, b: Array) -> Array:
    """Only int8 has a fast GEMM. So uint8 is moved down by 128, and 128 times a sum is added."""
    operands, result = spec.split("->")

    def moved(v: Array) -> Array:
        return (v ^ np.uint8(128)).view(np.int8)

    def offset(labels: str, v: Array) -> Array:
        kept = "".join(label for label in result if label in labels)
        total = jnp.einsum(f"{labels}->{kept}", v.astype(np.int32))
        return 128 * jnp.expand_dims(total, [i for i, c in enumerate(result) if c not in labels])

    first, second = operands.split(",")
    if a.dtype == np.uint8:
        return _byte_einsum(spec, moved(a), b) + offset(second, b)
    if b.dtype == np.uint8:
        return _byte_einsum(spec, a, moved(b)) + offset(first, a)
    return jnp.einsum(spec, a, b, precision="default", preferred_element_type=np.int32)


def loops_over_groups(p: Task) -> bool:
    """A batched GEMM transposes its columns, weights and result in every block."""
    return p.target.runs_in_turn


def _grouped(kernel: Array, p: Task) -> Array:
    """The kernel as `(groups, taps * channels, features)`."""
    return kernel.reshape(-1, p.groups, p.group_features).transpose(1, 0, 2)


def _grouped_columns(columns: Array, p: Task) -> Array:
    """Columns as `(groups, positions, taps * channels)`."""
    columns = columns.reshape(-1, p.geometry.taps, p.groups, p.group_channels)
    return columns.transpose(2, 0, 1, 3).reshape(p.groups, -1, p.geometry.taps * p.group_channels)


def columns_times_kernel(columns: Array, kernel: Array, p: Task) -> Array:
    """`columns @ W`, as `(positions, groups, features)`."""
    y = einsum("gmk,gko->gmo", _grouped_columns(columns, p), _grouped(kernel, p), p)
    return y.transpose(1, 0, 2)


def dy_times_kernel(dy: Array, kernel: Array, p: Task) -> Array:
    """`dy @ W.T`, as `(*positions, taps, channels)`."""
    rows = dy.reshape(-1, p.groups, p.group_features)
    columns = einsum("gmo,gko->gmk", rows.swapaxes(0, 1), _grouped(kernel, p), p)
    columns = columns.reshape(p.groups, -1, p.geometry.taps, p.group_channels)
    return columns.transpose(1, 2, 0, 3).reshape(*dy.shape[:-1], p.geometry.taps, p.channels)


def columns_times_dy(columns: Array, dy: Array, p: Task) -> Array:
    """`columns.T @ dy`, as `(groups, taps * channels, features)`."""
    rows = dy.reshape(-1, p.groups, p.group_features).swapaxes(0, 1)
    return einsum("gmk,gmo->gko", _grouped_columns(columns, p), rows, p)


def sum_columns_times_dy(
    columns_of: Callable[[Block], Array],
    dy_of: Callable[[Block], Array],
    blocks: Blocks,
    p: Task,
) -> Array:
    """`columns.T @ dy` summed over blocks, in the shape of the kernel."""

    def part(block: Block) -> Array:
        return columns_times_dy(columns_of(block), block.zero_repeats(dy_of(block)), p)

    shape = (p.groups, p.geometry.taps * p.group_channels, p.group_features)
    return blocks.sum(part, shape, p.accumulator).swapaxes(0, 1)


def mirrored_kernel(kernel: Array, p: Problem) -> Array:
    """The kernel of `p.mirrored()`: taps reversed, channels and features exchanged."""
    taps = kernel.reshape(-1, p.group_channels, p.groups, p.group_features)[::-1]
    return taps.transpose(0, 3, 2, 1).reshape(*p.geometry.kernel, p.group_features, p.channels)
