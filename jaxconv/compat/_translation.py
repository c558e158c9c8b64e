"""XLA's general convolution, translated to the pass that computes it with no wasted work."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._ops.arguments import Compute, pass_problem
from jaxconv._ops.conv import run_pass
from jaxconv._ops.layout import Layout
from jaxconv._spec import dtypes
from jaxconv._spec.axis import Axis, mirrored_padding, spans
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.kernel_form import USUAL, KernelForm
from jaxconv._spec.problem import Op
from jaxconv._spec.sizes import Shape, is_symbolic
from jaxconv.compat._windows import Windows


def to_channels_last(a: Array, spec: Sequence[int]) -> Array:
    """`spec` is lax's: the batch axis, the feature axis, then the spatial ones."""
    return a.transpose(spec[0], *spec[2:], spec[1])


def from_channels_last(a: Array, spec: Sequence[int]) -> Array:
    return jnp.moveaxis(a, range(a.ndim), (spec[0], *spec[2:], spec[1]))


@dataclasses.dataclass(frozen=True)
class Call:
    """The checked options of one `conv_general_dilated`."""

    windows: Windows
    numbers: lax.ConvDimensionNumbers
    batch_groups: int
    compute: Compute
    flipped: bool = False  # Whether `rhs` is still to be reversed along its spatial axes.


def has_symbolic_windows(lhs: Shape, rhs: Shape, numbers: lax.ConvDimensionNumbers) -> bool:
    """Whether `jax.export` leaves a size open that no pass can take for its batch."""
    (_, _, *spatial), (features, _, *taps) = numbers.lhs_spec, numbers.rhs_spec
    return any(map(is_symbolic, [*(lhs[i] for i in spatial), *(rhs[i] for i in (features, *taps))]))


class _Kernel(NamedTuple):
    array: Array
    form: KernelForm


def _as_stored(rhs: Array, call: Call, usual: Array) -> _Kernel:
    """`rhs` if a `KernelForm` describes it, and otherwise its transpose `usual`."""
    features, channels, *taps = call.numbers.rhs_spec
    stored = tuple(map([*taps, channels, features].index, range(rhs.ndim)))
    for order in map("".join, itertools.permutations("KCO")):
        if taps and KernelForm(order).axes(len(taps)) == stored:
            return _Kernel(rhs, KernelForm(order, call.flipped))
    return _Kernel(usual, KernelForm(flipped=call.flipped))


@functools.partial(jax.jit, static_argnums=2)
def convolve(lhs: Array, rhs: Array, call: Call) -> Array:
    w, numbers, compute = call.windows, call.numbers, call.compute
    x = to_channels_last(lhs, numbers.lhs_spec)
    kernel = rhs.transpose(*numbers.rhs_spec[2:], numbers.rhs_spec[1], numbers.rhs_spec[0])
    _check_operands(x, kernel, compute.groups, call.batch_groups)
    out = w.out(x.shape[1:-1], kernel.shape[:-2])
    shape = (x.shape[0] // call.batch_groups, *out, kernel.shape[-1])
    dtype = dtypes.result_type("preferred_element_type", compute.preferred_element_type, x.dtype)
    summed = dataclasses.replace(
        compute, preferred_element_type=None if dtype.kind == "b" else dtype
    )
    if not out:  # No spatial axes: a matrix product.
        x, kernel, w = x[:, None], kernel[None], Windows((1,), ((0, 0),), (1,), (1,))
    if 0 in shape or 0 in x.shape:
        y = jnp.zeros(shape, dtype)
    else:
        call = dataclasses.replace(call, windows=w, compute=summed)
        y = _by_a_pass(x, kernel, _as_stored(rhs, call, kernel), call)
    y = from_channels_last(y.astype(dtype).reshape(shape), numbers.out_spec)
    if jax.typeof(lhs).weak_type and jax.typeof(rhs).weak_type:
        return lax.convert_element_type_p.bind(y, new_dtype=dtype, weak_type=True, sharding=None)
    return y


def _by_a_pass(x: Array, kernel: Array, stored: _Kernel, call: Call) -> Array:
    """`kernel` is a transpose of `stored` to `(*K, C, O)`. XLA drops whichever is not read."""
    w, compute = call.windows, call.compute
    out = w.out(x.shape[1:-1], kernel.shape[:-2])
    by_parts = dataclasses.replace(compute, groups=call.batch_groups)
    if _is_kernel_grad(x.shape[0], call):
        kernel = jnp.flip(kernel, range(len(out))) if call.flipped else kernel
        if not w.inflates:
            return _as_kernel_grad(x, kernel, w, out, by_parts)
        return _as_transposed_kernel_grad(x, kernel, w, out, compute)
    if call.batch_groups > 1:  # Each part of the batch becomes a group of channels.
        parts = x.reshape(call.batch_groups, -1, *x.shape[1:])
        x, compute = lax.collapse(jnp.moveaxis(parts, 0, -2), -2), by_parts
    # A transposed convolution has no stride of its own, and wastes work on a huge kernel.
    if w.inflates and max(w.stride) == 1 and math.prod(kernel.shape[:-2]) <= math.prod(out):
        return _as_input_grad(x, kernel, stored, w, compute)
    fields = zip(x.shape[1:-1], kernel.shape, w.stride, w.rhs_dilation, w.padding, w.lhs_dilation)
    axes = [Axis(n, k, s, d, lo, hi, inflation=gap) for n, k, s, d, (lo, hi), gap in fields]
    return _run(Op.FORWARD, axes, (x.shape[-1], kernel.shape[-1]), compute, x, *stored)


def takes_channels(lhs: Shape, call: Call) -> bool:
    """Whether a pass can take the channels. Symbolic ones must be a kernel gradient's batch."""
    batch, channels, *_ = (lhs[axis] for axis in call.numbers.lhs_spec)
    return not is_symbolic(channels) or _is_kernel_grad(batch, call)


def _is_kernel_grad(batch: int, call: Call) -> bool:
    """JAX writes a kernel gradient as a convolution with the batch and feature axes exchanged."""
    w, (batch_axis, feature_axis, *_) = call.windows, call.numbers.lhs_spec
    plain = not w.inflates or (call.batch_groups == 1 and max(w.rhs_dilation) == 1)
    return (
        plain and call.compute.groups == 1 and batch_axis > feature_axis and not is_symbolic(batch)
    )


def _run(
    op: Op,
    axes: Sequence[Axis],
    channels: tuple[int, int],
    compute: Compute,
    a: Array,
    b: Array,
    form: KernelForm = USUAL,
) -> Array:
    problem = pass_problem(op, Geometry(tuple(axes)).check(), *channels, (a, b), compute)
    return run_pass(problem.replace(kernel_form=form), Layout(False, len(axes)), a, b)


def _check_operands(x: Array, kernel: Array, groups: int, batch_groups: int) -> None:
    if x.dtype != kernel.dtype:
        raise TypeError(f"lhs and rhs must have one dtype, got {x.dtype} and {kernel.dtype}.")
    if min(groups, batch_groups) > 1:
        raise ValueError(
            f"at most one of feature_group_count={groups} and batch_group_count={batch_groups} "
            "may be above 1."
        )
    if x.shape[-1] != kernel.shape[-2] * groups:
        raise ValueError(
            f"lhs has {x.shape[-1]} features, but rhs with feature_group_count={groups} takes "
            f"{kernel.shape[-2] * groups}."
        )
    if kernel.shape[-1] % (groups * batch_groups) or x.shape[0] % batch_groups:
        raise ValueError(
            f"feature_group_count={groups} and batch_group_count={batch_groups} must divide the "
            f"{kernel.shape[-1]} output features, and the latter the batch of {x.shape[0]}."
        )


def _as_input_grad(x: Array, kernel: Array, stored: _Kernel, w: Windows, compute: Compute) -> Array:
    """Convolving a dilated input is a transposed convolution by the flipped kernel."""
    size, channels = kernel.shape[:-2], (kernel.shape[-1], x.shape[-1])
    array, form = stored.array, stored.form.exchanged()
    if compute.groups > 1:
        by_group = kernel.reshape(*kernel.shape[:-1], compute.groups, -1)
        array, form = lax.collapse(by_group.swapaxes(-1, -3), -2), USUAL
    form = form._replace(flipped=not stored.form.flipped)
    low, high = zip(*map(mirrored_padding, spans(size, w.rhs_dilation), w.padding))
    axes = map(Axis, w.out(x.shape[1:-1], size), size, w.lhs_dilation, w.rhs_dilation, low, high)
    return _run(Op.INPUT_GRAD, list(axes), channels, compute, x, array, form)


def _correlation(x: Array, dy: Array, axes: Iterable[Axis], compute: Compute) -> Array:
    """The kernel gradient, with whatever high padding makes `dy` fit."""
    fitted = list(map(Axis.fitted, axes, dy.shape[1:-1]))
    return _run(Op.KERNEL_GRAD, fitted, (x.shape[-1], dy.shape[-1]), compute, x, dy)


def _as_kernel_grad(x: Array, kernel: Array, w: Windows, out: Shape, compute: Compute) -> Array:
    """The call as a kernel gradient: windows and taps trade places, as do stride and dilation."""
    axes = map(Axis, x.shape[1:-1], out, w.rhs_dilation, w.stride, [lo for lo, _ in w.padding])
    grad = _correlation(x.swapaxes(0, -1), jnp.moveaxis(kernel, -2, 0), axes, compute)
    return jnp.moveaxis(grad, -2, 0)


def _as_transposed_kernel_grad(
    x: Array, kernel: Array, w: Windows, out: Shape, compute: Compute
) -> Array:
    """The call as a transposed layer's kernel gradient: `kernel` is the image, and `x` is `dy`."""
    low = [(n - 1) * s - lo for n, s, (lo, _) in zip(out, w.stride, w.padding)]
    axes = map(Axis, kernel.shape[:-2], out, w.lhs_dilation, w.stride, low)
    grad = _correlation(jnp.moveaxis(kernel, -2, 0), x.swapaxes(0, -1), axes, compute)
    return jnp.moveaxis(jnp.flip(grad, range(len(out))), -1, 0)
