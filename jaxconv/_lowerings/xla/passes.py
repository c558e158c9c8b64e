"""XLA's own convolution: cuDNN on NVIDIA GPUs. No other lowering may call it.

On an accelerator each pass is written as lax and its gradients write it. XLA recognises cuDNN's
two gradients by that pattern, and runs anything else as a forward pass over a padded copy.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import kernels, own_calls
from jaxconv._arrays.blocks import Blocks
from jaxconv._arrays.gemm import can_win, gemm_type
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._arrays.schedule import Schedule, padded_bytes
from jaxconv._arrays.workarounds import apart_from_convolution
from jaxconv._lowerings.interface import Lowering
from jaxconv._lowerings.xla import on_cpu
from jaxconv._spec import PASSES, ROLES, KernelForm, Op, Task, channels_last_numbers, dtypes

Pairs = list[tuple[int, int]]


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g, (before, padding) = p.geometry, _padding(p)
    window = (_stride(p), padding, g.inflation, g.dilation, channels_last_numbers(g.rank))
    x, kernel = _shielded(pad_zeros(x, before), kernel, p)
    kernel = kernels.converted(kernel, g.rank, p.kernel_form)
    return _convolve(x, kernel, window, p, feature_group_count=p.groups)


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g, (before, padding) = p.geometry, _padding(p)
    numbers, form = channels_last_numbers(g.rank), p.kernel_form
    if not p.target.is_cpu:
        kernel = kernels.converted(kernel, g.rank, form, KernelForm(flipped=form.flipped))
        by_group = kernel.astype(_types(p)[0]).reshape(*kernel.shape[:-1], p.groups, -1)
        kernel = lax.collapse(by_group.swapaxes(-2, -3), -3, -1)
        kernel = kernel if form.flipped else lax.rev(kernel, range(g.rank))
        numbers = numbers._replace(rhs_spec=_exchanged(numbers.rhs_spec))
    dy, kernel = _shielded(dy, kernel, p)
    kernel = kernels.mirrored(kernel, p) if p.target.is_cpu else kernel
    padding = [(span - 1 - low, span - 1 - high) for span, (low, high) in zip(g.span, padding)]
    window = (g.inflation, padding, _stride(p), g.dilation, numbers)
    return crop(_convolve(dy, kernel, window, p, feature_group_count=p.groups), before)


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    g, (before, padding) = p.geometry, _padding(p)
    x, dy = _shielded(pad_zeros(x, before), dy, p)
    numbers = channels_last_numbers(g.rank)
    window = (g.dilation, padding, g.inflation, _stride(p))
    if not p.target.is_cpu:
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

    XLA gets some negative padding wrong, so it must never see any. The gradients turn padding
    that is wider than a window into negative padding. They do the same for pixels at the end that
    no window reads, a case that XLA gets wrong only on a CPU.
    """
    ours, theirs = [], []
    for given in p.geometry.axes:
        a = given.fitted()
        if not p.target.is_cpu and given.high < 0 and given.replace(high=0).out == given.out > 1:
            given = given.replace(high=0)  # It crops only pixels that no window would reach.
        if p.op is Op.FORWARD and not p.target.is_cpu:
            a = given
        elif p.op is Op.FORWARD and a.high < 0 <= given.high:  # A crop would copy the input.
            a = a.replace(high=0)
        safe = 0 <= a.low < a.span and a.high < a.span
        if not p.target.is_cpu and min(given.low, given.high) >= 0:
            tail, safe = 0, safe or p.op is Op.FORWARD
        else:
            tail = min(a.high, 0)
        ours.append((0, tail) if safe else (a.low, a.high))
        theirs.append((a.low, a.high - tail) if safe else (0, 0))
    return ours, theirs


def _stride(p: Task) -> list[int]:
    g = p.geometry
    if p.op is Op.FORWARD or not p.target.is_cpu:
        return list(map(min, g.stride, g.padded))
    return [s if n > 1 else 1 for s, n in zip(g.stride, g.out)]


def _shielded(a: Array, b: Array, p: Task) -> tuple[Array, Array]:
    """The operands in the type that is multiplied, and kept apart from any pad before them.

    Transpose them only afterwards. Before the barrier, a CPU would copy twice, and slowly.
    """
    operand, _ = _types(p)
    return apart_from_convolution(a.astype(operand), b.astype(operand), p.target)


def _convolve(a: Array, b: Array, window: Any, p: Task, **options: Any) -> Array:
    options |= {"precision": p.precision, "preferred_element_type": _types(p)[1]}

    def call(*arguments: Any) -> Array:
        with own_calls.marked():
            return lax.conv_general_dilated(*arguments, **options)

    def without_fft(a: Array, b: Array) -> Array:
        """The layer gains an axis of one pixel with a stride of 2, since that FFT takes no stride.

        In a gradient, that stride is the dilation of `dy`.
        """
        stride, padding, *steps, numbers = window
        stride, *steps = ((1 + (p.op is op), *s) for op, s in zip(PASSES, (stride, *steps)))
        numbers = lax.ConvDimensionNumbers(*((*spec[:2], a.ndim, *spec[2:]) for spec in numbers))
        return call(a[..., None], b[..., None], stride, [(0, 0), *padding], *steps, numbers)[..., 0]

    if not _cudnn_may_take_fft(p):
        return call(a, b, *window)
    if p.groups == 1:
        return without_fft(a, b)
    # With groups, that is up to 20 times slower. So only a NaN or an infinity pays for it.
    finite = jnp.isfinite(a).all() & jnp.isfinite(b).all()
    return lax.cond(finite, lambda a, b: call(a, b, *window), without_fft, a, b)


def _cudnn_may_take_fft(p: Task) -> bool:
    """Whether to keep cuDNN from its FFT, in which one NaN reaches every pixel of an image.

    For fewer taps, doing so would cost up to half of the speed. The FFT has no bfloat16.
    """
    g, must_be_exact = p.geometry, p.exact and p.algorithm != "xla"
    plain = g.unit_stride and max(*g.dilation, *g.inflation) == 1
    large = g.rank < 3 and g.taps >= 64 and _types(p)[0] != jnp.bfloat16
    return p.target.calls_cudnn and must_be_exact and plain and large


def _types(p: Task) -> tuple[np.dtype, np.dtype]:
    """The types of XLA's operands and result. An accelerator sums 16-bit floats in float32."""
    if p.target.is_cpu:
        return p.accumulator, p.accumulator
    operand = gemm_type(p.operand_dtype, p)
    # cuDNN returns the type that it is given, so a wide result would cost a copy of both operands.
    # So each part of a longer bfloat16 sum is rounded, as in lax. In float16 it could overflow.
    rounds_parts = p.target.calls_cudnn and p.final_dtype == operand == jnp.bfloat16
    narrow = dtypes.is_narrow_float(operand) and (p.dtype == operand or rounds_parts)
    return operand, operand if narrow else p.accumulator


def _available(p: Task) -> bool:
    g = p.geometry
    if g.inflated and (p.target.is_cpu or any(map(any, _padding(p)[0]))):
        return False
    return not (p.target.calls_cudnn and _cudnn_refuses(p))


def _cudnn_refuses(p: Task) -> bool:
    g = p.geometry
    one_axis = sum(n > 1 for n in g.padded) <= 1
    # cuDNN is reported to find no algorithm for this layer.
    unsupported = p.operand_dtype == jnp.bfloat16 and min(max(g.stride), max(g.dilation)) > 1
    return dtypes.kind(p.operand_dtype) < dtypes.FLOAT or g.rank > 3 or (one_axis and unsupported)


def _schedule(p: Task) -> Schedule:
    operand, result = _types(p)
    whole = {role: p.elements(role) * operand.itemsize for role in p.operand_roles}
    whole[p.result_role] = p.elements(p.result_role) * result.itemsize
    transposed = p.op is Op.KERNEL_GRAD and p.target.is_cpu
    copied = [role for role in ROLES[p.op] if transposed or whole[role] != p.nbytes(role)]
    padded = any(map(any, _padding(p)[0])) * (padded_bytes(p) or p.nbytes("x"))
    weights = p.target.is_cpu * on_cpu.copied_weights(p)
    copies = sum(whole[role] for role in copied) + padded
    return Schedule.at_once(p, copies + weights * operand.itemsize)


def _one_group_at_a_time(p: Task) -> bool:
    """On a CPU, XLA's grouped kernel gradient spreads a NaN across the groups."""
    chosen_as_exact = p.exact and p.algorithm == "auto"
    return p.op is Op.KERNEL_GRAD and chosen_as_exact and p.target.is_cpu


def _worth_trying(p: Task) -> bool:
    if p.target.is_cpu:
        return can_win(p) and on_cpu.has_fast_form(p)
    # XLA all-gathers a sharded batch, in a pass that sums over several channels of each group.
    summed = {Op.FORWARD: p.group_channels, Op.INPUT_GRAD: p.group_features}.get(p.op, 1)
    gathers = min(p.target.devices, p.groups, summed) > 1
    # A TPU has no 64-bit arithmetic. XLA emulates it, but not in its convolution.
    emulated = not p.target.calls_cudnn and np.real(np.zeros((), p.accumulator)).itemsize == 8
    # Its convolution ignores a dot algorithm, which a GEMM follows.
    return not (gathers or emulated or dtypes.is_dot_algorithm(p.precision))


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.INPUT_GRAD: input_grad, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    on_cpu.counts,
    "nothing else should repay its building",
    _worth_trying,
    available=_available,
    partitioned_by_xla=True,
    reads_kernel=lambda p: p.op is Op.INPUT_GRAD or (p.op is Op.FORWARD and p.target.is_cpu),
    drops_taps=lambda p: p.target.is_cpu,
    one_group_at_a_time=_one_group_at_a_time,
)
