"""lax's pooling primitives as ours on a CPU, and as themselves on an accelerator."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from jaxconv._ops.programs import compiled
from jaxconv._primitive.operation import parts_per_axis
from jaxconv._spec import Axis, Geometry, Shape, Target, dtypes, is_symbolic
from jaxconv._windows.pool import Pool

NAMES = {
    lax.reduce_window_max_p: "max pool",
    lax.reduce_window_sum_p: "sum pool",
    lax.select_and_scatter_add_p: "max pool's transpose",
}


def replacement(
    primitive: core.Primitive, types: Sequence[Any], params: dict[str, Any]
) -> Callable[..., Array]:
    """Our function for the primitive, as one `jit` call. Otherwise `ValueError` says why."""
    image, ones = types[-1], (1,) * types[-1].ndim
    if dtypes.kind(image.dtype) != dtypes.FLOAT or any(a.weak_type for a in types):
        raise ValueError("it is not of a strong floating type")
    if params.get("select_prim", lax.ge_p) is not lax.ge_p:
        raise ValueError("it is of a minimum")
    if max(params.get("base_dilation", ones), default=1) > 1:
        raise ValueError("its input is dilated")
    window = (params["window_dimensions"], params["window_strides"])
    fields = (*window, params.get("window_dilation", ones), *zip(*params["padding"]))
    axes = list(map(Axis, image.shape, *fields))
    # Axes before the first window are the batch, and those after the last are the channels.
    active = [i for i, a in enumerate(axes) if not a.plain]
    if not active:
        raise ValueError("it has no window")
    first, stop = active[0], active[-1] + 1
    if any(is_symbolic(n) for a in axes[first:] for n in vars(a).values()):
        raise ValueError("only batch axes may be symbolic")
    # lax writes `cumsum` and `cummax` so, and XLA has a program for them that takes linear time.
    a = axes[first]
    if len(active) == 1 and a.kernel == a.size == a.out > 2 and 0 in (a.low, a.high):
        raise ValueError("it is cumulative")
    if 0 in image.shape:
        raise ValueError("it is empty")
    if any(n > 1 for a in types for n in parts_per_axis(a)[first:]):
        raise ValueError("an axis other than the batch is split over devices")
    g = Geometry(tuple(axes[first:stop])).check()

    def ours(*arrays: Array) -> Array:
        with dtypes.enabled(image.dtype):
            return jaxconv_pooling(primitive, g, first, *arrays)

    return ours


@compiled(0, 1, 2)
def jaxconv_pooling(primitive: core.Primitive, g: Geometry, first: int, *arrays: Array) -> Array:
    stop = first + g.rank
    channels = arrays[0].shape[stop:]
    *dy, x = (a.reshape(*a.shape[:stop], math.prod(channels)) for a in arrays)
    pool, fixed = _OursOnCpu(channel_axes=channels), lax.stop_gradient(x)
    if dy:
        result = pool.run(pool.spread, g, x.dtype, fixed, *dy)
    elif primitive is lax.reduce_window_max_p:
        result = pool.run(pool.maximum, g, x.dtype, fixed, x)
    else:
        result = pool.run(pool.collect, g, x.dtype, x)
    return result.reshape(*result.shape[:-1], *channels)


@dataclasses.dataclass(frozen=True)
class _OursOnCpu(Pool):
    """A pool that an accelerator compiles as lax wrote it, since ours saves it no kernels.

    The platform is known only once the program is compiled, so the pool is replaced in any case.
    """

    channel_axes: Shape = ()
    keeps_batch_axes = True

    def maximum(self, target: Target, g: Geometry, _: Array, x: Array) -> list[Array]:
        if target.is_cpu:
            return super().maximum(target, g, x, x)
        return [self._by_lax(lax.reduce_window_max_p, g, x)]

    def collect(self, target: Target, g: Geometry, *arrays: Array) -> list[Array]:
        if target.is_cpu:
            return super().collect(target, g, *arrays)
        if len(arrays) == 1:
            return [self._by_lax(lax.reduce_window_sum_p, g, *arrays)]
        pool = functools.partial(self._by_lax, lax.reduce_window_max_p, g)
        return [jax.jvp(pool, arrays[:1], arrays[1:])[1]]

    def spread(self, target: Target, g: Geometry, *arrays: Array) -> list[Array]:
        *x, dy = arrays
        if target.is_cpu or (x and max(g.dilation) > 1):  # lax lacks that gradient.
            return super().spread(target, g, *arrays)
        if x:
            pool = functools.partial(self._by_lax, lax.reduce_window_max_p, g)
            return list(jax.vjp(pool, *x)[1](dy))
        pool = functools.partial(self._by_lax, lax.reduce_window_sum_p, g)
        image = jax.ShapeDtypeStruct((1, *g.size), dy.dtype)
        return list(jax.linear_transpose(pool, image)(dy))

    def _by_lax(self, primitive: core.Primitive, merged: Geometry, x: Array) -> Array:
        """The pool of a batch of one example, in the shape that lax was given."""
        g = Geometry((*merged.axes[:-1], *(Axis(n, 1) for n in self.channel_axes)))
        y = primitive.bind(
            x.reshape(g.size),
            window_dimensions=g.kernel,
            window_strides=g.stride,
            padding=tuple(g.padding),
            base_dilation=(1,) * g.rank,
            window_dilation=g.dilation,
        )
        return y.reshape(1, *merged.out)
