"""`max_pool` and `avg_pool`, and the same pools on checked windows for `compat` and `swap`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxconv._ops.layout import Layout
from jaxconv._ops.names import LayoutName, Padding, PaddingMode, PerAxis, Sizes
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import Window
from jaxconv._ops.pool.stages import Pool
from jaxconv._ops.pool.taps import lowest
from jaxconv._ops.programs import compiled
from jaxconv._primitive import windowed
from jaxconv._primitive.leading_axes import Mapped
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import is_symbolic


def max_pool(
    x: ArrayLike,
    kernel_size: Sizes,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
) -> Array:
    """The maximum of each window, channel by channel.

    >>> import jax.numpy as jnp, jaxconv
    >>> signal = jnp.array([-3.0, -1.0, -4.0, -2.0, -5.0]).reshape(5, 1)
    >>> print(jaxconv.max_pool(signal, (2,), padding="SAME")[:, 0])
    [-1. -2. -5.]

    Zero padding never wins: a window that holds nothing else gives the dtype's lowest value. A NaN
    always wins. The gradient goes to the first maximum of each window, and forward mode works.

    Args:
        x: `(*batch, *S, C)`, or channels first `(*batch, C, *S)`, of any real dtype.
        kernel_size: A sequence with one size per spatial axis.
        stride: The step between windows; by default `kernel_size`.

    The other options are those of `conv`.

    Returns:
        `(*batch, *out, C)`, or channels first `(*batch, C, *out)`.
    """
    x = as_array("x", x)
    g, axes = _place(x, kernel_size, stride, padding, dilation, padding_mode, layout)
    return maximum(Pool(g), axes, x)


def avg_pool(
    x: ArrayLike,
    kernel_size: Sizes,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
    count_padding: bool = True,
) -> Array:
    """The mean of each window, channel by channel.

    >>> import jax.numpy as jnp, jaxconv
    >>> signal = jnp.arange(1.0, 6.0).reshape(5, 1)
    >>> print(jaxconv.avg_pool(signal, (2,), padding="SAME")[:, 0])
    [1.5 3.5 2.5]
    >>> print(jaxconv.avg_pool(signal, (2,), padding="SAME", count_padding=False)[:, 0])
    [1.5 3.5 5. ]

    Sums are at least float32. The mean of integers or bools is float32.

    Args:
        count_padding: Whether zero padding counts towards the divisor. If not, a window that holds
            nothing else gives 0. The other padding modes always count.

    The other arguments, and the result's shape, are those of `max_pool`.
    """
    x = as_array("x", x)
    if not isinstance(count_padding, bool | np.bool_):
        raise TypeError(f"count_padding must be True or False, and static, got {count_padding!r}.")
    g, axes = _place(x, kernel_size, stride, padding, dilation, padding_mode, layout)
    return mean(Pool(g, g.taps) if count_padding else Pool(g, counted=g), axes, x)


def _place(
    x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, mode: Any, layout: Any
) -> tuple[Geometry, Layout]:
    window = Window.parse(kernel, kernel if stride is None else stride, padding, dilation, mode)
    axes = Layout.parse(layout, window.rank)
    _, size, channels = axes.split("x", x.shape)
    if is_symbolic(channels) and not axes.channels_first:
        raise TypeError(f"only batch axes may be symbolic, but the channels are {channels}.")
    return window.over(size), axes


def require_order(dtype: np.dtype) -> None:
    if dtypes.kind(dtype) == dtypes.COMPLEX:
        raise TypeError(f"max_pool needs real values, since {dtype} has no order.")


@compiled(0, 1)
def maximum(pool: Pool, axes: Layout, x: Array) -> Array:
    require_order(x.dtype)
    x = axes.planes_inward(x)
    return axes.planes_outward(_run(pool, pool.maximum, lax.stop_gradient(x), x))


@compiled(0, 1)
def mean(pool: Pool, axes: Layout, x: Array) -> Array:
    return axes.planes_outward(_run(pool, pool.collect, axes.planes_inward(x)))


@compiled(0, 1)
def indices(pool: Pool, axes: Layout, x: Array) -> Array:
    """For each value of `maximum`, the row-major number of its pixel, as int32."""
    return axes.planes_outward(_run(pool, pool.locate, lax.stop_gradient(axes.planes_inward(x))))


def maximum_gradient(pool: Pool, x: Array, dy: Array) -> Array:
    """Channels last, the gradient of `maximum` at `x`."""
    return _run(pool, pool.spread, lax.stop_gradient(x), dy)


def _run(pool: Pool, program: windowed.Program, *arrays: Array) -> Array:
    """One of the programs of `pool`, on channels-last arrays with any batch axes."""
    g, (*_, channels), dtype = pool.windows, arrays[0].shape, arrays[0].dtype
    size, linear = g.out, (pool.collect, pool.spread)
    if program == pool.spread:
        size, linear = g.size, linear[::-1]
    batch = arrays[0].shape[: -g.rank - 1]
    result = dtype if program == pool.maximum else dtypes.floating(dtype)
    if program == pool.locate:
        result = dtypes.INT32
    if 0 in arrays[0].shape:
        fill = lowest(dtype) if program == pool.maximum else 0
        return jnp.full((*batch, *size, channels), fill, result)
    f = windowed.Windowed(
        "pooling",
        program,
        Mapped((True,) * len(arrays), (True,)),
        (windowed.Cell((*size, channels), result),),
        rows=max(g.extended().pixels, g.windows),
        linear=linear,
        by_channel=True,
        keeps_batch_axes=pool.keeps_batch_axes,
    )
    return windowed.run(f, len(batch), *arrays)[0]
