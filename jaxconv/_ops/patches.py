"""`im2col` and its transpose, `col2im`."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxconv._ops.arguments import checked_fill, read_image
from jaxconv._ops.layout import Layout
from jaxconv._ops.names import LayoutName, Padding, PaddingMode, PerAxis, Sizes
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import Window, choice, sizes
from jaxconv._ops.programs import compiled
from jaxconv._primitive import autodiff
from jaxconv._spec import Geometry, Op, Problem, Shape, dtypes


def im2col(
    x: ArrayLike,
    kernel_size: Sizes,
    *,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
    fill_value: ArrayLike = 0,
    flatten: bool = True,
    dtype: DTypeLike | None = None,
) -> Array:
    """Copies every window of `x` into a column, bit for bit.

    >>> import jax.numpy as jnp, jaxconv
    >>> signal = jnp.arange(5).reshape(5, 1)
    >>> print(jaxconv.im2col(signal, (3,)))
    [[0 1 2]
     [1 2 3]
     [2 3 4]]

    `columns[p, t, c] = x[p*stride + t*dilation - low, c]`. In either layout, a column is ordered
    like a plain reshape of that layout's ungrouped kernel.

    Args:
        x: `(*batch, *S, C)`, or channels first `(*batch, C, *S)`, of any numeric dtype.
        kernel_size: `K`, a sequence with one size per spatial axis.
        fill_value: A scalar that stands in for zero padding, such as `-inf` for a max pool. It
            has no gradient. One that `dtype` cannot hold is refused, unless it is traced.
        flatten: Whether to merge the tap and channel axes.
        dtype: The dtype returned; by default that of `x`.

    The other options are those of `conv`.

    Returns:
        `(*batch, *out, prod(K)*C)`, or channels first `(*batch, C*prod(K), *out)`. Unflattened,
        `(*batch, *out, *K, C)`, or channels first `(*batch, C, *K, *out)`.
    """
    x = as_array("x", x)
    g, axes = read_image(x, kernel_size, (stride, padding, dilation, padding_mode), layout)
    result = dtypes.result_type("dtype", dtype, dtypes.of(x))
    return _im2col(g, axes, result, bool(flatten), x, checked_fill(fill_value, result))


def col2im(
    cols: ArrayLike,
    output_shape: Sizes,
    kernel_size: Sizes,
    *,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
    reduce: Literal["sum", "mean"] = "sum",
    flatten: bool = True,
    dtype: DTypeLike | None = None,
) -> Array:
    """Adds every column back onto its window: the exact transpose of `im2col`.

    >>> import jax.numpy as jnp, jaxconv
    >>> columns = jaxconv.im2col(jnp.arange(5.0).reshape(5, 1), (3,))
    >>> print(jaxconv.col2im(columns, (5,), (3,))[:, 0])
    [0. 2. 6. 6. 4.]
    >>> print(jaxconv.col2im(columns, (5,), (3,), reduce="mean")[:, 0])
    [0. 1. 2. 3. 4.]

    The order of the additions is fixed, so the result is deterministic on every device.

    Args:
        cols: Shaped like the result of `im2col` with the same options.
        output_shape: `S`, the spatial shape of the result.
        kernel_size: `K`, a sequence with one size per spatial axis.
        reduce: `"sum"`, or `"mean"` to divide by how often each element was copied, which
            inverts `im2col`. An element that no window covers is 0.
        flatten: Whether the tap and channel axes of `cols` are merged.
        dtype: The dtype returned; sums are at least this wide. By default that of `cols`, but
            int32 for a sum of bools and float32 for a mean of integers or bools.

    The other options are those of `conv`.

    Returns:
        `(*batch, *S, C)`, or channels first `(*batch, C, *S)`.
    """
    cols = as_array("cols", cols)
    window = Window.parse(kernel_size, stride, padding, dilation, padding_mode)
    axes = Layout.parse(layout, window.rank)
    geometry = window.over(sizes("output_shape", output_shape, window.rank, least=0))
    mean = choice("reduce", reduce, ("sum", "mean")) == "mean"
    default = dtypes.of(cols)
    if dtypes.kind(default) < (dtypes.FLOAT if mean else dtypes.INTEGER):
        default = dtypes.FLOAT32 if mean else dtypes.INT32
    result = dtypes.result_type("dtype", dtype, default)
    if dtypes.kind(result) < dtypes.kind(default):
        raise TypeError(
            f"dtype={result} cannot hold a {reduce} of {cols.dtype}; the default is {default}."
        )
    return _col2im(geometry, axes, result, bool(flatten), mean, cols)


def _unflattened(shape: Shape, g: Geometry, axes: Layout, flatten: bool) -> Shape:
    """The `shape` of columns with an axis for each of the kernel's, once it is checked."""
    taps = () if flatten else g.kernel
    n = len(shape) - g.rank - len(taps) - 1
    if n < 0:
        raise ValueError(
            f"cols needs at least {len(shape) - n} axes for kernel_size={g.kernel} and "
            f"flatten={flatten}, but has shape {shape}."
        )
    if axes.channels_first:
        depth, kernel, out = shape[n], shape[n + 1 : -g.rank], shape[-g.rank :]
    else:
        depth, kernel, out = shape[-1], shape[n + g.rank : -1], shape[n : n + g.rank]
    if out != g.out:
        raise ValueError(
            f"cols has a {'x'.join(map(str, out))} grid of windows, but "
            f"{'x'.join(map(str, g.out))} were expected for output_shape={g.size}."
        )
    if kernel != taps:
        raise ValueError(f"cols has tap axes {kernel}, but kernel_size={g.kernel}.")
    if flatten and depth % g.taps:
        raise ValueError(
            f"cols has columns of length {depth}, which must be a multiple of the {g.taps} "
            f"taps of kernel_size={g.kernel}."
        )
    grid = g.kernel + out if axes.channels_first else out + g.kernel
    return axes.join(shape[:n], grid, depth // g.taps if flatten else depth)


def _of_kind(a: Array, dtype: np.dtype) -> Array:
    """Converts to another kind, such as complex, outside the primitive, where JAX transposes it."""
    return a if dtypes.kind(a.dtype) == dtypes.kind(dtype) else a.astype(dtype)


def _on_ones(p: Problem, dtype: DTypeLike) -> Array:
    """im2col of one single-channel image of ones."""
    ones = jnp.ones((*p.geometry.size, 1), dtype)
    problem = p.replace(op=Op.IM2COL, channels=1, dtype=ones.dtype)
    return autodiff.apply(problem, ones)


@compiled(0, 1, 2, 3)
def _im2col(g: Geometry, axes: Layout, dtype: Any, flatten: bool, x: Array, fill: Any) -> Array:
    x = axes.planes_inward(_of_kind(x, dtype))
    p = Problem(Op.IM2COL, g, x.shape[-1], dtype, dtype, taps_first=axes.channels_first)
    columns = autodiff.apply(p, x)
    if fill is not None:
        inside = lax.broadcast_to_rank(_on_ones(p, bool), columns.ndim)
        columns = jnp.where(inside, columns, lax.stop_gradient(fill).astype(p.dtype))
    columns = axes.planes_outward(columns)
    stop = columns.ndim - g.rank * axes.channels_first  # The taps and the channels end here.
    return lax.collapse(columns, stop - g.rank - 1, stop) if flatten else columns


@compiled(0, 1, 2, 3, 4)
def _col2im(g: Geometry, axes: Layout, dtype: Any, flatten: bool, mean: bool, cols: Any) -> Array:
    columns = axes.planes_inward(cols.reshape(_unflattened(cols.shape, g, axes, flatten)))
    wide = dtypes.accumulator(dtype, dtype)
    columns = _of_kind(columns, wide)
    p = Problem(Op.COL2IM, g, columns.shape[-1], dtype, dtype, taps_first=axes.channels_first)
    if not mean:
        return axes.planes_outward(autodiff.apply(p, columns))
    total = autodiff.apply(p.replace(dtype=wide), columns)
    counting = p.replace(channels=1, dtype=dtypes.INT32)
    count = autodiff.apply(counting, _on_ones(p, np.int32))
    count = lax.broadcast_to_rank(jnp.maximum(count, 1).astype(wide), total.ndim)
    return axes.planes_outward((total / count).astype(p.dtype))
