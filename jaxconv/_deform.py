"""Deformable convolution."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxconv import _autodiff, _dtypes, _padding, _sampling
from jaxconv._describe import Compute, as_array, forward_problem
from jaxconv._geometry import INDEX_LIMIT
from jaxconv._layout import Layout
from jaxconv._options import Padding, PaddingMode, PerAxis, integer
from jaxconv._problem import Problem


def deform_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str = "channels_last",
    groups: int = 1,
    offset_groups: int | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    workspace: int | None = None,
    exact: bool = True,
    custom_vjp: bool = True,
) -> Array:
    """Deformable convolution, v1 and v2: each tap reads `x` at a shifted, fractional position.

    >>> import jax.numpy as jnp, jaxconv
    >>> x, kernel = jnp.arange(5.0).reshape(5, 1), jnp.ones((1, 1, 1))
    >>> print(jaxconv.deform_conv(x, kernel, offsets=jnp.full((5, 1), 0.5))[:, 0])
    [0.5 1.5 2.5 3.5 2. ]

    Values between pixels are interpolated multilinearly, and everything beyond the padded input is
    zero, however far. A NaN offset makes its outputs NaN. All four arrays have gradients.

    Args:
        x: As in `conv`, with 1 to 3 spatial axes.
        kernel: As in `conv`.
        offsets: Shifts in pixels, laid out like the result but with `G * prod(K) * len(K)`
            channels, ordered (offset group, tap, spatial axis). Channels first, that is the layout
            of ONNX and torchvision.
        mask: A factor per sample, with `G * prod(K)` channels ordered (offset group, tap).
        offset_groups: `G`. Each of `G` equal runs of channels has its own offsets and mask. By
            default it is read from the shape of `offsets`.

    The other options are those of `conv`, `custom_vjp=False` for forward mode included. There is
    one algorithm, so `exact` changes nothing. Integer operands are converted to float32.
    """
    x, kernel, offsets = as_array("x", x), as_array("kernel", kernel), as_array("offsets", offsets)
    mask = None if mask is None else as_array("mask", mask)
    if _dtypes.kind(jnp.result_type(_dtypes.of(x), _dtypes.of(kernel))) < _dtypes.FLOAT:
        kernel, x = kernel.astype("float32"), x.astype("float32")
    compute = Compute(groups, precision, preferred_element_type, "im2col", workspace, exact)
    p, axes = forward_problem(x, kernel, (stride, padding, dilation, padding_mode), layout, compute)
    g, batch = p.geometry, axes.split("x", x.shape)[0]
    if g.rank > 3:
        raise ValueError(f"deform_conv takes 1 to 3 spatial axes, got a kernel of {kernel.shape}.")
    if offset_groups is None:
        offset_groups = max(axes.split("offsets", offsets.shape)[2] // (g.taps * g.rank), 1)
    offset_groups = integer("offset_groups", offset_groups, 1)
    for name, a, per_tap in [("offsets", offsets, g.rank), ("mask", mask, 1)]:
        expected = axes.join(batch, g.out, offset_groups * g.taps * per_tap)
        if a is not None and (a.shape != expected or _dtypes.kind(a.dtype) == _dtypes.COMPLEX):
            raise ValueError(
                f"{name} must be real and of shape {expected}, for {offset_groups} offset groups "
                f"and {g.taps} taps, got {a.dtype} of shape {a.shape}."
            )
    if p.channels % offset_groups:
        raise ValueError(f"offset_groups={offset_groups} must divide the {p.channels} channels.")
    p = p.replace(batch=math.prod(batch), platform=jax.default_backend())
    if p.known_batch * math.prod(g.extended().size) * offset_groups >= INDEX_LIMIT:
        raise ValueError(f"x of shape {x.shape} has 2**31 pixels or more. Split its batch.")
    return _run(p, axes, offset_groups, bool(custom_vjp), x, kernel, offsets, mask)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(p: Problem, axes: Layout, offset_groups: int, custom_vjp: bool, *operands: Any) -> Array:
    run = functools.partial(_convolve, p, axes, offset_groups, custom_vjp)
    sharding = jax.typeof(operands[0]).sharding
    if sharding.mesh.explicit_axes:  # Leave the gathers' shardings to XLA.
        batch = sharding.spec[: operands[0].ndim - axes.rank - 1]
        run = jax.sharding.auto_axes(run, out_sharding=NamedSharding(sharding.mesh, jax.P(*batch)))
    return run(*operands)


def _convolve(
    p: Problem,
    axes: Layout,
    offset_groups: int,
    custom_vjp: bool,
    x: Array,
    kernel: Array,
    offsets: Array,
    mask: Array | None,
) -> Array:
    g, batch = p.geometry, axes.split("x", x.shape)[0]
    # JAX sums partial gradients in their operand's type: over padding, over the lanes or devices
    # that share it, and without the custom rule over samples and blocks.
    x, kernel = _wide(x.astype(p.operand_dtype)), _wide(kernel.astype(p.operand_dtype))
    x = axes.inward("x", x).reshape(p.shape("x", (p.batch,)))
    # Offsets can reach anywhere, so what negative padding crops must really be gone.
    crops = [(min(lo, 0), min(hi, 0)) for lo, hi in zip(g.low, g.high)]
    x = _padding.pad_zeros(_padding.extend(x, g), crops)
    low = tuple(max(lo, 0) for lo in g.extended().low)
    high = tuple(n - size - lo for n, size, lo in zip(g.padded, x.shape[1:], low))
    p = p.replace(
        geometry=dataclasses.replace(g.extended(), size=x.shape[1:-1], low=low, high=high)
    )
    if p.empty:
        return axes.outward("y", jnp.zeros(p.shape("y", batch), p.dtype))
    samples = (p.batch, *g.out, offset_groups, g.taps)
    operands = [
        x.reshape(*x.shape[:-1], offset_groups, -1),
        axes.inward("kernel", kernel),
        _floating(axes.inward("y", offsets)).reshape(*samples, g.rank),
        jnp.ones(samples, "float32")
        if mask is None
        else _floating(axes.inward("y", mask)).reshape(samples),
    ]
    operands = list(map(_autodiff.vary, operands, _autodiff.replicated_axes(*operands)))
    y = (_with_custom_vjp if custom_vjp else _sampling.forward)(p, *operands)
    return axes.outward("y", y.reshape(p.shape("y", batch)))


def _wide(a: Array) -> Array:
    return a.astype(_dtypes.widened(a.dtype))


def _floating(a: Array) -> Array:
    return _wide(a) if _dtypes.kind(a.dtype) == _dtypes.FLOAT else a.astype("float32")


def _save(p: Problem, x: Array, *rest: Array) -> tuple[Array, tuple[Array, ...]]:
    operands = (x.astype(p.operand_dtype), *rest)  # This rule needs no wide copy of the image.
    return _sampling.forward(p, *operands), operands


def _pull_back(p: Problem, operands: Any, dy: Array) -> tuple[Array, ...]:
    with _dtypes.enabled(dy.dtype, *(a.dtype for a in operands)):
        return _sampling.gradients(p, operands, dy)


_with_custom_vjp = jax.custom_vjp(lambda *args: _save(*args)[0], nondiff_argnums=(0,))
_with_custom_vjp.defvjp(_save, _pull_back)
