"""The three matrix products of a convolution, group by group, summed in the right type."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arrays import workarounds
from jaxconv._arrays.blocks import Block
from jaxconv._arrays.loops import materialize
from jaxconv._spec import Op, Task, dtypes


def gemm_type(dtype: np.dtype, p: Task) -> np.dtype:
    """The type in which an operand of type `dtype` is multiplied."""
    # Most CPUs lack a 16-bit GEMM, and take half as long again to emulate it.
    halves = dtype.name in ("bfloat16", "float16") and not p.target.is_cpu
    # On an H100, XLA's int8 GEMM counts some products twice where a sum has under 64 terms.
    narrow = halves or (dtypes.are_bytes(dtype) and not p.target.calls_cudnn)
    return dtype if narrow and p.accumulator.itemsize == 4 else p.accumulator


def operand(a: Array, p: Task) -> Array:
    """`a` in the type that is multiplied. Callers convert as they copy, or once for all blocks."""
    return a.astype(gemm_type(a.dtype, p))


def rows_of(dy: Array, block: Block, p: Task) -> Array:
    """A block of `dy`, in the type that is multiplied."""
    if dy.dtype == gemm_type(dy.dtype, p):
        return block.read(dy)
    # Left to itself, XLA would convert all of `dy` before the loop over blocks.
    return materialize(lambda: operand(block.read(dy), p), p.target)


def einsum(spec: str, a: Array, b: Array, p: Task) -> Array:
    """A contraction summed in `p.accumulator`."""
    a, b = operand(a, p), operand(b, p)
    if dtypes.are_bytes(a.dtype, b.dtype):
        return _byte_einsum(spec, a, b).astype(p.accumulator)
    if a.dtype != b.dtype:
        a, b = a.astype(p.accumulator), b.astype(p.accumulator)
    a, b = (workarounds.apart_from_gemm(each, p.target) for each in (a, b))
    # A CPU ignores a dot algorithm here, as lax's convolution does.
    ignored = dtypes.is_dot_algorithm(p.precision) and p.target.is_cpu
    precision = "highest" if ignored else p.precision
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=p.accumulator)


def as_int8(a: Array) -> Array:
    """uint8 values less 128, since only int8 has a fast GEMM. int8 values stay as they are."""
    return (a ^ np.uint8(128)).view(np.int8) if a.dtype == np.uint8 else a


def _byte_einsum(spec: str, a: Array, b: Array) -> Array:
    """For a uint8 operand, a @ b = (a - 128) @ b + 128 * sum(b)."""
    operands, result = spec.split("->")

    def offset(labels: str, v: Array) -> Array:
        kept = "".join(label for label in result if label in labels)
        total = jnp.einsum(f"{labels}->{kept}", v.astype(np.int32))
        return 128 * jnp.expand_dims(total, [i for i, c in enumerate(result) if c not in labels])

    first, second = operands.split(",")
    if a.dtype == np.uint8:
        return _byte_einsum(spec, as_int8(a), b) + offset(second, b)
    if b.dtype == np.uint8:
        return _byte_einsum(spec, a, as_int8(b)) + offset(first, a)
    return jnp.einsum(spec, a, b, precision="default", preferred_element_type=np.int32)


def can_win(p: Task) -> bool:
    """On a CPU, no GEMM comes near one fused loop over 16 or more groups of a single channel."""
    return not (p.target.is_cpu and p.group_channels == p.group_features == 1 and p.groups >= 16)


def _by_group(a: Array, width: int, p: Task) -> Array:
    """From `(..., groups * width)` to `(groups, rows, width)`."""
    if p.groups == 1:  # A transpose would move nothing, but take time to build.
        return a.reshape(1, -1, width)
    return a.reshape(-1, p.groups, width).swapaxes(0, 1)


def _grouped(kernel: Array, p: Task) -> tuple[Array, str]:
    """The kernel as a matrix for each group, and its axes: `k` is the taps and the channels."""
    if p.kernel_form.order[0] == "O":
        return kernel.reshape(1, p.features, -1), "gok"
    return _by_group(kernel, p.group_features, p), "gko"


def _channels_before_taps(p: Task) -> bool:
    return p.kernel_form.order.replace("O", "") == "CK"


def reordered_elements(p: Task) -> int:
    """How many elements of the images are copied, to suit a kernel in an unusual form."""
    g, form = p.geometry, p.kernel_form
    if form.order == "KOC":
        return p.elements("columns") + g.taps * p.elements("y")
    return p.elements("columns") * (g.taps > 1 and (form.flipped or _channels_before_taps(p)))


def reads_kernel(p: Task) -> bool:
    """Whether to leave the kernel as it is stored, since it is larger than the columns."""
    order = p.kernel_form.order
    is_matrix = order[1] != "O" or (order == "KOC" and p.op is Op.INPUT_GRAD)
    usable = p.op is not Op.KERNEL_GRAD and p.groups == 1 and is_matrix
    return usable and reordered_elements(p) < p.elements("kernel")


def _grouped_columns(columns: Array, p: Task) -> Array:
    """Columns as `(groups, positions, taps * channels)`."""
    columns = _by_group(columns, p.group_channels, p) if p.groups > 1 else columns
    return columns.reshape(p.groups, -1, p.geometry.taps * p.group_channels)


def columns_times_kernel(columns: Array, kernel: Array, p: Task) -> Array:
    """`columns @ W`, as `(positions, groups, features)`."""
    columns = columns.reshape(-1, p.geometry.taps, p.channels)
    columns = jnp.flip(columns, 1) if p.kernel_form.flipped else columns
    columns = columns.swapaxes(1, 2) if _channels_before_taps(p) else columns
    weights, axes = _grouped(kernel, p)
    return einsum(f"gmk,{axes}->gmo", _grouped_columns(columns, p), weights, p).transpose(1, 0, 2)


def dy_times_kernel(dy: Array, kernel: Array, p: Task) -> Array:
    """`dy @ W.T`, as `(*positions, taps, channels)`."""
    rows, taps = _by_group(dy, p.group_features, p), p.geometry.taps
    if p.kernel_form.order == "KOC":  # Each tap is a matrix of its own.
        rows, weights = rows.repeat(taps, 0), kernel.reshape(taps, p.features, p.channels)
        columns = einsum("tmo,toc->tmc", rows, weights, p).swapaxes(0, 1)
    else:
        weights, axes = _grouped(kernel, p)
        columns = einsum(f"gmo,{axes}->gmk", rows, weights, p)
        if _channels_before_taps(p):
            columns = columns.reshape(-1, p.channels, taps).swapaxes(1, 2)
        columns = columns.reshape(p.groups, -1, taps, p.group_channels).transpose(1, 2, 0, 3)
    columns = columns.reshape(*dy.shape[:-1], taps, p.channels)
    return jnp.flip(columns, -2) if p.kernel_form.flipped else columns


def columns_times_dy(columns: Array, dy: Array, p: Task) -> Array:
    """`columns.T @ dy`, as `(groups, taps * channels, features)`."""
    rows = _by_group(dy, p.group_features, p)
    return einsum("gmk,gmo->gko", _grouped_columns(columns, p), rows, p)
