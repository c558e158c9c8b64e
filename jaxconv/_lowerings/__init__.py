"""The ways to compute the three passes, one module each.

A lowering sees one batch axis, channels last, zero padding, operands of one dtype and no
sharding. It returns `p.dtype` or `p.accumulator`, in any shape that reshapes to the result's.
"""

from typing import Protocol

from jax import Array

from jaxconv._lowerings import depthwise, grouped, im2col, planar, reshape, winograd, xla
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
    lowering = LOWERINGS[name]
    compute = {
        Op.FORWARD: lowering.forward,
        Op.INPUT_GRAD: lowering.input_grad,
        Op.KERNEL_GRAD: lowering.kernel_grad,
    }[p.op]
    result = compute(a.astype(p.operand_dtype), b.astype(p.operand_dtype), p)
    return result.astype(p.dtype).reshape(p.shape(ROLES[p.op][-1], (p.batch,)))
