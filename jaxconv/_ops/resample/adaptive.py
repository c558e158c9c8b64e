"""Pools to a given size, over the last axes of an array.

On an axis of `n` pixels and `m` outputs, window `i` runs from `floor(i * n / m)` to
`ceil((i + 1) * n / m)`. Where `m` divides `n`, that is an ordinary pool.
"""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._ops.layout import Layout
from jaxconv._ops.pool import functions as pools
from jaxconv._ops.programs import compiled, either
from jaxconv._ops.resample import band
from jaxconv._ops.resample.steps import resample, uncut
from jaxconv._primitive import windowed
from jaxconv._primitive.operation import gathered
from jaxconv._spec import Axis, Geometry, Shape, Target, dtypes
from jaxconv._windows.pool import Pool


@compiled(0)
def mean(out: Shape, x: Array) -> Array:
    size, dtype = x.shape[-len(out) :], dtypes.floating(x.dtype)
    if 0 in out:
        return jnp.zeros((*x.shape[: -len(out)], *out), dtype)
    if not any(map(operator.mod, size, out)):
        g = _side_by_side(size, out)
        return pools.mean(g, Layout(True, len(out)), g.taps, None, x)
    axes = enumerate(zip(size, out), x.ndim - len(out))
    return resample(x, {axis: band.sums(n, m) for axis, (n, m) in axes if n != m}, dtype, True)


@compiled(0, 1)
def maximum(out: Shape, with_indices: bool, x: Array) -> Any:
    """The maxima, and if asked the row-major number of each one's pixel.

    It takes the last axis first: a window's first maximum is in the first row that holds one.
    """
    batch, size = x.shape[: -len(out)], x.shape[-len(out) :]
    pools.require_order(x.dtype)
    if 0 in (*batch, *out):
        zeros = jnp.zeros((*batch, *out), x.dtype)
        return (zeros, zeros.astype(np.int32)) if with_indices else zeros
    if not any(map(operator.mod, size, out)):
        g = _side_by_side(size, out)
        y = pools.maximum(g, Layout(True, len(out)), x)
        return (y, pools.indices(g, x)) if with_indices else y
    found: Any = 0
    x = values = gathered(x, range(len(batch), x.ndim))
    for axis in range(-1, -len(out) - 1, -1):
        windows = band.sums(size[axis], out[axis])
        if with_indices:
            pixel = _along(True, lax.stop_gradient(x), x.ndim + axis, windows)
            found = jnp.take_along_axis(found, pixel, axis) if axis < -1 else 0
            found += pixel * math.prod(size[axis:][1:])
        x = _along(False, x, x.ndim + axis, windows)
    if with_indices:
        return x, found
    # Without indices or derivatives the first axis may come first, whose rows are long.
    for axis, (n, m) in enumerate(zip(size, out), len(batch)):
        values = _along(False, values, axis, band.sums(n, m))
    return either(values, x)


def _along(locates: bool, x: Array, axis: int, windows: band.Band) -> Array:
    """Along one axis, each window's maximum or its pixel, by a pool over copies of the windows.

    The copies lie tap by tap, so rows are long. A window that is shorter than the others repeats
    its last pixel.
    """
    n, m, k = windows.size, windows.out, windows.width

    def pixel(i: Any) -> Any:
        return (windows.first(i % m) + i // m).clip(max=((i.astype("i8") % m + 1) * n - 1) // m)

    def held(_: Target, g: Geometry) -> int:
        return 12 * m * k * g.size[1]

    def compute(_: Target, g: Geometry, x: Array) -> list[Array]:
        pool, rows = Pool(), resample(x, {1: band.nearest(n, m * k, pixel)}, x.dtype)
        pooled = Geometry((Axis(m * k, k, dilation=m),))
        if not locates:
            return [pool.run(pool.maximum, pooled, x.dtype, lax.stop_gradient(rows), rows)]
        with jax.enable_x64(True):
            first = windows.first(jnp.arange(m)).astype(np.int32)
        return [pool.run(pool.locate, pooled, dtypes.INT32, rows) + first[None, :, None]]

    after = math.prod(x.shape[axis + 1 :])
    g, dtype = Geometry((uncut(windows), Axis(after, 1))), dtypes.INT32 if locates else x.dtype
    rows, cell = x.reshape(*x.shape[:axis], n, after), windowed.Cell((m, after), dtype)
    y = windowed.run("pooling", compute, g, "xy", cell, rows, held=held)
    return y.reshape(*x.shape[:axis], m, *x.shape[axis + 1 :])


def _side_by_side(size: Shape, out: Shape) -> Geometry:
    return Geometry(tuple(Axis(n, n // m, n // m) for n, m in zip(size, out)))
