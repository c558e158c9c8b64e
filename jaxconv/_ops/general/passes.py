"""XLA's general convolution, translated to the pass that computes it with no wasted work."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._ops.arguments import Compute, pass_problem
from jaxconv._ops.conv import bind_pass
from jaxconv._ops.layout import Layout
from jaxconv._spec import USUAL, Axis, Geometry, KernelForm, Op, Shape, dtypes, is_symbolic


@dataclasses.dataclass(frozen=True)
class Call:
    """The checked options of one `conv_general_dilated`."""

    windows: Geometry
    numbers: lax.ConvDimensionNumbers
    batch_groups: int
    compute: Compute
    flipped: bool = False  # Whether `rhs` is still to be reversed along its spatial axes.


_Kernel = tuple[Array, KernelForm]


def _as_stored(rhs: Array, call: Call, usual: Array) -> _Kernel:
    """`rhs` if a `KernelForm` describes it, and otherwise its transpose `usual`."""
    features, channels, *taps = call.numbers.rhs_spec
    stored = tuple(map([*taps, channels, features].index, range(rhs.ndim)))
    for order in map("".join, itertools.permutations("KCO")):
        if taps and KernelForm(order).axes(len(taps)) == stored:
            return rhs, KernelForm(order, call.flipped)
    return usual, KernelForm(flipped=call.flipped)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def convolve(lhs: Array, rhs: Array, call: Call) -> Array:
    g, numbers, compute = call.windows, call.numbers, call.compute
    x = lhs.transpose(_channels_last(numbers.lhs_spec))
    kernel = rhs.transpose(*numbers.rhs_spec[2:], numbers.rhs_spec[1], numbers.rhs_spec[0])
    shape = (x.shape[0] // call.batch_groups, *(max(n, 0) for n in g.out), kernel.shape[-1])
    dtype = dtypes.result_type("preferred_element_type", compute.preferred_element_type, x.dtype)
    summed = None if dtype.kind == "b" else dtype
    compute = dataclasses.replace(compute, preferred_element_type=summed)
    if not g.rank:  # No spatial axes: a matrix product.
        x, kernel, g = x[:, None], kernel[None], Geometry((Axis(1, 1),))
    if 0 in shape or 0 in x.shape:
        y = jnp.zeros(shape, dtype)
    else:
        call = dataclasses.replace(call, windows=g, compute=compute)
        y = _by_a_pass(x, kernel, _as_stored(rhs, call, kernel), call)
    y = y.astype(dtype).reshape(shape)
    y = jnp.moveaxis(y, range(y.ndim), _channels_last(numbers.out_spec))
    if jax.typeof(lhs).weak_type and jax.typeof(rhs).weak_type:
        return lax.convert_element_type_p.bind(y, new_dtype=dtype, weak_type=True, sharding=None)
    return y


def _channels_last(spec: Sequence[int]) -> Shape:
    """`spec` is lax's: the batch axis, the feature axis, then the spatial ones."""
    return (spec[0], *spec[2:], spec[1])


def _by_a_pass(x: Array, kernel: Array, stored: _Kernel, call: Call) -> Array:
    """`kernel` is a transpose of `stored` to `(*K, C, O)`. XLA drops whichever is not read."""
    g, compute = call.windows, call.compute
    by_parts = dataclasses.replace(compute, groups=call.batch_groups)
    if is_kernel_grad(x.shape[0], call):
        kernel = jnp.flip(kernel, range(g.rank)) if call.flipped else kernel
        operands = (a.reshape(*a.shape[:-1], compute.groups, -1) for a in (x, kernel))
        grad = functools.partial(_as_kernel_grad, g=g, compute=by_parts)
        return jax.vmap(grad, -2, -2)(*operands) if compute.groups > 1 else grad(x, kernel)
    if call.batch_groups > 1:  # Each part of the batch becomes a group of channels.
        parts = x.reshape(call.batch_groups, -1, *x.shape[1:])
        x, compute = lax.collapse(jnp.moveaxis(parts, 0, -2), -2), by_parts
    # A transposed convolution has no stride of its own, and wastes work on a huge kernel.
    if g.inflated and max(g.stride) == 1 and g.taps <= g.windows:
        return _as_input_grad(x, kernel, stored, g, compute)
    return _run(Op.FORWARD, g, (x.shape[-1], kernel.shape[-1]), compute, x, *stored)


def is_kernel_grad(batch: int, call: Call) -> bool:
    """JAX writes a kernel gradient as a convolution with the batch and feature axes exchanged.

    Under `vmap`, it makes each lane a group of features.
    """
    g, (batch_axis, feature_axis, *_) = call.windows, call.numbers.lhs_spec
    plain = not g.inflated or (call.batch_groups == 1 and max(g.dilation) == 1)
    exchanged = batch_axis > feature_axis and not is_symbolic(batch)
    return plain and exchanged and (call.compute.groups == 1 or g.taps >= g.windows)


def _run(
    op: Op, g: Geometry, sides: Shape, how: Compute, a: Array, b: Array, form: KernelForm = USUAL
) -> Array:
    """`sides` are the channels and the features of the forward layer."""
    problem = pass_problem(op, g.check(), sides[0], sides[1], (a, b), how)
    return bind_pass(problem.replace(kernel_form=form), Layout(False, g.rank), a, b)


def _as_input_grad(x: Array, kernel: Array, stored: _Kernel, g: Geometry, how: Compute) -> Array:
    """Convolving a dilated input is a transposed convolution by the flipped kernel."""
    (array, form), sides = stored, (kernel.shape[-1], x.shape[-1])
    form = form.exchanged()._replace(flipped=not form.flipped)
    if how.groups > 1:
        by_group = kernel.reshape(*kernel.shape[:-1], how.groups, -1)
        array, form = lax.collapse(by_group.swapaxes(-1, -3), -2), KernelForm(flipped=form.flipped)
    return _run(Op.INPUT_GRAD, g.mirrored(), sides, how, x, array, form)


def _as_kernel_grad(x: Array, dy: Array, g: Geometry, compute: Compute) -> Array:
    """The call as a layer's kernel gradient: that layer's taps are the windows of `g`.

    If `x` has holes, the layer is a transposed one. Then `dy` is its image, and the result flips.
    """
    layer, x, dy = g.map(Axis.exchanged), x.swapaxes(0, -1), jnp.moveaxis(dy, -2, 0)
    if g.inflated:
        x, dy, layer = dy, x, layer.mirrored()
    grad = _run(Op.KERNEL_GRAD, layer, (x.shape[-1], dy.shape[-1]), compute, x, dy)
    if g.inflated:
        return jnp.moveaxis(jnp.flip(grad, range(g.rank)), -1, 0)
    return jnp.moveaxis(grad, -2, 0)
