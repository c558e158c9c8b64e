"""One primitive for all five operations, with its rules for JAX's transformations."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxconv import _checkpoint, _dtypes, _widening
from jaxconv._partition import partitioned
from jaxconv._problem import ROLES, Op, Problem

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
    if aval.sharding.mesh.explicit_axes and jax.typeof(result).sharding != aval.sharding:
        return jax.sharding.reshard(result, aval.sharding)
    return result


@primitive.def_impl
def _eager(*operands: Array, problem: Problem) -> Array:
    # On finding a NaN, jit would run its function again without jit, and so come back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        result = jax.jit(bind, static_argnums=0)(problem, *operands)
    for name, find in [("nan", np.isnan), ("inf", np.isinf)]:
        if getattr(jax.config, f"jax_debug_{name}s") and find(result).any():
            raise FloatingPointError(
                f"invalid value ({name}) encountered in jaxconv ({problem.op.value})"
            )
    return result


@primitive.def_abstract_eval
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
    saved = _widening.narrow(problem, operands)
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
    fronted = []
    for role, a, dim in zip(ROLES[problem.op], operands, dims):
        if dim is None:
            problem, a = _widening.widen(problem, role, a)
        fronted.append(batching.bdim_at_front(a, dim, axis.size, axis.explicit_mesh_axis))
    return bind(problem.replace(lanes=problem.lanes + 1), *fronted), 0


def _automatic_devices(context: Any) -> int:
    """Over how many devices XLA may spread an array. Inside `shard_map` that is one."""
    if isinstance(context, mlir.SPMDAxisContext):
        mesh = context.mesh.shape
        return math.prod(mesh[name] for name in mesh if name not in context.manual_axes)
    return context.num_devices


def _lower(ctx: Any, *operands: Any, problem: Problem, platform: str) -> Any:
    devices = _automatic_devices(ctx.module_context.axis_context)

    def compute(*arrays: Array) -> Array:
        narrow = _widening.narrow(problem, arrays)
        types = [jax.typeof(a) for a in narrow]
        run = partitioned(_widening.to_compute(problem), types, platform, devices)
        return run(*narrow).astype(problem.dtype)

    # The lowerings are traced without shardings in their types, and XLA propagates them.
    avals = [ShapedArray(a.shape, a.dtype) for a in ctx.avals_in]
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
        jax.disable_jit(False),
        _dtypes.enabled(problem.dtype, *(a.dtype for a in avals)),
    ):
        return mlir.lower_fun(compute, multiple_results=False)(
            ctx.replace(avals_in=avals), *operands
        )


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _batch
jet.jet_rules[primitive] = _taylor  # type: ignore[assignment]
partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _checkpoint.follow_policy
mlir.register_lowering(primitive, functools.partial(_lower, platform="other"))
for _platform in ("cpu", "gpu", "tpu"):
    mlir.register_lowering(primitive, functools.partial(_lower, platform=_platform), _platform)
