"""The `jax.custom_vjp` rules that define the gradients.

The three passes are the partial derivatives of one trilinear form, sum(conv(x, kernel) * y), so the
gradients of each are the other two. `im2col` and `col2im` are each other's gradient. In each rule,
`run(op, *operands, like=a)` computes the operation `op`, with the same windows, as the gradient of
`a`. It binds the primitive, so the planner chooses how it runs, and it can be differentiated again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxconv._primitive.operation import bind, sharded_like
from jaxconv._spec import Op, Problem

Run = Callable[..., Array]


def conv_vjp(run: Run, x: Array, kernel: Array, dy: Array) -> tuple[Array, ...]:
    """For y = im2col(x) @ W: dx = col2im(dy @ W.T), and dW = im2col(x).T @ dy."""
    return run(Op.INPUT_GRAD, dy, kernel, like=x), run(Op.KERNEL_GRAD, x, dy, like=kernel)


def conv_transpose_vjp(run: Run, y: Array, kernel: Array, dx: Array) -> tuple[Array, ...]:
    """For x = col2im(y @ W.T): dy = im2col(dx) @ W, and dW = im2col(dx).T @ y."""
    return run(Op.FORWARD, dx, kernel, like=y), run(Op.KERNEL_GRAD, dx, y, like=kernel)


def conv_kernel_grad_vjp(run: Run, x: Array, y: Array, dw: Array) -> tuple[Array, ...]:
    """For W = im2col(x).T @ y: dx = col2im(y @ dW.T), and dy = im2col(x) @ dW."""
    return run(Op.INPUT_GRAD, y, dw, like=x), run(Op.FORWARD, x, dw, like=y)


def im2col_vjp(run: Run, x: Array, dcolumns: Array) -> tuple[Array, ...]:
    """dx = col2im(dcolumns)"""
    return (run(Op.COL2IM, dcolumns, like=x),)


def col2im_vjp(run: Run, columns: Array, dx: Array) -> tuple[Array, ...]:
    """dcolumns = im2col(dx)"""
    return (run(Op.IM2COL, dx, like=columns),)


def _with_rule(rule: Callable[..., tuple[Array, ...]]) -> jax.custom_vjp:
    def backward(p: Problem, operands: Sequence[Array], ct: Array) -> tuple[Any, ...]:
        factors, changes = p.split_operands(operands)

        def run(op: Op, *arrays: Array, like: Array) -> Array:
            # A gradient's type is unreduced over the mesh axes where its operand's is reduced.
            aval = jax.typeof(like).to_ct_aval()
            return sharded_like(bind(p.replace(op=op, dtype=aval.dtype), *arrays, *changes), aval)

        return *rule(run, *factors, ct), *(None for _ in changes)

    f = jax.custom_vjp(bind, nondiff_argnums=(0,))
    f.defvjp(lambda p, *operands: (bind(p, *operands), operands), backward)
    return f


WITH_CUSTOM_VJP = {
    Op.FORWARD: _with_rule(conv_vjp),
    Op.INPUT_GRAD: _with_rule(conv_transpose_vjp),
    Op.KERNEL_GRAD: _with_rule(conv_kernel_grad_vjp),
    Op.IM2COL: _with_rule(im2col_vjp),
    Op.COL2IM: _with_rule(col2im_vjp),
}
