"""The door to the primitive, and the `custom_vjp` rules on top of it.

The rules bind the primitive, so higher derivatives of any kind still work.
"""

from typing import Any

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxconv._primitive import widening
from jaxconv._primitive.operation import bind, cotangent
from jaxconv._spec import dtypes
from jaxconv._spec.problem import PASSES, ROLES, Problem


def apply(p: Problem, *operands: Array, custom_vjp: bool) -> Array:
    """Computes `p` on channels-last operands of one kind of dtype."""
    arrays = []
    for role, a, axes in zip(ROLES[p.op], operands, replicated_axes(*operands)):
        # `vmap` may come later, and sums a shared operand's gradients outside a custom rule.
        if axes or custom_vjp:
            p, a = widening.widen(p, role, a, across_devices=bool(axes))
        arrays.append(vary(a, axes))
    return (_with_custom_vjp if custom_vjp else bind)(p, *arrays)


def replicated_axes(*operands: Array) -> list[tuple[Any, ...]]:
    """Inside `shard_map`, the mesh axes along which each operand is the same, and another not."""
    varying = [jax.typeof(a).manual_axis_type.varying for a in operands]
    return [tuple(sorted(frozenset().union(*varying) - axes, key=str)) for axes in varying]


def vary(a: Array, axes: tuple[Any, ...]) -> Array:
    """The cast whose transpose sums a replicated operand's gradient."""
    return lax.pcast(a, axes, to="varying") if axes else a


@jax.tree_util.register_static
class _Types(tuple[Any, ...]):
    """The types of the operands."""


def _save(p: Problem, *primals: Any) -> Any:
    # Nothing here may depend on which operands are perturbed. JAX 0.10 traces this rule once for
    # each such pattern, but remembers only the last one's residual structure. Gradients that
    # nobody wants, and the residuals that only they need, are removed as dead code.
    operands = [a.value for a in primals]
    saved = widening.narrow(p, operands) if p.op in PASSES else [None]
    return bind(p, *operands), (saved, _Types(map(jax.typeof, operands)))


def _pull_back(p: Problem, residuals: Any, ct: Any) -> tuple[Array | None, ...]:
    saved, types = residuals
    zero = isinstance(ct, SymbolicZero) or dtypes.kind(p.dtype) < dtypes.FLOAT
    return tuple(None if zero else cotangent(p, saved, i, aval, ct) for i, aval in enumerate(types))


_with_custom_vjp = jax.custom_vjp(bind, nondiff_argnums=(0,))
_with_custom_vjp.defvjp(_save, _pull_back, symbolic_zeros=True)
