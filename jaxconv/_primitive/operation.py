"""The primitive of the passes and the patch operations: its types, `vmap` rule and program."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxconv._arrays import workarounds
from jaxconv._arrays.slices import Function
from jaxconv._planner import shards
from jaxconv._planner.choose import plan
from jaxconv._primitive import checkpoint, compiling, folding, widening
from jaxconv._primitive.leading_axes import Mapped, over_axis, over_shards
from jaxconv._spec import PASSES, Op, Problem, Target, dtypes, is_symbolic

primitive = Primitive("jaxconv")


def bind(p: Problem, *operands: Array) -> Array:
    return primitive.bind(*operands, problem=p)


def sharded_like(a: Array, aval: Any) -> Array:
    """`a`, with the sharding of the type `aval` if that is on an explicit mesh."""
    if aval.sharding.mesh.explicit_axes and jax.typeof(a).sharding != aval.sharding:
        return workarounds.reshard(a, aval.sharding)
    return a


def gathered(a: Array, axes: Sequence[int]) -> Array:
    """`a`, whole along `axes` if an explicit mesh splits them. JAX cannot lengthen a split axis."""
    aval = jax.typeof(a)
    names = [None if i in axes else name for i, name in enumerate(aval.sharding.spec.partitions)]
    spec = aval.sharding.spec.update(partitions=names)
    return sharded_like(a, aval.update(sharding=aval.sharding.update(spec=spec)))


@primitive.def_impl
def _eager(*operands: Array, problem: Problem) -> Array:
    return compiling.eagerly(bind, problem.op.value, problem, *operands)


@primitive.def_abstract_eval
def _result_type(*operands: ShapedArray, problem: Problem) -> ShapedArray:
    """On an explicit mesh, lanes, batch axes and a pass's spatial axes keep their sharding."""
    require_whole(operands)
    first, role = operands[0], problem.result_role
    batch = () if role == "kernel" else problem.batch_shape(first.shape)
    shape = (*first.shape[: problem.lanes], *problem.shape(role, batch))
    kept = problem.lanes + len(batch)
    names = [*first.sharding.spec.partitions[:kept], *[None] * (len(shape) - kept)]
    if problem.op in PASSES and role != "kernel":
        for axis, parts in split_axes(first, problem).items():
            names[axis] = None if shape[axis] % parts else first.sharding.spec.partitions[axis]
    mesh = operands[-1].sharding.mesh if first.sharding.mesh.empty else first.sharding.mesh
    sharding = jax.NamedSharding(mesh, jax.P(*names))
    return first.update(shape=shape, dtype=problem.dtype, weak_type=False, sharding=sharding)


def require_whole(operands: Sequence[ShapedArray]) -> None:
    for a in operands:
        if a.sharding.spec.unreduced or a.manual_axis_type.unreduced:
            raise TypeError(
                f"an operand of type {a.str_short()} is an unreduced sum. Add up its parts first, "
                "with jax.reshard or jax.lax.psum."
            )


def parts_per_axis(aval: Any) -> list[int]:
    """Into how many parts its type splits each axis of an array."""
    sizes, partitions = aval.sharding.mesh.shape, aval.sharding.spec.partitions
    return [math.prod(sizes[name] for name in jax.tree.leaves(names)) for names in partitions]


def split_axes(image: Any, p: Problem) -> dict[int, int]:
    """For each spatial axis that its type splits over devices, the number of parts."""
    parts = parts_per_axis(image)
    spatial = range(image.ndim - 1 - p.geometry.rank, image.ndim - 1)
    return {axis: parts[axis] for axis in spatial if parts[axis] > 1}


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence[Any], *, problem: Problem) -> Any:
    """`vmap` adds a batch axis if it can, or else channels, or else lanes."""
    roles, (factors, changes) = problem.operand_roles, problem.split_operands(dims)
    if all(dim is None for dim in dims):
        return bind(problem, *operands), None

    def at_front(a: Array, dim: Any) -> Array:
        return batching.bdim_at_front(a, dim, axis.size, axis.explicit_mesh_axis)

    if problem.op is not Op.KERNEL_GRAD and factors[0] is not None and set(factors[1:]) <= {None}:
        arrays = (
            a if role == "kernel" else jnp.moveaxis(at_front(a, dim), 0, problem.lanes)
            for role, a, dim in zip(roles, operands, dims)
        )
        return bind(problem, *arrays), problem.lanes
    foldable = axis.explicit_mesh_axis is None and not is_symbolic(axis.size)
    if foldable and None in factors and all(dim is None for dim in changes):
        return folding.into_channels(bind, problem, operands, dims)
    fronted = []
    for role, a, dim in zip(roles, operands, dims):
        if dim is None:
            problem, a = widening.widen(problem, role, a)
        fronted.append(at_front(a, dim))
    return bind(problem.replace(lanes=problem.lanes + 1), *fronted), 0


def _build(target: Target, types: Sequence[ShapedArray], *, problem: Problem) -> Function:
    roles, first = problem.operand_roles, types[0].shape
    lanes, batch = first[: problem.lanes], problem.batch_shape(first)
    factors = list(zip(roles, problem.split_operands(types)[0]))
    images = [a for role, a in factors if role != "kernel" and problem.op in PASSES]
    target = dataclasses.replace(target, split_images=any(split_axes(a, problem) for a in images))
    true_types = [dict(problem.widened).get(role, a.dtype) for role, a in factors]
    p = widening.to_compute(problem).replace(
        operand_dtype=functools.reduce(dtypes.wider, true_types),
        mixed_bytes=dtypes.are_mixed_bytes(*true_types),
    )
    chosen = plan(p, batch, shards.side_by_side(target, lanes=lanes))
    batched = Mapped(tuple(role != "kernel" for role in roles), (p.result_role != "kernel",))
    f = over_shards(lambda *a: [chosen.run(*a)], batched, batch, chosen.shards, target)
    for _ in lanes:
        f = over_axis(f, Mapped((True,) * len(roles), (True,)), target)

    def compute(*arrays: Array) -> list[Array]:
        return [a.astype(problem.dtype) for a in f(*widening.narrow(problem, arrays))]

    return compute


batching.fancy_primitive_batchers[primitive] = _batch
checkpoint.register(primitive, lambda params: params["problem"])
compiling.register(primitive, _build)
