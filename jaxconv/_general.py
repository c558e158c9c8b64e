"""XLA's general convolution, translated to the pass that computes it with no wasted work."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv import _dtypes
from jaxconv._conv import conv, conv_kernel_grad, conv_transpose
from jaxconv._describe import Planning
from jaxconv._geometry import Shape, spans
from jaxconv._options import padding_pairs, per_axis, require_static


@dataclasses.dataclass(frozen=True)
class Windows:
    """lax's window options. Padding applies to the input after `lhs_dilation`."""

    stride: Shape
    padding: tuple[Shape, ...]
    lhs_dilation: Shape
    rhs_dilation: Shape

    @classmethod
    def parse(
        cls,
        size: Shape,
        kernel: Shape,
        stride: Any,
        padding: Any,
        lhs_dilation: Any,
        rhs_dilation: Any,
    ) -> "Windows":
        require_static(size)
        rank = len(kernel)
        stride, padding, lhs_dilation, rhs_dilation = map(
            listed, (stride, padding, lhs_dilation, rhs_dilation)
        )
        stride = per_axis("window_strides", stride, rank, 1)
        inflation = per_axis("lhs_dilation", 1 if lhs_dilation is None else lhs_dilation, rank, 1)
        dilation = per_axis("rhs_dilation", 1 if rhs_dilation is None else rhs_dilation, rank, 1)
        if isinstance(padding, str):
            if max(inflation, default=1) > 1:
                raise ValueError(
                    f"padding={padding!r} cannot be combined with lhs_dilation={inflation}. Give "
                    "(low, high) pairs, or use conv_transpose."
                )
            padding = lax.padtype_to_pads(size, spans(kernel, dilation), stride, padding)
        return cls(stride, padding_pairs(padding, rank), inflation, dilation)

    @property
    def inflates(self) -> bool:
        return any(d > 1 for d in self.lhs_dilation)

    def out(self, size: Shape, kernel: Shape) -> Shape:
        """The result's spatial shape: 0 where no window fits."""
        padded = [max(n, 0) + sum(p) for n, p in zip(spans(size, self.lhs_dilation), self.padding)]
        if min(padded, default=0) < 0:
            raise ValueError(f"padding={self.padding} crops more than an input of size {size} has.")
        axes = zip(padded, spans(kernel, self.rhs_dilation), self.stride)
        return tuple(max((n - span) // s + 1, 0) for n, span, s in axes)


def listed(option: Any) -> Any:
    """lax takes any iterable for an option, such as `zip(low, high)`."""
    if isinstance(option, Iterable) and not isinstance(option, str | np.ndarray | Array):
        return tuple(map(listed, option))
    return option


def to_channels_last(a: Array, spec: Sequence[int]) -> Array:
    """`spec` is lax's: the batch axis, the feature axis, then the spatial ones."""
    return a.transpose(spec[0], *spec[2:], spec[1])


def from_channels_last(a: Array, spec: Sequence[int]) -> Array:
    return jnp.moveaxis(a, range(a.ndim), (spec[0], *spec[2:], spec[1]))


@functools.partial(jax.jit, static_argnums=range(2, 9))
def convolve(
    lhs: Array,
    rhs: Array,
    w: Windows,
    numbers: lax.ConvDimensionNumbers,
    groups: int,
    batch_groups: int,
    precision: Any,
    preferred_element_type: Any,
    planning: Planning,
) -> Array:
    x = to_channels_last(lhs, numbers.lhs_spec)
    kernel = rhs.transpose(*numbers.rhs_spec[2:], numbers.rhs_spec[1], numbers.rhs_spec[0])
    _check_operands(x, kernel, groups, batch_groups)
    out = w.out(x.shape[1:-1], kernel.shape[:-2])
    shape = (x.shape[0] // batch_groups, *out, kernel.shape[-1])
    dtype = _dtypes.result_type("preferred_element_type", preferred_element_type, x.dtype)
    options: dict[str, Any] = {
        "precision": precision,
        "preferred_element_type": None if dtype.kind == "b" else dtype,
        "custom_vjp": False,
        **planning._asdict(),
    }
    if not out:  # No spatial axes: a matrix product.
        x, kernel, out, w = x[:, None], kernel[None], (1,), Windows((1,), ((0, 0),), (1,), (1,))
    # JAX writes a kernel gradient as a convolution with the batch and feature axes exchanged.
    exchanged = groups == 1 and numbers.lhs_spec[0] > numbers.lhs_spec[1]
    if 0 in shape or 0 in x.shape:
        y = jnp.zeros(shape, dtype)
    elif exchanged and not w.inflates:
        y = _as_kernel_grad(x, kernel, w, out, groups=batch_groups, **options)
    elif exchanged and batch_groups == 1 and max(w.rhs_dilation) == 1:
        y = _as_transposed_kernel_grad(x, kernel, w, out, **options)
    else:
        if batch_groups > 1:  # Each part of the batch becomes a group of channels.
            parts = x.reshape(batch_groups, shape[0], *x.shape[1:])
            x, groups = lax.collapse(jnp.moveaxis(parts, 0, -2), -2), batch_groups
        if w.inflates:
            y = _as_input_grad(x, kernel, w, groups, **options)
        else:
            options |= {"stride": w.stride, "padding": w.padding, "dilation": w.rhs_dilation}
            y = conv(x, kernel, groups=groups, **options)
    y = from_channels_last(y.astype(dtype).reshape(shape), numbers.out_spec)
    if jax.typeof(lhs).weak_type and jax.typeof(rhs).weak_type:
        return lax.convert_element_type_p.bind(y, new_dtype=dtype, weak_type=True, sharding=None)
    return y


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


def _as_input_grad(x: Array, kernel: Array, w: Windows, groups: int, **options: Any) -> Array:
    """A dilated input is a transposed convolution's, for the flipped kernel."""
    size = kernel.shape[:-2]
    kernel = jnp.flip(kernel, range(len(size))).reshape(*kernel.shape[:-1], groups, -1)
    kernel = lax.collapse(kernel.swapaxes(-1, -3), -2)
    axes = zip(spans(size, w.rhs_dilation), w.padding)
    padding = [(span - 1 - lo, span - 1 - hi) for span, (lo, hi) in axes]
    options |= {"stride": w.lhs_dilation, "padding": padding, "dilation": w.rhs_dilation}
    y = conv_transpose(x, kernel, groups=groups, **options)
    return lax.slice(y, (0,) * y.ndim, y.shape, (1, *w.stride, 1))


def _correlation(
    x: Array,
    dy: Array,
    taps: Shape,
    stride: Shape,
    dilation: Shape,
    low: Sequence[int],
    **options: Any,
) -> Array:
    """The kernel gradient, with whatever high padding makes `dy` fit."""
    axes = zip(x.shape[1:-1], dy.shape[1:-1], stride, spans(taps, dilation), low)
    padding = [(lo, (m - 1) * s + span - n - lo) for n, m, s, span, lo in axes]
    return conv_kernel_grad(
        x, dy, taps, stride=stride, padding=padding, dilation=dilation, **options
    )


def _as_kernel_grad(x: Array, kernel: Array, w: Windows, out: Shape, **options: Any) -> Array:
    """Windows and taps trade places, and with them stride and dilation."""
    low = [lo for lo, _ in w.padding]
    dy = jnp.moveaxis(kernel, -2, 0)
    grad = _correlation(x.swapaxes(0, -1), dy, out, w.rhs_dilation, w.stride, low, **options)
    return jnp.moveaxis(grad, -2, 0)


def _as_transposed_kernel_grad(
    x: Array, kernel: Array, w: Windows, out: Shape, **options: Any
) -> Array:
    """A dilated input strides over the kernel, which meets the results in reverse order."""
    low = [(n - 1) * s - lo for n, s, (lo, _) in zip(out, w.stride, w.padding)]
    image = jnp.moveaxis(kernel, -2, 0)
    grad = _correlation(image, x.swapaxes(0, -1), out, w.lhs_dilation, w.stride, low, **options)
    return jnp.moveaxis(jnp.flip(grad, range(len(out))), -1, 0)
