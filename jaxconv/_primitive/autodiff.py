"""How public functions bind the primitive, and how JAX differentiates it.

JAX refuses forward mode on a `custom_vjp` function, and `vmap` of one builds a kernel gradient per
example. So callers bind the primitive, which `vmap` and `jvp` meet first. Reverse mode is the
transpose of forward mode, and only that last step goes through the `custom_vjp` rules.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import jet
from jax.interpreters import ad

from jaxconv._primitive import widening
from jaxconv._primitive.operation import bind, primitive, sharded_like
from jaxconv._primitive.vjp_rules import WITH_CUSTOM_VJP
from jaxconv._spec import Problem, dtypes


def apply(p: Problem, *operands: Array) -> Array:
    """Computes `p` on channels-last operands of one kind of dtype."""
    arrays = []
    for role, a, axes in zip(p.operand_roles, operands, replicated_axes(*operands)):
        if axes:
            p, a = widening.widen(p, role, a, across_devices=True)
        arrays.append(vary(a, axes))
    return bind(p, *arrays)


def replicated_axes(*operands: Array) -> list[tuple[Any, ...]]:
    """Inside `shard_map`, the mesh axes along which each operand is the same, and another not."""
    varying = [jax.typeof(a).manual_axis_type.varying for a in operands]
    return [tuple(sorted(frozenset().union(*varying) - axes, key=str)) for axes in varying]


def vary(a: Array, axes: tuple[Any, ...]) -> Array:
    """Marks a replicated operand as varying over `axes`, so that its gradient is summed there."""
    return lax.pcast(a, axes, to="varying") if axes else a


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, problem: Problem) -> Any:
    saved = widening.narrow(problem, operands)
    terms = [  # Reversed, so that after transposition the input's gradient is computed first.
        bind(problem, *saved[:i], tangent, *saved[i + 1 :])
        for i, tangent in reversed(list(enumerate(tangents)))
        if not isinstance(tangent, ad.Zero)
    ]
    return bind(problem, *operands), functools.reduce(ad.add_tangents, terms)


def _taylor(operands: Sequence[Array], series: Sequence[Any], *, problem: Problem) -> Any:
    """For `jet`: each operation is linear in each operand, so series multiply as polynomials."""
    factors, changes = problem.split_operands(operands)
    first, *rest = ([a, *terms] for a, terms in zip(factors, series))

    def product(n: int) -> Any:
        return sum(bind(problem, first[i], rest[0][n - i], *changes) for i in range(n + 1))

    result = [product(n) if rest else bind(problem, a) for n, a in enumerate(first)]
    return result[0], result[1:]


def _transpose(ct: Any, *operands: Any, problem: Problem) -> list[Array | None]:
    results: list[Array | None] = [None] * len(operands)
    if isinstance(ct, ad.Zero):
        return results
    (index,) = (i for i, a in enumerate(operands) if ad.is_undefined_primal(a))
    aval, others = operands[index].aval, [*operands[:index], *operands[index + 1 :]]
    with jax.disable_jit(False), dtypes.enabled(aval.dtype, problem.accumulator):
        results[index] = _by_custom_vjp(problem, index, aval, others, ct)
    return results


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _by_custom_vjp(p: Problem, index: int, aval: Any, others: list[Array], ct: Array) -> Array:
    """The pass is linear in operand `index`, so its VJP at any point is the transpose.

    `jit` drops the forward pass and the other operand's gradient, which nothing reads.
    """

    def linear(a: Array) -> Array:
        return WITH_CUSTOM_VJP[p.op](p, *others[:index], a, *others[index:])

    # `aval` is the gradient's type. The operand's is its dual, which differs on some meshes.
    aval = aval.to_ct_aval()
    return jax.vjp(linear, sharded_like(ad.zeros_like_aval(aval), aval))[1](ct)[0]


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
jet.jet_rules[primitive] = _taylor  # type: ignore[assignment]
