"""XLA's own convolution: cuDNN on NVIDIA GPUs. No other lowering may call it.

On an accelerator each pass is written as lax and its gradients write it. XLA recognises cuDNN's
two gradients by that pattern, and runs anything else as a forward pass over a padded copy.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Blocks
from jaxconv._arrays.gemm import gemm_type, mirrored_kernel
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._arrays.schedule import Schedule, padded_bytes
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec import dtypes
from jaxconv._spec.axis import mirrored_padding
from jaxconv._spec.geometry import channels_last_numbers
from jaxconv._spec.problem import ROLES, Op, Task

Pairs = list[tuple[int, int]]


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g, (before, padding) = p.geometry, _padding(p)
    window = (_stride(p), padding, g.inflation, g.dilation, channels_last_numbers(g.rank))
    x, kernel = _shielded(pad_zeros(x, before), kernel, p)
    return _convolve(x, kernel, window, p, feature_group_count=p.groups)


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g, (before, padding) = p.geometry, _padding(p)
    numbers = channels_last_numbers(g.rank)
    if p.target.has_matrix_units:
        by_group = kernel.astype(_types(p)[0]).reshape(*kernel.shape[:-1], p.groups, -1)
        kernel = lax.rev(lax.collapse(by_group.swapaxes(-2, -3), -3, -1), range(g.rank))
        numbers = numbers._replace(rhs_spec=_exchanged(numbers.rhs_spec))
    else:
        kernel = mirrored_kernel(kernel, p)
    padding = list(map(mirrored_padding, g.span, padding))
    window = (g.inflation, padding, _stride(p), g.dilation, numbers)
    dy, kernel = _shielded(dy, kernel, p)
    return crop(_convolve(dy, kernel, window, p, feature_group_count=p.groups), before)


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    g, (before, padding) = p.geometry, _padding(p)
    x, dy = _shielded(pad_zeros(x, before), dy, p)  # Behind a transpose, it would cost a copy.
    numbers = channels_last_numbers(g.rank)
    window = (g.dilation, padding, g.inflation, _stride(p))
    if p.target.has_matrix_units:
        image, weights, _ = map(_exchanged, numbers)
        numbers = lax.ConvDimensionNumbers(image, image, weights)
        return _convolve(x, dy, (*window, numbers), p, batch_group_count=p.groups)
    # A CPU is fast only for channels last, and XLA transposes the operands to suit only at the top
    # of a program. Inside a `scan` or a `cond`, lax's axis order is 200 times slower.
    x, dy = x.swapaxes(0, -1), jnp.moveaxis(dy, 0, -2)
    return jnp.moveaxis(_convolve(x, dy, (*window, numbers), p, batch_group_count=p.groups), 0, -2)


def _exchanged(spec: Any) -> tuple[int, ...]:
    return (spec[1], spec[0], *spec[2:])


def _padding(p: Task) -> tuple[Pairs, Pairs]:
    """What to pad or crop beforehand, and what to leave to XLA.

    XLA is wrong for some negative padding, which the gradients would also derive from padding wider
    than a window. They derive it from a tail that no window reads too, which only a CPU gets wrong.
    """
    ours, theirs = [], []
    for given in p.geometry.axes:
        a = given.fitted()
        if p.op is Op.FORWARD and p.target.has_matrix_units:
            a = given
        elif p.op is Op.FORWARD and a.high < 0 <= given.high:  # A crop would copy the input.
            a = a.replace(high=0)
        safe = 0 <= a.low < a.span and a.high < a.span
        if p.target.has_matrix_units and min(given.low, given.high) >= 0:
            tail, safe = 0, safe or p.op is Op.FORWARD
        else:
            tail = min(a.high, 0)
        ours.append((0, tail) if safe else (a.low, a.high))
        theirs.append((a.low, a.high - tail) if safe else (0, 0))
    return ours, theirs


def _stride(p: Task) -> list[int]:
    g = p.geometry
    if p.op is Op.FORWARD or p.target.has_matrix_units:
        return list(map(min, g.stride, g.padded))
    return [s if n > 1 else 1 for s, n in zip(g.stride, g.out)]


def _shielded(a: Array, b: Array, p: Task) -> tuple[Array, Array]:
    """The operands in the type that is multiplied, and safe from what comes before them."""
    operand, _ = _types(p)
    a, b = a.astype(operand), b.astype(operand)
    # XLA merges a pad that comes before into the convolution. Before JAX 0.12 it can then read what
    # the pad had cropped. On an accelerator a barrier may cost a fusion, so only those get one.
    if not p.target.has_matrix_units:
        a, b = map(lax.optimization_barrier, (a, b))
    elif jax.__version_info__ < (0, 12):
        a = lax.optimization_barrier(a)
    return a, b


def _convolve(a: Array, b: Array, window: Any, p: Task, **options: Any) -> Array:
    options |= {"precision": p.precision, "preferred_element_type": _types(p)[1]}
    return lax.conv_general_dilated(a, b, *window, **options)


def _types(p: Task) -> tuple[np.dtype, np.dtype]:
    """Of the operands and of the result. An accelerator sums 16-bit floats in float32 unasked."""
    if not p.target.has_matrix_units:
        return p.accumulator, p.accumulator
    operand = gemm_type(p.operand_dtype, p)
    # cuDNN returns the type that it is given, so a wide result would cost a copy of both operands.
    # A part of a bfloat16 sum is rounded instead, as in lax. A float16 one could overflow.
    rounds_parts = p.target.calls_cudnn and p.final_dtype == operand == jnp.bfloat16
    narrow = dtypes.is_narrow_float(operand) and (p.dtype == operand or rounds_parts)
    return operand, operand if narrow else p.accumulator


def _available(p: Task) -> bool:
    g = p.geometry
    if g.inflated and (not p.target.has_matrix_units or any(map(any, _padding(p)[0]))):
        return False
    return not (p.target.calls_cudnn and _cudnn_refuses(p))


def _cudnn_refuses(p: Task) -> bool:
    g = p.geometry
    one_axis = sum(n > 1 for n in g.padded) <= 1
    # It is reported to find no algorithm for this layer.
    unsupported = p.operand_dtype == jnp.bfloat16 and min(max(g.stride), max(g.dilation)) > 1
    return dtypes.kind(p.operand_dtype) < dtypes.FLOAT or g.rank > 3 or (one_axis and unsupported)


def _schedule(p: Task) -> Schedule:
    operand, result = _types(p)
    whole = {role: p.elements(role) * operand.itemsize for role in p.operand_roles}
    whole[p.result_role] = p.elements(p.result_role) * result.itemsize
    transposed = p.op is Op.KERNEL_GRAD and not p.target.has_matrix_units
    copied = [role for role in ROLES[p.op] if transposed or whole[role] != p.nbytes(role)]
    padded = any(map(any, _padding(p)[0])) * (padded_bytes(p) or p.nbytes("x"))
    return Schedule.at_once(p, sum(whole[role] for role in copied) + padded)


def _one_group_at_a_time(p: Task) -> bool:
    """On a CPU, its grouped kernel gradient spreads a NaN across the groups."""
    chosen_as_exact = p.exact and p.algorithm == "auto"
    return p.op is Op.KERNEL_GRAD and chosen_as_exact and not p.target.has_matrix_units


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.INPUT_GRAD: input_grad, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    available=_available,
    partitioned_by_xla=True,
    drops_taps=lambda p: not p.target.has_matrix_units,
    one_group_at_a_time=_one_group_at_a_time,
)
