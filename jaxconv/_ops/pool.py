"""Max and average pooling."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxconv._arrays import pooling
from jaxconv._ops.arguments import as_array
from jaxconv._ops.layout import Layout
from jaxconv._ops.options import Padding, PaddingMode, PerAxis, Sizes, Window
from jaxconv._primitive import autodiff
from jaxconv._primitive.leading_axes import Mapped
from jaxconv._primitive.over_batch import Blockwise, Cell, over_batch
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import is_symbolic
from jaxconv._spec.target import Target


def max_pool(
    x: ArrayLike,
    kernel_size: Sizes,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str = "channels_last",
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
    return pool_maximum(*place(x, kernel_size, stride, padding, dilation, padding_mode, layout), x)


def avg_pool(
    x: ArrayLike,
    kernel_size: Sizes,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str = "channels_last",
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
    g, axes = place(x, kernel_size, stride, padding, dilation, padding_mode, layout)
    return pool_mean(g, axes, g.taps if count_padding else g, x)


def place(x: Any, kernel_size: Any, stride: Any, *rest: Any) -> tuple[Geometry, Layout]:
    """`rest` is `(padding, dilation, padding_mode, layout)`."""
    window = Window.parse(kernel_size, kernel_size if stride is None else stride, *rest[:-1])
    axes = Layout.parse(rest[-1], window.rank)
    _, size, channels = axes.split("x", x.shape)
    if is_symbolic(channels) and not axes.channels_first:
        raise TypeError(f"only batch axes may be symbolic, but the channels are {channels}.")
    return window.over(size), axes


@functools.partial(jax.jit, static_argnums=(0, 1))
def pool_maximum(g: Geometry, axes: Layout, x: Array) -> Array:
    if dtypes.kind(x.dtype) == dtypes.COMPLEX:
        raise TypeError(f"max_pool needs real values, since {x.dtype} has no order.")
    return axes.planes_outward(window_maximum(g, axes.planes_inward(x)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@autodiff.with_casts
def pool_mean(g: Geometry, axes: Layout, divisor: int | Geometry, x: Array) -> Array:
    """A `Geometry` as the divisor stands for the number of its taps that read its input."""
    x = x if dtypes.kind(x.dtype) >= dtypes.FLOAT else x.astype("float32")
    total = window_sum(g, axes.planes_inward(x))
    count: Any = divisor
    if isinstance(divisor, Geometry):
        count = jnp.maximum(pooling.taps_inside(divisor), 1)[..., None].astype(total.dtype)
        count = lax.broadcast_to_rank(count, total.ndim)
    return axes.planes_outward((total / count).astype(x.dtype))


def window_maximum(g: Geometry, x: Array) -> Array:
    """Channels last, like the functions below."""
    if 0 in x.shape:
        return jnp.full(_result_shape(g, x), pooling.lowest(x.dtype))
    return _run(_Step(pooling.maximum, g, x.dtype), x, slope=_AtWinners(g))


def window_sum(g: Geometry, x: Array) -> Array:
    """16-bit floats give float32."""
    wide = dtypes.widened(x.dtype)
    if 0 in x.shape:
        return jnp.zeros(_result_shape(g, x), wide)
    return _run(_Step(pooling.collect, g, wide), x, adjoint=_Step(pooling.spread, g, x.dtype))


def maximum_gradient(g: Geometry, x: Array, dy: Array) -> Array:
    forward, backward = (_Step(f, g, x.dtype) for f in (pooling.collect, pooling.spread))
    return _run(backward, _winners(g, x), dy, adjoint=forward)


@dataclasses.dataclass(frozen=True)
class _AtWinners:
    """The derivative of the maximum."""

    g: Geometry

    def __call__(self, x: Array, dx: Array) -> Array:
        forward, backward = (_Step(f, self.g, x.dtype) for f in (pooling.collect, pooling.spread))
        return _run(forward, _winners(self.g, x), dx, adjoint=backward)


def _winners(g: Geometry, x: Array) -> Array:
    return _run(_Step(pooling.winners, g, np.min_scalar_type(-g.taps)), lax.stop_gradient(x))


@dataclasses.dataclass(frozen=True)
class _Step:
    """A function of `pooling`, with its windows and the type of its result."""

    function: Callable[..., Array]
    g: Geometry
    dtype: np.dtype

    def __call__(self, target: Target, *arrays: Array) -> list[Array]:
        return [self.function(self.g, self.dtype, target, *arrays)]


def _run(step: _Step, *arrays: Array, **rules: Any) -> Array:
    g, channels = step.g, arrays[0].shape[-1]
    size = g.size if step.function is pooling.spread else g.out
    f = Blockwise(
        "pooling",
        step,
        Mapped((True,) * len(arrays), (True,)),
        (Cell((*size, channels), step.dtype),),
        max(g.extended().pixels, g.windows),
        **rules,
    )
    return over_batch(f, arrays[0].ndim - g.rank - 1, *arrays)[0]


def _result_shape(g: Geometry, x: Array) -> tuple[int, ...]:
    return (*x.shape[: -g.rank - 1], *g.out, x.shape[-1])
