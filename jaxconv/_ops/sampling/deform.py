"""`deform_conv`: its arguments, and how JAX's transformations reach its programs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxconv._ops.arguments import Compute, layer_problem
from jaxconv._ops.layout import Layout
from jaxconv._ops.names import LayoutName, Padding, PaddingMode, PerAxis
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import integer
from jaxconv._ops.sampling.deform_blocks import Deformation
from jaxconv._primitive import windowed
from jaxconv._spec import INDEX_LIMIT, Axis, Geometry, Problem, Target, dtypes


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
    layout: LayoutName = "channels_last",
    groups: int = 1,
    offset_groups: int | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    workspace: int | None = None,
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

    The other options are those of `conv`. Integer operands are converted to float32.
    """
    x, kernel, offsets = as_array("x", x), as_array("kernel", kernel), as_array("offsets", offsets)
    mask = None if mask is None else as_array("mask", mask)
    if dtypes.kind(jnp.result_type(dtypes.of(x), dtypes.of(kernel))) < dtypes.FLOAT:
        kernel = kernel.astype("float32")
    compute = Compute.parse(groups, precision, preferred_element_type, "auto", workspace, True)
    p, axes = layer_problem(x, kernel, (stride, padding, dilation, padding_mode), layout, compute)
    g, batch = p.geometry, axes.split("x", x.shape)[0]
    if g.rank > 3:
        raise ValueError(f"deform_conv takes 1 to 3 spatial axes, got a kernel of {kernel.shape}.")
    if offset_groups is None:
        offset_groups = max(axes.split("offsets", offsets.shape)[2] // (g.taps * g.rank), 1)
    offset_groups = integer("offset_groups", offset_groups, 1)
    for name, a, per_tap in [("offsets", offsets, g.rank), ("mask", mask, 1)]:
        expected = axes.join(batch, g.out, offset_groups * g.taps * per_tap)
        if a is not None and (a.shape != expected or dtypes.kind(a.dtype) == dtypes.COMPLEX):
            raise ValueError(
                f"{name} must be real and of shape {expected}, for {offset_groups} offset groups "
                f"and {g.taps} taps, got {a.dtype} of shape {a.shape}."
            )
    if p.channels % offset_groups:
        raise ValueError(f"offset_groups={offset_groups} must divide the {p.channels} channels.")
    if g.pixels * offset_groups >= INDEX_LIMIT:
        raise ValueError(f"x of shape {x.shape} has 2**31 pixels or more in one example.")
    return _convolve(p, axes, offset_groups, x, kernel, offsets, mask)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _convolve(p: Problem, axes: Layout, offset_groups: int, *given: Any) -> Array:
    pairs = zip(("x", "kernel", "y", "y"), given)
    arrays = [axes.inward(role, a) for role, a in pairs if a is not None]
    batch = p.batch_shape(arrays[0].shape)
    if 0 in (*arrays[0].shape, *arrays[1].shape):
        return axes.outward(jnp.zeros(p.shape("y", batch), p.dtype))
    x, kernel, *shifts = arrays
    # Large arrays of integers stay as they are, and are converted a block at a time.
    x = x.astype(p.operand_dtype) if dtypes.kind(x.dtype) >= dtypes.FLOAT else x
    operands = [x, kernel.astype(p.operand_dtype), *shifts]
    g, cell = p.geometry, windowed.Cell(p.shape("y", ()), p.dtype)
    pixels, samples = g.pixels * p.channels, g.windows * shifts[0].shape[-1]
    rows, roles = Geometry(()), f"b-{'y' * len(shifts)}y"
    if samples > max(pixels, 2**22):  # One example's offsets are so large that slices may cut them.
        operands.append(jnp.broadcast_to(lax.iota(np.int32, g.out[0]), (*batch, g.out[0])))
        rows, roles = Geometry((Axis(g.out[0], 1),)), f"{roles}y"

    def held(_: Target, rows: Geometry) -> int:
        size = samples * rows.pixels // g.out[0] if rows.rank else max(pixels, samples)
        return 3 * size * p.accumulator.itemsize

    layer = Deformation(p, offset_groups)
    rest = {"held": held, "vjp": layer.vjp, "like": p}
    return axes.outward(windowed.run("deform", layer.forward, rows, roles, cell, *operands, **rest))
