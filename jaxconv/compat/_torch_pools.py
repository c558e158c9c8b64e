"""The pools of `torch.nn.functional`."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxconv._ops.arguments import as_array
from jaxconv._ops.layout import Layout
from jaxconv._ops.options import Window, integer
from jaxconv._ops.pool.functions import maximum, mean
from jaxconv._ops.pool.stages import Pool
from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import ceil_div
from jaxconv.compat._torch_options import Ints, check_ndim, ints, named, window_options


def _windows(
    input: Array, rank: int, kernel_size: Ints, stride: Any, padding: Ints, dilation: Ints
) -> Geometry:
    check_ndim("input", as_array("input", input), rank + 1, rank + 2)
    kernel = ints("kernel_size", kernel_size, rank, 1)
    unset = stride is None or (isinstance(stride, Sequence) and not stride)
    options = window_options(rank, kernel if unset else stride, padding, dilation)
    if any(p > k // 2 for p, k in zip(options["padding"], kernel)):
        raise ValueError(
            f"padding must be at most half of kernel_size={kernel}, as in PyTorch, got {padding}."
        )
    return Window.parse(kernel, **options, padding_mode="zeros").place(input.shape[-rank:])


def _with_partial_window(a: Axis) -> Axis:
    """`ceil_mode` keeps a last window that overhangs, unless it would start in the padding."""
    count = min(ceil_div(a.padded - a.span, a.stride) + 1, ceil_div(a.size + a.low, a.stride))
    return a.fitted(count) if count > max(a.out, 0) else a


def _max_pool(rank: int) -> Callable[..., Array]:
    def function(
        input: Array,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Array:
        """It returns no indices. The gradient of a tie goes to the first maximum."""
        if return_indices:
            raise ValueError(
                "return_indices=True is not supported. To unpool, use the pool's jax.vjp."
            )
        g = _windows(input, rank, kernel_size, stride, padding, dilation)
        g = g.map(_with_partial_window) if ceil_mode else g
        return maximum(Pool(g.check()), Layout(True, rank), input)

    return named(function, f"max_pool{rank}d")


def _avg_pool(rank: int) -> Callable[..., Array]:
    def function(
        input: Array,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Array:
        """The mean of integers is float32."""
        floor = _windows(input, rank, kernel_size, stride, padding, 1)
        g = (floor.map(_with_partial_window) if ceil_mode else floor).check()
        pool = Pool(g, counted=g)
        if divisor_override is not None:
            pool = Pool(g, integer("divisor_override", divisor_override, 1))
        elif count_include_pad:  # The padding counts, but not the overhang of a partial window.
            padded = (
                a.replace(size=f.padded, low=0, high=a.high - f.high)
                for a, f in zip(g.axes, floor.axes)
            )
            pool = Pool(g, counted=Geometry(tuple(padded)))
        return mean(pool, Layout(True, rank), input)

    return named(function, f"avg_pool{rank}d")


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
