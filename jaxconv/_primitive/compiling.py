"""What both primitives do when JAX compiles them: find the target, and trace a function for it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxconv._arrays.slices import Function
from jaxconv._spec import PLATFORMS, Target, dtypes


def register(primitive: Primitive, build: Callable[..., Function]) -> None:
    """Has JAX compile `primitive` as the function `build(target, types, **params)`."""
    mlir.register_lowering(primitive, functools.partial(_compile, build, "other"))
    for platform in PLATFORMS:
        mlir.register_lowering(primitive, functools.partial(_compile, build, platform), platform)


def _compile(build: Any, platform: str, ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    module = ctx.module_context
    # An accelerator's runtime has its own CPU compiler for the parts that it gives to the host.
    exported = module.lowering_parameters.for_export or tuple(module.platforms) != ("cpu",)
    target = Target(platform, _automatic_devices(module.axis_context), exported=exported)
    # The function is traced without shardings in its types, and XLA propagates them.
    avals = [ShapedArray(a.shape, a.dtype) for a in ctx.avals_in]
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
        jax.disable_jit(False),
        dtypes.enabled(*(a.dtype for a in (*avals, *ctx.avals_out))),
    ):
        compute = build(target, ctx.avals_in, **params)
        return mlir.lower_fun(compute)(ctx.replace(avals_in=avals), *operands)


def _automatic_devices(context: Any) -> int:
    if isinstance(context, mlir.SPMDAxisContext):
        mesh = context.mesh.shape
        return math.prod(mesh[name] for name in mesh if name not in context.manual_axes)
    return context.num_devices


def eagerly(bind: Callable[..., Any], name: str, static: Any, *operands: Any) -> Any:
    """`bind(static, *operands)` outside any trace, compiled."""
    # On finding a NaN, jit would run its function again without jit, and so come back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = jax.jit(bind, static_argnums=0)(static, *operands)
    finders: dict[str, np.ufunc] = {"nan": np.isnan, "inf": np.isinf}
    for kind, find in finders.items():
        found = (find(a).any() for a in jax.tree.leaves(results))
        if getattr(jax.config, f"jax_debug_{kind}s") and any(found):
            raise FloatingPointError(f"invalid value ({kind}) encountered in jaxconv ({name})")
    return results
