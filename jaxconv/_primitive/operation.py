"""One primitive for all five operations, with its rules for JAX's transformations."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, partial_eval
from jax.sharding import NamedSharding, PartitionSpec

from jaxconv._planner import shards
from jaxconv._planner.choose import plan
from jaxconv._primitive import checkpoint, folding, lowering, widening
from jaxconv._primitive.leading_axes import Function, Mapped, over_axis, over_shards
from jaxconv._spec import dtypes
from jaxconv._spec.problem import PASSES, ROLES, Op, Problem
from jaxconv._spec.sizes import is_symbolic
from jaxconv._spec.target import Target

primitive = Primitive("jaxconv")


def bind(p: Problem, *operands: Array) -> Array:
    return primitive.bind(*operands, problem=p)


def cotangent(p: Problem, operands: Sequence[Any], index: int, aval: Any, ct: Array) -> Array:
    """The transpose of `p` in operand `index`, of type `aval`, applied to `ct`.

    The three passes are the partial derivatives of one trilinear form, sum(conv(x, kernel) * y),
    and im2col and col2im those of the bilinear sum(im2col(x) * columns). So the transpose is the
    sibling that returns this operand, with the cotangent standing in for the result.
    """
    roles = ROLES[p.op]
    arrays = dict(zip(roles, (*operands, ct)))
    (op,) = (op for op in Op if set(ROLES[op]) == set(roles) and ROLES[op][-1] == roles[index])
    result = bind(p.replace(op=op, dtype=aval.dtype), *(arrays[role] for role in ROLES[op][:-1]))
    return sharded_like(result, aval)


def sharded_like(gradient: Array, aval: Any) -> Array:
    if aval.sharding.mesh.explicit_axes and jax.typeof(gradient).sharding != aval.sharding:
        return jax.sharding.reshard(gradient, aval.sharding)
    return gradient


@primitive.def_impl
def _eager(*operands: Array, problem: Problem) -> Array:
    return lowering.eagerly(bind, problem.op.value, problem, *operands)


@primitive.def_abstract_eval
def _result_type(*operands: ShapedArray, problem: Problem) -> ShapedArray:
    """On an explicit mesh, lanes, batch axes and a pass's spatial axes keep their sharding."""
    first, role = operands[0], problem.result_role
    batch = () if role == "kernel" else problem.batch_shape(first.shape)
    shape = (*first.shape[: problem.lanes], *problem.shape(role, batch))
    kept = problem.lanes + len(batch)
    names = [*first.sharding.spec[:kept], *[None] * (len(shape) - kept)]
    if problem.op in PASSES and role != "kernel":
        for axis, parts in split_axes(first, problem).items():
            names[axis] = None if shape[axis] % parts else first.sharding.spec[axis]
    spec = PartitionSpec(*names)
    mesh = operands[-1].sharding.mesh if first.sharding.mesh.empty else first.sharding.mesh
    sharding = NamedSharding(mesh, spec)
    return first.update(shape=shape, dtype=problem.dtype, weak_type=False, sharding=sharding)


def parts_per_axis(aval: Any) -> list[int]:
    """Into how many parts its type splits each axis of an array."""
    sizes = aval.sharding.mesh.shape
    return [
        math.prod(sizes[name] for name in jax.tree.leaves(names)) for names in aval.sharding.spec
    ]


def split_axes(image: Any, p: Problem) -> dict[int, int]:
    """The parts of each spatial axis that is split."""
    parts = parts_per_axis(image)
    spatial = range(image.ndim - 1 - p.geometry.rank, image.ndim - 1)
    return {axis: parts[axis] for axis in spatial if parts[axis] > 1}


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, problem: Problem) -> Any:
    saved = widening.narrow(problem, operands)
    terms = [
        bind(problem, *saved[:i], tangent, *saved[i + 1 :])
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero)
    ]
    return bind(problem, *operands), functools.reduce(ad.add_tangents, terms)


def _taylor(operands: Sequence[Array], series: Sequence[Any], *, problem: Problem) -> Any:
    """For `jet`: each operation is linear in each operand, so series multiply as polynomials."""
    first, *rest = ([a, *terms] for a, terms in zip(operands, series))
    if not rest:
        result = [bind(problem, a) for a in first]
    else:
        result = [
            sum(bind(problem, first[i], rest[0][order - i]) for i in range(order + 1))  # type: ignore[misc]
            for order in range(len(first))
        ]
    return result[0], result[1:]


def _transpose(ct: Any, *operands: Any, problem: Problem) -> list[Array | None]:
    return [
        cotangent(problem, operands, i, a.aval, ct)
        if ad.is_undefined_primal(a) and not isinstance(ct, ad.Zero)
        else None
        for i, a in enumerate(operands)
    ]


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence[Any], *, problem: Problem) -> Any:
    if all(dim is None for dim in dims):
        return bind(problem, *operands), None
    if problem.op is not Op.KERNEL_GRAD and all(dim is None for dim in dims[1:]):
        first = jnp.moveaxis(operands[0], dims[0], problem.lanes)
        return bind(problem, first, *operands[1:]), problem.lanes
    if None in dims and axis.explicit_mesh_axis is None and not is_symbolic(axis.size):
        return folding.into_channels(bind, problem, operands, dims)
    fronted = []
    for role, a, dim in zip(ROLES[problem.op], operands, dims):
        if dim is None:
            problem, a = widening.widen(problem, role, a)
        fronted.append(batching.bdim_at_front(a, dim, axis.size, axis.explicit_mesh_axis))
    return bind(problem.replace(lanes=problem.lanes + 1), *fronted), 0


def _build(target: Target, types: Sequence[ShapedArray], *, problem: Problem) -> Function:
    roles, first = problem.operand_roles, types[0].shape
    lanes, batch = first[: problem.lanes], problem.batch_shape(first)
    images = [a for role, a in zip(roles, types) if role != "kernel" and problem.op in PASSES]
    target = dataclasses.replace(target, split_images=any(split_axes(a, problem) for a in images))
    true_types = [dict(problem.widened).get(role, a.dtype) for role, a in zip(roles, types)]
    p = widening.to_compute(problem).replace(
        operand_dtype=functools.reduce(dtypes.wider, true_types)
    )
    chosen = plan(p, batch, shards.side_by_side(target, lanes=lanes))
    batched = Mapped(tuple(role != "kernel" for role in roles), (p.result_role != "kernel",))
    f = over_shards(lambda *a: [chosen.run(*a)], batched, batch, chosen.shards, target)
    for _ in lanes:
        f = over_axis(f, Mapped((True,) * len(roles), (True,)), target)

    def compute(*arrays: Array) -> list[Array]:
        return [a.astype(problem.dtype) for a in f(*widening.narrow(problem, arrays))]

    return compute


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _batch
jet.jet_rules[primitive] = _taylor  # type: ignore[assignment]
partial_eval.partial_eval_jaxpr_custom_rules[primitive] = checkpoint.follow_policy
lowering.register(primitive, _build)
