"""The gather and the GEMM, block by block. It computes any problem."""

from jax import Array

from jaxconv._blocks import Block
from jaxconv._gather import gather_windows, overlap_add_blocks
from jaxconv._lowerings import _shared
from jaxconv._problem import Op, Problem


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    """y = im2col(x) @ W"""

    def compute(block: Block) -> Array:
        return _shared.columns_times_kernel(gather_windows(x, p.geometry, block), kernel, p)

    return schedule(p).blocks.map(compute, (p.features,), p.dtype)


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    """dx = col2im(dy @ W.T)"""
    if _mirrors(p):
        return forward(dy, _shared.mirrored_kernel(kernel, p), p.mirrored())

    def columns(block: Block) -> Array:
        return _shared.dy_times_kernel(block.read(dy), kernel, p)

    return overlap_add_blocks(columns, p.geometry, schedule(p).blocks, p.channels, p.accumulator)


def kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    """dW = im2col(x).T @ dy"""
    return _shared.sum_columns_times_dy(
        lambda block: gather_windows(x, p.geometry, block), dy, schedule(p).blocks, p
    )


def _mirrors(p: Problem) -> bool:
    """At stride 1 the input gradient is a forward pass; take it unless its columns are wider."""
    return p.op is Op.INPUT_GRAD and p.geometry.unit_stride and p.features <= p.channels


def schedule(p: Problem) -> _shared.Schedule:
    return _shared.column_schedule(p.mirrored() if _mirrors(p) else p)


def obstacle(p: Problem) -> str | None:
    return None
