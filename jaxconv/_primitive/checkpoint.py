"""Lets the policies of `jax.checkpoint` treat a pass as they treat lax's convolution."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.ad_checkpoint import Offloadable, Recompute
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval

from jaxconv._spec import PASSES, Op, Problem, channels_last_numbers


def register(primitive: Primitive, problem_of: Callable[[dict[str, Any]], Problem | None]) -> None:
    """`problem_of` finds the pass, if any, in the primitive's parameters."""
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = functools.partial(_place, problem_of)


def _place(
    problem_of: Callable[[dict[str, Any]], Problem | None],
    policy: Callable[..., Any],
    unknown: Sequence[bool],
    present: Sequence[bool],
    eqn: JaxprEqn,
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Any]]:
    """Places `eqn` in the forward program, the backward one, or both.

    The flags say which operands are `unknown` going forward, and which are `present` going
    backward. It returns the equation for each program, the same flags for the results, and the
    values to save.
    """
    needed = [v for v, there in zip(eqn.invars, present) if not there]
    yes, no = [True] * len(eqn.outvars), [False] * len(eqn.outvars)
    if any(unknown):
        return None, eqn, yes, yes, needed
    p, types = problem_of(eqn.params), [v.aval for v in eqn.invars]
    if p and p.op in PASSES:
        verdict = policy(lax.conv_general_dilated_p, *types[:2], **_as_lax_params(p))
    else:
        verdict = policy(eqn.primitive, *types, **eqn.params)
    if isinstance(verdict, Offloadable):
        store, load = _offload(eqn, verdict)
        return store, load, no, yes, load.invars
    if not verdict or isinstance(verdict, type(Recompute)):
        return eqn, eqn, no, yes, needed
    return eqn, None, no, no, []


def _offload(eqn: JaxprEqn, route: Offloadable) -> tuple[JaxprEqn, JaxprEqn]:
    """`eqn` with copies of its results elsewhere, and the equation that fetches those copies."""

    def move(a: Any, kind: str) -> Any:
        space = jax.memory.Space.Host if kind == "pinned_host" else jax.memory.Space.Device
        return jax.device_put(a, space)

    def compute(*operands: Array) -> tuple[Any, Any]:
        result = eqn.primitive.bind(*operands, **eqn.params)
        return result, move(result, route.dst)

    with eqn.ctx.manager:
        (store,) = jax.make_jaxpr(jax.jit(compute))(*(v.aval for v in eqn.invars)).eqns
        copies = store.outvars[len(eqn.outvars) :]
        (load,) = jax.make_jaxpr(lambda a: move(a, route.src))([v.aval for v in copies]).eqns
    return (
        store.replace(invars=eqn.invars, outvars=[*eqn.outvars, *copies]),
        load.replace(invars=[*copies], outvars=eqn.outvars),
    )


def _as_lax_params(p: Problem) -> dict[str, Any]:
    """The layer in lax's words, for policies that look further than the primitive."""
    g = p.geometry.mirrored() if p.op is Op.INPUT_GRAD else p.geometry
    return {
        "window_strides": g.stride,
        "padding": tuple(g.padding),
        "lhs_dilation": g.inflation,
        "rhs_dilation": g.dilation,
        "dimension_numbers": channels_last_numbers(g.rank),
        "feature_group_count": p.groups,
        "batch_group_count": 1,
        "precision": p.precision,
        "preferred_element_type": p.dtype,
        "out_sharding": None,
    }
