"""Keeps the gradient of a 16-bit operand in float32 until its last sum.

Where `vmap` or `shard_map` shares an operand, or a halo copies part of it, JAX adds up the partial
gradients in the operand's type, which rounds each and can overflow. So the operand is widened to
float32 before it is shared, and narrowed again just before it is multiplied. No value changes, and
the products stay 16-bit.
"""

from collections.abc import Sequence

from jax import Array

from jaxconv._spec import PASSES, Problem, dtypes


def widen(p: Problem, role: str, a: Array, across_devices: bool = False) -> tuple[Problem, Array]:
    """The problem and the operand to use, if `a` is about to be shared."""
    if p.op in PASSES and dtypes.is_narrow_float(a.dtype):
        p, a = p.replace(widened=p.widened | {(role, a.dtype)}), a.astype(dtypes.FLOAT32)
    if across_devices and role in dict(p.widened):
        p = p.replace(summed_across_devices=p.summed_across_devices | {role})
    return p, a


def narrow(p: Problem, operands: Sequence[Array]) -> list[Array]:
    """The operands in their true types."""
    dtypes = dict(p.widened)
    return [
        a.astype(dtypes[role]) if role in dtypes else a
        for role, a in zip(p.operand_roles, operands)
    ]


def to_compute(p: Problem) -> Problem:
    """`p` for narrowed operands. Its result stays wide only if it is one part of a later sum."""
    role = p.result_role
    partial = p.lanes > 0 or role in p.summed_across_devices
    final = dict(p.widened).get(role, p.dtype)
    p = p.replace(widened=frozenset(), summed_across_devices=frozenset())
    return p.replace(final_dtype=final) if partial else p.replace(dtype=final)
