"""Layers 2 and 3: one primitive for all five operations, and `custom_vjp` rules on top of it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxconv._partition import partitioned
from jaxconv._problem import ROLES, Op, Problem


def apply(p: Problem, *operands: Array, custom_vjp: bool) -> Array:
    """Computes `p` on channels-last operands of one kind of dtype."""
    return (_with_custom_vjp if custom_vjp else _bind)(p, *vary_together(*operands))


def vary_together(*operands: Array) -> list[Array]:
    """Inside shard_map, the cast whose transpose sums a replicated operand's gradient."""
    varying = [jax.typeof(a).manual_axis_type.varying for a in operands]
    lacking = [tuple(sorted(frozenset().union(*varying) - axes, key=str)) for axes in varying]
    return [lax.pcast(a, axes, to="varying") if axes else a for a, axes in zip(operands, lacking)]


def _cotangent(p: Problem, operands: Sequence[Any], index: int, aval: Any, ct: Array) -> Array:
    """The transpose of `p` in operand `index`, of type `aval`, applied to `ct`.

    The three passes are the partial derivatives of one trilinear form, sum(conv(x, kernel) * y),
    and im2col and col2im those of the bilinear sum(im2col(x) * columns). So the transpose is the
    sibling that returns this operand, with the cotangent standing in for the result.
    """
    roles = ROLES[p.op]
    arrays = dict(zip(roles, (*operands, ct)))
    (op,) = (op for op in Op if set(ROLES[op]) == set(roles) and ROLES[op][-1] == roles[index])
    result = _bind(p.replace(op=op, dtype=aval.dtype), *(arrays[role] for role in ROLES[op][:-1]))
    if aval.sharding.mesh.explicit_axes and jax.typeof(result).sharding != aval.sharding:
        return jax.sharding.reshard(result, aval.sharding)
    return result


# Layer 2: the primitive.

_primitive = Primitive("jaxconv")


def _bind(p: Problem, *operands: Array) -> Array:
    return _primitive.bind(*operands, problem=p)


@_primitive.def_impl
def _eager(*operands: Array, problem: Problem) -> Array:
    with jax.disable_jit(False):
        return jax.jit(_bind, static_argnums=0)(problem, *operands)


@_primitive.def_abstract_eval
def _result_type(*operands: ShapedArray, problem: Problem) -> ShapedArray:
    """On an explicit mesh, lanes and batch axes keep their sharding and the rest is replicated."""
    first, role = operands[0], ROLES[problem.op][-1]
    batch = () if role == "kernel" else problem.batch_shape(first.shape)
    shape = (*first.shape[: problem.lanes], *problem.shape(role, batch))
    kept = problem.lanes + len(batch)
    spec = PartitionSpec(*first.sharding.spec[:kept], *[None] * (len(shape) - kept))
    mesh = operands[-1].sharding.mesh if first.sharding.mesh.empty else first.sharding.mesh
    sharding = NamedSharding(mesh, spec)
    return first.update(shape=shape, dtype=problem.dtype, weak_type=False, sharding=sharding)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, problem: Problem) -> Any:
    terms = [
        _bind(problem, *operands[:i], tangent, *operands[i + 1 :])
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero)
    ]
    return _bind(problem, *operands), functools.reduce(ad.add_tangents, terms)


def _transpose(ct: Any, *operands: Any, problem: Problem) -> list[Array | None]:
    return [
        _cotangent(problem, operands, i, a.aval, ct)
        if ad.is_undefined_primal(a) and not isinstance(ct, ad.Zero)
        else None
        for i, a in enumerate(operands)
    ]


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence[Any], *, problem: Problem) -> Any:
    if all(dim is None for dim in dims):
        return _bind(problem, *operands), None
    if problem.op is not Op.KERNEL_GRAD and all(dim is None for dim in dims[1:]):
        first = jnp.moveaxis(operands[0], dims[0], problem.lanes)
        return _bind(problem, first, *operands[1:]), problem.lanes
    fronted = [
        batching.bdim_at_front(a, dim, axis.size, axis.explicit_mesh_axis)
        for a, dim in zip(operands, dims)
    ]
    return _bind(problem.replace(lanes=problem.lanes + 1), *fronted), 0


def _automatic_devices(context: Any) -> int:
    """Over how many devices XLA may spread an array. Inside `shard_map` that is one."""
    if isinstance(context, mlir.SPMDAxisContext):
        mesh = context.mesh.shape
        return math.prod(mesh[name] for name in mesh if name not in context.manual_axes)
    return context.num_devices


def _lower(ctx: Any, *operands: Any, problem: Problem, platform: str) -> Any:
    # Layer 1 is traced without shardings in its types, and XLA propagates them through it.
    avals = [ShapedArray(a.shape, a.dtype) for a in ctx.avals_in]
    devices = _automatic_devices(ctx.module_context.axis_context)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        compute = partitioned(problem, avals, platform, devices)
        return mlir.lower_fun(compute, multiple_results=False)(
            ctx.replace(avals_in=avals), *operands
        )


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, functools.partial(_lower, platform="other"))
for _platform in ("cpu", "gpu", "tpu"):
    mlir.register_lowering(_primitive, functools.partial(_lower, platform=_platform), _platform)


# Layer 3: custom_vjp rules. They call layer 2, so higher derivatives of any kind still work.


@jax.tree_util.register_static
class _Wanted(tuple[Any, ...]):
    """The type of each operand whose gradient is asked for, else None."""


def _save(p: Problem, *primals: Any) -> Any:
    wanted = _Wanted(jax.typeof(a.value) if a.perturbed else None for a in primals)
    operands = [a.value for a in primals]
    # An operand is needed only for the gradient of the other.
    saved = [a if any(wanted[:i] + wanted[i + 1 :]) else None for i, a in enumerate(operands)]
    return _bind(p, *operands), (saved, wanted)


def _pull_back(p: Problem, residuals: Any, ct: Any) -> tuple[Array | None, ...]:
    saved, wanted = residuals
    return tuple(
        None if aval is None or isinstance(ct, SymbolicZero) else _cotangent(p, saved, i, aval, ct)
        for i, aval in enumerate(wanted)
    )


_with_custom_vjp = jax.custom_vjp(_bind, nondiff_argnums=(0,))
_with_custom_vjp.defvjp(_save, _pull_back, symbolic_zeros=True)
