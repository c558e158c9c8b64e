"""`max_pool` and `avg_pool`, and the same pools on checked windows for `compat`."""

from typing import Any

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxconv._ops.arguments import read_image
from jaxconv._ops.layout import Layout
from jaxconv._ops.names import LayoutName, Padding, PaddingMode, PerAxis, Sizes
from jaxconv._ops.operands import as_array
from jaxconv._ops.programs import compiled
from jaxconv._spec import Geometry, dtypes, is_symbolic
from jaxconv._windows.large_windows import pixels
from jaxconv._windows.pool import Pool, live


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
    return maximum(g, axes, x)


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
    counted = tuple((0, 0) if a.mode == "zeros" else (a.low, a.high) for a in g.axes)
    return mean(g, axes, g.taps, None, x) if count_padding else mean(g, axes, 1, counted, x)


def _place(
    x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, mode: Any, layout: Any
) -> tuple[Geometry, Layout]:
    window = (kernel if stride is None else stride, padding, dilation, mode)
    g, axes = read_image(x, kernel, window, layout)
    if is_symbolic(x.shape[-1]):
        raise TypeError(f"only batch axes may be symbolic, but the channels are {x.shape[-1]}.")
    return g, axes


def require_order(dtype: np.dtype) -> None:
    if dtypes.kind(dtype) == dtypes.COMPLEX:
        raise TypeError(f"max_pool needs real values, since {dtype} has no order.")


@compiled(0, 1)
def maximum(g: Geometry, axes: Layout, x: Array) -> Array:
    require_order(x.dtype)
    x, pool = axes.planes_inward(x), Pool()
    return axes.planes_outward(pool.run(pool.maximum, g, x.dtype, lax.stop_gradient(x), x))


@compiled(0, 1, 2, 3)
def mean(g: Geometry, axes: Layout, divisor: int, counted: Any, x: Array) -> Array:
    """`divisor` and `counted` are those of `Pool`."""
    x, pool = axes.planes_inward(x), Pool(divisor, counted)
    return axes.planes_outward(pool.run(pool.collect, g, dtypes.floating(x.dtype), x))


@compiled(0)
def indices(g: Geometry, x: Array) -> Array:
    """For each maximum of planes with zero padding, the row-major number of its pixel, as int32."""
    planes, pool = lax.stop_gradient(x)[..., None], Pool()
    won = pool.run(pool.locate, g, dtypes.INT32, planes)
    return pixels(won, live(g))[..., 0]
