"""Batch axes and devices: from what the user's program holds to what a lowering sees.

Lowerings merge the batch into gather indices and loop over it, which would make XLA all-gather a
sharded batch. So on several devices each batch axis is first split into `(shards, rest)`. Any
sharding of the axis lands on `shards`, which the lowering sees only through `vmap`.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv import _dtypes
from jaxconv._evaluate import evaluator, uses_xla
from jaxconv._geometry import INDEX_LIMIT, Shape, is_symbolic
from jaxconv._lowerings._shared import workspace
from jaxconv._problem import ROLES, Op, Problem


def partitioned(
    p: Problem, operands: Sequence[jax.core.ShapedArray], platform: str, devices: int
) -> Callable[..., Array]:
    """The function that computes `p` in a program that XLA will spread over `devices`."""
    lanes, batch = operands[0].shape[: p.lanes], p.batch_shape(operands[0].shape)
    operand_dtype = _dtypes.wider(operands[0].dtype, operands[-1].dtype)
    p = p.replace(platform=platform, operand_dtype=operand_dtype)
    shards, rest = _split_batch(p, lanes, batch, devices)
    # A loop over lanes keeps the lowerings' fast forms, but only a single CPU can afford one.
    looped = p.on_cpu and devices == 1
    mapped = math.prod(n for n in (*lanes, *shards) if not is_symbolic(n))
    local = p.replace(lanes=0, batch=math.prod(rest))
    if not looped and mapped > devices:
        local = local.replace(workspace=max(workspace(p) * devices // mapped, 1))
    if (shards or devices > 1) and p.op is Op.KERNEL_GRAD:  # Partial sums stay wide.
        local = local.replace(dtype=p.accumulator)
    if shards and p.algorithm == "autotune" and uses_xla(local):
        # XLA all-gathers the batch of a convolution with groups of several channels.
        gathers = p.groups > 1 and max(p.group_channels, p.group_features) > 1
        p = p.replace(algorithm="auto" if gathers else "xla")
        return partitioned(p, operands, platform, devices)
    evaluate = evaluator(local)
    *roles, result = ROLES[p.op]
    n = len(shards)

    def split(role: str, a: Array) -> Array:
        if role == "kernel":
            return a
        if shards:
            a = a.reshape(*(size for pair in zip(shards, rest) for size in pair), *a.shape[n:])
            a = jnp.moveaxis(a, range(0, 2 * n, 2), range(n))
        return a.reshape(*shards, *p.shape(role, (local.batch,)))

    def one_lane(*arrays: Array) -> Array:
        compute = evaluate
        for _ in shards:
            compute = _over_axis(compute, [role != "kernel" for role in roles], looped)
        out = compute(*map(split, roles, arrays))
        if result == "kernel":
            return out.sum(range(n), out.dtype).astype(p.dtype)
        out = out.reshape(*shards, *p.shape(result, rest))
        return jnp.moveaxis(out, range(n), range(0, 2 * n, 2)).reshape(p.shape(result, batch))

    compute: Callable[..., Array] = one_lane
    for _ in lanes:
        compute = _over_axis(compute, [True] * len(roles), looped)
    return compute


def _split_batch(p: Problem, lanes: Shape, batch: Shape, devices: int) -> tuple[Shape, Shape]:
    """Each batch axis as `shards * rest`. No shards at all where the batch can be merged."""
    g = p.geometry.extended()
    per_window = g.taps if p.op is Op.COL2IM or p.taps_first else 1
    rows = max(math.prod(g.size), math.prod(g.out) * per_window)
    symbolic = any(map(is_symbolic, batch))
    if devices == 1 or 0 in batch or p.algorithm == "xla":  # XLA partitions its own convolution.
        shards: Shape = ()
    else:
        shards = tuple(n if is_symbolic(n) else math.gcd(n, devices) for n in batch)
    if not symbolic and math.prod(batch) // math.prod(shards) * rows >= INDEX_LIMIT:
        shards = batch  # An index over the merged batch would wrap.
    return shards, tuple(n // s for n, s in zip(batch, shards)) if shards else batch


def _over_axis(f: Callable[..., Array], mapped: list[bool], looped: bool) -> Callable[..., Array]:
    if not looped:
        return jax.vmap(f, [0 if m else None for m in mapped])

    def loop(*arrays: Array) -> Array:
        def step(slices: list[Array | None]) -> Array:
            return f(*(a if s is None else s for a, s in zip(arrays, slices)))

        return lax.map(step, [a if m else None for a, m in zip(arrays, mapped)])

    return loop
