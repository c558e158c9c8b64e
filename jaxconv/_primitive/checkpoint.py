"""Lets the policies of `jax.checkpoint` treat a pass as they treat lax's convolution."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.ad_checkpoint import Offloadable, Recompute
from jax.extend.core import JaxprEqn

from jaxconv._spec.geometry import channels_last_numbers
from jaxconv._spec.problem import PASSES, Op, Problem


def follow_policy(
    policy: Callable[..., Any], unknown: Sequence[bool], present: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Any]]:
    """Places `eqn` in the forward program, the backward one, or both.

    Returns its equation in each, whether the result is `unknown` going forward and `present` going
    backward, and the values to save.
    """
    needed = [v for v, there in zip(eqn.invars, present) if not there]
    if any(unknown):
        return None, eqn, [True], [True], needed
    p, types = eqn.params["problem"], [v.aval for v in eqn.invars]
    if p.op in PASSES:
        verdict = policy(lax.conv_general_dilated_p, *types, **_as_lax_params(p))
    else:
        verdict = policy(eqn.primitive, *types, **eqn.params)
    if isinstance(verdict, Offloadable):
        store, load = _offload(eqn, verdict)
        return store, load, [False], [True], load.invars
    if not verdict or isinstance(verdict, type(Recompute)):
        return eqn, eqn, [False], [True], needed
    return eqn, None, [False], [False], []


def _offload(eqn: JaxprEqn, route: Offloadable) -> tuple[JaxprEqn, JaxprEqn]:
    """`eqn` with a copy of its result elsewhere, and the equation that fetches that copy."""

    def move(a: Array, kind: str) -> Array:
        space = jax.memory.Space.Host if kind == "pinned_host" else jax.memory.Space.Device
        return jax.device_put(a, space)

    def compute(*operands: Array) -> tuple[Array, Array]:
        result = eqn.primitive.bind(*operands, **eqn.params)
        return result, move(result, route.dst)

    with eqn.ctx.manager:
        (store,) = jax.make_jaxpr(jax.jit(compute))(*(v.aval for v in eqn.invars)).eqns
        copy = store.outvars[1]
        (load,) = jax.make_jaxpr(lambda a: move(a, route.src))(copy.aval).eqns
    return (
        store.replace(invars=eqn.invars, outvars=[*eqn.outvars, copy]),
        load.replace(invars=[copy], outvars=eqn.outvars),
    )


def _as_lax_params(p: Problem) -> dict[str, Any]:
    """The layer in lax's words, for policies that look further than the primitive."""
    g = p.geometry
    inflation = tuple(axis.inflation for axis in g.axes)
    transposed = p.op is Op.INPUT_GRAD
    window = g.mirrored() if transposed else g
    return {
        "window_strides": inflation if transposed else g.stride,
        "padding": tuple(window.padding),
        "lhs_dilation": g.stride if transposed else inflation,
        "rhs_dilation": g.dilation,
        "dimension_numbers": channels_last_numbers(g.rank),
        "feature_group_count": p.groups,
        "batch_group_count": 1,
        "precision": p.precision,
        "preferred_element_type": p.dtype,
        "out_sharding": None,
    }
