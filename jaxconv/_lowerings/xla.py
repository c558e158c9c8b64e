"""XLA's own convolution: cuDNN on NVIDIA GPUs. No other lowering may call it."""

from typing import Any

import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Blocks
from jaxconv._arrays.gemm import mirrored_kernel
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._arrays.schedule import Schedule, padded_bytes
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec import dtypes
from jaxconv._spec.axis import mirrored_padding
from jaxconv._spec.geometry import Geometry, channels_last_numbers
from jaxconv._spec.problem import ROLES, Op, Task

Pairs = list[tuple[int, int]]


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g, (before, padding) = p.geometry, _padding(p)
    stride = list(map(min, g.stride, g.padded))
    window = (stride, padding, None, g.dilation, channels_last_numbers(g.rank))
    return _convolve(pad_zeros(x, before), kernel, window, p, feature_group_count=p.groups)


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g, (before, padding) = p.geometry, _padding(p)
    padding = list(map(mirrored_padding, g.span, padding))
    window = ((1,) * g.rank, padding, _stride(g), g.dilation, channels_last_numbers(g.rank))
    dx = _convolve(dy, mirrored_kernel(kernel, p), window, p, feature_group_count=p.groups)
    return crop(dx, before)


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    g, (before, padding) = p.geometry, _padding(p)
    numbers = channels_last_numbers(g.rank)
    image, weights, _ = ((second, first, *spatial) for first, second, *spatial in numbers)
    window = (
        g.dilation,
        padding,
        None,
        _stride(g),
        lax.ConvDimensionNumbers(image, image, weights),
    )
    return _convolve(pad_zeros(x, before), dy, window, p, batch_group_count=p.groups)


def _padding(p: Task) -> tuple[Pairs, Pairs]:
    """What to pad or crop beforehand, and what to leave to XLA.

    XLA is wrong for some negative padding, which the gradients would also derive from a tail that
    no window reads and from padding wider than a window.
    """
    ours, theirs = [], []
    for given in p.geometry.axes:
        a = given.fitted()
        if p.op is Op.FORWARD and a.high < 0 <= given.high:  # A crop would copy the input.
            a = a.replace(high=0)
        safe = 0 <= a.low < a.span and a.high < a.span
        ours.append((0, min(a.high, 0)) if safe else (a.low, a.high))
        theirs.append((a.low, max(a.high, 0)) if safe else (0, 0))
    return ours, theirs


def _stride(g: Geometry) -> list[int]:
    return [s if n > 1 else 1 for s, n in zip(g.stride, g.out)]


def _convolve(a: Array, b: Array, window: Any, p: Task, **groups: Any) -> Array:
    # XLA merges a pad that comes before into the convolution. In JAX 0.10 it then reads what the
    # pad had cropped.
    a, b = map(lax.optimization_barrier, (a.astype(_compute_type(p)), b.astype(_compute_type(p))))
    return lax.conv_general_dilated(a, b, *window, **groups | {"precision": p.precision})


def _compute_type(p: Task) -> np.dtype:
    same_float = p.operand_dtype == p.dtype and dtypes.kind(p.dtype) == dtypes.FLOAT
    return p.dtype if p.target.has_matrix_units and same_float else p.accumulator


def _schedule(p: Task) -> Schedule:
    size = _compute_type(p).itemsize
    whole = {role: p.elements(role) * size for role in ROLES[p.op]}
    # XLA transposes the operands of a kernel gradient.
    copied = [r for r in whole if p.op is Op.KERNEL_GRAD or whole[r] != p.nbytes(r)]
    padded = any(map(any, _padding(p)[0])) * (padded_bytes(p) or p.nbytes("x"))
    return Schedule.at_once(p, sum(whole[role] for role in copied) + padded)


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.INPUT_GRAD: input_grad, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    partitioned_by_xla=True,
    # On a CPU, its grouped kernel gradient spreads a NaN across the groups.
    one_group_at_a_time=lambda p: p.op is Op.KERNEL_GRAD and p.exact and p.algorithm == "auto",
)
