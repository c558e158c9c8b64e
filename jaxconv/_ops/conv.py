"""The three passes of a convolution."""

from typing import Any

import jax
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxconv._ops import arguments
from jaxconv._ops.arguments import Compute
from jaxconv._ops.layout import Layout
from jaxconv._ops.names import Algorithm, LayoutName, Padding, PaddingMode, PerAxis, Sizes
from jaxconv._ops.operands import as_array
from jaxconv._primitive import autodiff
from jaxconv._spec import ROLES, Op, Problem, dtypes


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
    groups: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """Convolves `x` with `kernel`: cross-correlation, as in every deep-learning library.

    >>> import jax.numpy as jnp, jaxconv
    >>> images, kernel = jnp.ones((8, 32, 32, 3)), jnp.ones((5, 5, 3, 16))
    >>> jaxconv.conv(images, kernel, stride=2, padding="SAME").shape
    (8, 16, 16, 16)

    With one group, `y[p, o]` sums over `t, c`:
    `x[p*stride + t*dilation - low, c] * kernel[t, c, o]`.

    Args:
        x: `(*batch, *S, C)`, or channels first `(*batch, C, *S)`. Any number of batch axes.
        kernel: `(*K, C/groups, O)`, or channels first `(O, C/groups, *K)`. Its rank gives the
            number of spatial axes.
        stride: The step between windows: an int, or one per axis.
        padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, `"CAUSAL"`, `"FULL"` or an int; or per axis
            one of those or a `(low, high)` pair. Negative amounts crop.
        dilation: The step between taps: an int, or one per axis.
        padding_mode: `"zeros"`, `"reflect"`, `"symmetric"`, `"replicate"` or `"circular"`: one
            for all axes, or one per axis.
        layout: `"channels_last"` or `"channels_first"`.
        groups: Splits `C` and `O` into this many independent convolutions. `C` is depthwise.
        precision: As for `jnp.einsum`.
        preferred_element_type: The dtype returned; by default the operands' promoted one. Sums
            are at least this wide, and at least float32 for floats.
        algorithm: `"auto"` picks by estimated times on a CPU, and by rules on an accelerator.
            `"autotune"` times the candidates once. Any other value names a lowering, such as
            `"im2col"` or `"xla"`. `explain` shows what runs.
        workspace: The most bytes of columns to hold at once. One window's are always allowed.
        exact: Whether each result must be a sum of the products in its own window, and nothing
            else. `False` lets `"auto"` and `"autotune"` use Winograd's algorithm and the FFT at
            the default precision. They are faster on wide layers and large kernels, but mix
            neighbouring windows, so a causal layer sees traces of the future. Naming a
            lowering overrides this.

    Returns:
        `(*batch, *out, O)`, or channels first `(*batch, O, *out)`.
    """
    x, kernel = as_array("x", x), as_array("kernel", kernel)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    window = (stride, padding, dilation, padding_mode)
    problem, axes = arguments.layer_problem(x, kernel, window, layout, compute)
    return run_pass(problem, axes, x, kernel)


def conv_transpose(
    y: ArrayLike,
    kernel: ArrayLike,
    *,
    output_shape: Sizes | None = None,
    output_padding: PerAxis = 0,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
    groups: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """The exact transpose of `conv` in `x`, for the same kernel and options.

    >>> import jax.numpy as jnp, jaxconv
    >>> y, kernel = jnp.ones((8, 16, 16, 64)), jnp.ones((4, 4, 3, 64))
    >>> jaxconv.conv_transpose(y, kernel, stride=2, padding="SAME").shape
    (8, 32, 32, 3)

    It satisfies `sum(conv(x, w) * y) == sum(x * conv_transpose(y, w, output_shape=S))`, without
    conjugating complex values. That is PyTorch's meaning. `jax.lax.conv_transpose` differs: by
    default it neither flips the kernel nor exchanges its channel axes, and its explicit padding
    applies to the dilated input, where ours is the forward convolution's and so crops the result.

    Args:
        y: Shaped like the result of `conv`, with `O` channels.
        kernel: The forward convolution's kernel, so its `O` axis meets the channels of `y`.
        output_shape: The spatial shape `S` of the result. With a stride, several sizes give the
            same `y`. The default is `stride` times the size of `y` under `"SAME"`, `"SAME_LOWER"`
            and `"CAUSAL"`, and otherwise the smallest size plus `output_padding`.
        output_padding: Added to the smallest size; below the stride.

    The other options are those of `conv`.

    Returns:
        `(*batch, *S, C)`, or channels first `(*batch, C, *S)`.
    """
    y, kernel = as_array("y", y), as_array("kernel", kernel)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    size, window = (output_shape, output_padding), (stride, padding, dilation, padding_mode)
    problem, axes = arguments.layer_problem(y, kernel, window, layout, compute, size)
    return run_pass(problem, axes, y, kernel)


def conv_kernel_grad(
    x: ArrayLike,
    dy: ArrayLike,
    kernel_size: Sizes,
    *,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
    groups: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """The exact transpose of `conv` in `kernel`, summed over all batch axes.

    >>> import jax.numpy as jnp, jaxconv
    >>> x, dy = jnp.ones((8, 10, 10, 3)), jnp.ones((8, 8, 9, 16))
    >>> jaxconv.conv_kernel_grad(x, dy, (3, 2)).shape
    (3, 2, 3, 16)

    It satisfies `sum(conv(x, w) * dy) == sum(w * conv_kernel_grad(x, dy, K))`.

    Args:
        x: The input of `conv`.
        dy: Shaped like the result of `conv`.
        kernel_size: `K`, a sequence with one size per spatial axis.

    The other options are those of `conv`.

    Returns:
        `(*K, C/groups, O)`, or channels first `(O, C/groups, *K)`.
    """
    x, dy = as_array("x", x), as_array("dy", dy)
    window = (stride, padding, dilation, padding_mode)
    geometry, axes = arguments.read_image(x, kernel_size, window, layout)
    batch, _, channels = axes.split("x", x.shape)
    dy_batch, out, features = axes.split("dy", dy.shape)
    if (dy_batch, out) != (batch, geometry.out):
        raise ValueError(
            f"dy must have the batch shape {batch} and spatial shape {geometry.out} of conv's "
            f"result, but has {dy_batch} and {out}."
        )
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    problem = arguments.pass_problem(Op.KERNEL_GRAD, geometry, channels, features, (x, dy), compute)
    return run_pass(problem, axes, x, dy)


def bind_pass(p: Problem, axes: Layout, *operands: Any) -> Array:
    *roles, result = ROLES[p.op]
    if not dtypes.are_bytes(*(a.dtype for a in operands)):
        operands = tuple(a.astype(p.operand_dtype) for a in operands)
    inner = (a if role == "kernel" else axes.inward(role, a) for role, a in zip(roles, operands))
    y = autodiff.apply(axes.with_kernel_form(p), *inner)
    return y if result == "kernel" else axes.outward(y)


run_pass = jax.jit(bind_pass, static_argnums=(0, 1))
