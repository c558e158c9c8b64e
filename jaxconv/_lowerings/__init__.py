"""The ways to compute the three passes, one module each.

A lowering sees one batch axis, channels last, zero padding, operands of one dtype and no
sharding. It returns `p.dtype` or `p.accumulator`, in any shape that reshapes to the result's.
"""

import functools
from typing import Protocol

from jax import Array

from jaxconv._lowerings import (
    _per_group,
    depthwise,
    grouped,
    im2col,
    planar,
    reshape,
    winograd,
    xla,
)
from jaxconv._lowerings._shared import Schedule
from jaxconv._problem import ROLES, Op, Problem


class Lowering(Protocol):
    def obstacle(self, p: Problem) -> str | None:
        """Why this lowering cannot compute the passes of `p`, if so."""

    def schedule(self, p: Problem) -> Schedule:
        """The blocks in which it computes the pass `p.op`."""

    def forward(self, x: Array, kernel: Array, p: Problem) -> Array: ...

    def input_grad(self, dy: Array, kernel: Array, p: Problem) -> Array: ...

    def kernel_grad(self, x: Array, dy: Array, p: Problem) -> Array: ...


LOWERINGS: dict[str, Lowering] = {
    "im2col": im2col,
    "reshape": reshape,
    "depthwise": depthwise,
    "grouped": grouped,
    "planar": planar,
    "winograd": winograd,
    "xla": xla,
}


def run(name: str, p: Problem, a: Array, b: Array) -> Array:
    if _loops_over_groups(name, p):
        return _per_group.run(functools.partial(run, name), p, a, b)
    lowering = LOWERINGS[name]
    compute = {
        Op.FORWARD: lowering.forward,
        Op.INPUT_GRAD: lowering.input_grad,
        Op.KERNEL_GRAD: lowering.kernel_grad,
    }[p.op]
    result = compute(a.astype(p.operand_dtype), b.astype(p.operand_dtype), p)
    return result.astype(p.dtype).reshape(p.shape(ROLES[p.op][-1], (p.batch,)))


def schedule(name: str, p: Problem) -> Schedule:
    schedule_of = LOWERINGS[name].schedule
    return _per_group.schedule(schedule_of, p) if _loops_over_groups(name, p) else schedule_of(p)


def _loops_over_groups(name: str, p: Problem) -> bool:
    """`planar` knows no groups. Off the CPU, the others are better off with a batched GEMM."""
    return p.groups > 1 and (name == "planar" or (p.on_cpu and name in ("im2col", "reshape")))
