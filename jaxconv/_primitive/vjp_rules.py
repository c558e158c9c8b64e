"""The `jax.custom_vjp` rules that define the gradients.

A convolution has three passes, and the gradients of each are the other two. `im2col` and `col2im`
are each other's gradient. Every formula binds the primitive, so it runs as the planner sees fit,
and can be differentiated again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxconv._primitive.operation import bind, gradient
from jaxconv._spec.problem import Op, Problem


def _forward(p: Problem, x: Array, kernel: Array, like: Array) -> Array:
    """y = im2col(x) @ W"""
    return gradient(p, Op.FORWARD, _type_for(like), x, kernel)


def _input_grad(p: Problem, dy: Array, kernel: Array, like: Array) -> Array:
    """dx = col2im(dy @ W.T), which is the transposed convolution."""
    return gradient(p, Op.INPUT_GRAD, _type_for(like), dy, kernel)


def _kernel_grad(p: Problem, x: Array, dy: Array, like: Array) -> Array:
    """dW = im2col(x).T @ dy"""
    return gradient(p, Op.KERNEL_GRAD, _type_for(like), x, dy)


def conv_vjp(p: Problem, operands: Sequence[Array], dy: Array) -> tuple[Array, ...]:
    x, kernel = operands
    return _input_grad(p, dy, kernel, like=x), _kernel_grad(p, x, dy, like=kernel)


def conv_transpose_vjp(p: Problem, operands: Sequence[Array], dx: Array) -> tuple[Array, ...]:
    y, kernel = operands
    return _forward(p, dx, kernel, like=y), _kernel_grad(p, dx, y, like=kernel)


def conv_kernel_grad_vjp(p: Problem, operands: Sequence[Array], dw: Array) -> tuple[Array, ...]:
    x, y = operands
    return _input_grad(p, y, dw, like=x), _forward(p, x, dw, like=y)


def im2col_vjp(p: Problem, operands: Sequence[Array], dcolumns: Array) -> tuple[Array, ...]:
    """dx = col2im(dcolumns)"""
    return (gradient(p, Op.COL2IM, _type_for(operands[0]), dcolumns),)


def col2im_vjp(p: Problem, operands: Sequence[Array], dx: Array) -> tuple[Array, ...]:
    """dcolumns = im2col(dx)"""
    return (gradient(p, Op.IM2COL, _type_for(operands[0]), dx),)


def _type_for(operand: Array) -> Any:
    """The type of its gradient, which is unreduced over the mesh axes where it is reduced."""
    return jax.typeof(operand).to_ct_aval()


def _with_rule(rule: Callable[..., Any]) -> jax.custom_vjp:
    f = jax.custom_vjp(bind, nondiff_argnums=(0,))
    f.defvjp(lambda p, *operands: (bind(p, *operands), operands), rule)
    return f


WITH_CUSTOM_VJP = {
    Op.FORWARD: _with_rule(conv_vjp),
    Op.INPUT_GRAD: _with_rule(conv_transpose_vjp),
    Op.KERNEL_GRAD: _with_rule(conv_kernel_grad_vjp),
    Op.IM2COL: _with_rule(im2col_vjp),
    Op.COL2IM: _with_rule(col2im_vjp),
}
