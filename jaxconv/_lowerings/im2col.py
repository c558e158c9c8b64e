"""The gather and the GEMM, block by block. It computes any problem."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._blocks import Block, materialize
from jaxconv._gather import overlap_add_blocks, window_reader
from jaxconv._lowerings import _shared
from jaxconv._problem import Op, Problem


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    """y = im2col(x) @ W"""
    if _shared.mirrors(p):
        return input_grad(x, _shared.mirrored_kernel(kernel, p), p.mirrored())
    columns = _columns_of(x, p)

    def compute(block: Block) -> Array:
        return _shared.columns_times_kernel(columns(block), kernel, p)

    return schedule(p).blocks.map(compute, (p.features,), p.dtype)


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    """dx = col2im(dy @ W.T)"""
    if _shared.mirrors(p):
        return forward(dy, _shared.mirrored_kernel(kernel, p), p.mirrored())

    def columns(block: Block) -> Array:
        return _shared.dy_times_kernel(block.read(dy), kernel, p)

    blocks = schedule(p).blocks
    return overlap_add_blocks(columns, p.geometry, blocks, p.channels, p.accumulator, p.on_cpu)


def kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    """dW = im2col(x).T @ dy"""
    if _shared.mirrors(p):
        return _mirrored_kernel_grad(x, dy, p)
    return _columns_times_dy(x, lambda block: block.read(dy), p)


def _columns_times_dy(x: Array, rows_of: Callable[[Block], Array], p: Problem) -> Array:
    blocks = _shared.column_schedule(p).blocks
    return _shared.sum_columns_times_dy(_columns_of(x, p), rows_of, blocks, p)


def _mirrored_kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    """From columns of `dy`. Every tap then meets every pixel, with a zero if it does not read it.

    That spreads a NaN or an infinity. So the rare call that has one starts again without them, and
    takes the taps that do read them from columns of `x`. The other taps keep their bits.
    """

    def mirrored(pixels_of: Callable[[Block], Array]) -> Array:
        return _shared.mirrored_kernel(_columns_times_dy(dy, pixels_of, p.mirrored()), p.mirrored())

    def finite_pixels(block: Block) -> Array:
        pixels = block.read(x)
        return jnp.where(jnp.isfinite(pixels), pixels, jnp.zeros((), x.dtype))

    def again() -> Array:
        direct = _columns_times_dy(x, lambda block: block.read(dy), p).reshape(grad.shape)
        return jnp.where(jnp.isfinite(direct), mirrored(finite_pixels), direct)

    grad = mirrored(lambda block: block.read(x))
    return lax.cond(jnp.isfinite(grad).all(), lambda: grad, again)


def _columns_of(x: Array, p: Problem) -> Callable[[Block], Array]:
    gather = window_reader(x, p.geometry, p.on_cpu)

    def columns(block: Block) -> Array:
        summed = p.op is Op.KERNEL_GRAD
        return materialize(
            lambda: block.fresh(gather(block)) if summed else gather(block), p.on_cpu
        )

    return columns


def schedule(p: Problem) -> _shared.Schedule:
    return _shared.column_schedule(p.mirrored() if _shared.mirrors(p) else p)


def obstacle(p: Problem) -> str | None:
    return None
