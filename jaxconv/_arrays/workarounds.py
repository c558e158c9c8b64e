"""Ways round faults that JAX has before version 0.12. No other file asks for JAX's version."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._spec import Target, dtypes

_OLD_JAX = jax.__version_info__ < (0, 12)


def as_bits(a: Array) -> Array:
    """`a` in a type that is cheap to slice, update and gather. `from_bits` restores it.

    To move part of a bfloat16 or float8 array, an old JAX on a CPU converts all of it to float32.
    """
    emulated = dtypes.is_narrow_float(a.dtype) and a.dtype != np.float16
    return a.view(f"u{a.dtype.itemsize}") if emulated and jnp.finfo(a.dtype).bits >= 8 else a


def from_bits(a: Array, dtype: np.dtype) -> Array:
    return a if a.dtype == dtype else a.view(dtype)


def as_bits_if_needed(a: Array) -> Array:
    """`as_bits` for a whole operand. That costs a copy, which a newer JAX can do without."""
    return as_bits(a) if _OLD_JAX else a


def apart_from_gemm(a: Array, target: Target) -> Array:
    """Stops XLA from fusing a transpose of `a` into a GPU's GEMM, which then fails to compile."""
    return lax.optimization_barrier(a) if _OLD_JAX and target.calls_cudnn else a


def apart_from_convolution(image: Array, other: Array, target: Target) -> tuple[Array, Array]:
    """Stops XLA from merging an earlier pad into its convolution.

    If that pad crops, the merged convolution reads what was cropped. A barrier costs a CPU nothing.
    On an accelerator it may cost a fusion, so only the image gets one, and only on an old JAX.
    """
    if target.is_cpu:
        return lax.optimization_barrier(image), lax.optimization_barrier(other)
    return lax.optimization_barrier(image) if _OLD_JAX else image, other


def unfused(compute: Callable[..., Array], *operands: Array) -> Array:
    """`compute(*operands)`, stored. An old JAX fuses across a barrier, but not across a branch."""
    if not _OLD_JAX:
        return lax.optimization_barrier(compute(*operands))
    traced, always = jax.jit(compute), lax.optimization_barrier(True)
    like = traced.eval_shape(*operands)
    return lax.cond(always, traced, lambda *_: jnp.zeros_like(like), *operands)


def pad(a: Array, fill: Any, amounts: Any) -> Array:
    """`lax.pad`. An old JAX fails on the gradient of `fill`, unless `a` has one too."""
    if _OLD_JAX and isinstance(fill, jax.core.Tracer):
        a = jnp.where(True, a, fill)
    return lax.pad(a, fill, amounts)


def between(head: Array, a: Array, tail: Array, axis: int) -> Array:
    """The three joined along `axis`. For a lone long row, an old JAX takes 100 times too long."""
    if not (_OLD_JAX and a.size == a.shape[axis] > 2**14):
        return jnp.concatenate([head, a, tail], axis)
    row = lax.pad(a.ravel(), a.dtype.type(0), [(head.size, tail.size, 0)])
    for end, start in ((head, 0), (tail, head.size + a.size)):
        row = lax.dynamic_update_slice_in_dim(row, end.ravel(), start, 0)
    return row.reshape(*a.shape[:axis], -1, *a.shape[axis + 1 :])


def library_is_right(op: Any) -> bool:
    """Whether `reduce_window` may be given `op`. With `lax.max`, it can drop a NaN on a CPU."""
    return not (_OLD_JAX and op is lax.max)


def fft_gathers_batch(target: Target) -> bool:
    """Whether XLA would all-gather a sharded batch before it takes an FFT."""
    return _OLD_JAX and target.devices > 1


def reshard(a: Array, sharding: jax.NamedSharding) -> Array:
    """`jax.sharding.reshard`. Going straight to an unreduced sum counts `a` once per device."""
    if sharding.spec.unreduced:
        a = jax.sharding.reshard(a, sharding.update(spec=jax.P(*sharding.spec.partitions)))
    return jax.sharding.reshard(a, sharding)
