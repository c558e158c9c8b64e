"""Pools to a given size, over the last axes of an array.

On an axis of `n` pixels and `m` outputs, window `i` runs from `floor(i * n / m)` to
`ceil((i + 1) * n / m)`. Where `m` divides `n`, that is an ordinary pool.
"""

import dataclasses
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._ops.layout import Layout
from jaxconv._ops.pool import functions as pools
from jaxconv._ops.pool.stages import Pool
from jaxconv._ops.programs import compiled
from jaxconv._ops.resample import band
from jaxconv._ops.resample.steps import Steps, resample
from jaxconv._primitive import windowed
from jaxconv._primitive.leading_axes import Mapped
from jaxconv._spec import dtypes
from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import Shape
from jaxconv._spec.target import Target


@compiled(0)
def mean(out: Shape, x: Array) -> Array:
    size, dtype = x.shape[-len(out) :], dtypes.floating(x.dtype)
    if 0 in out:
        return jnp.zeros((*x.shape[: -len(out)], *out), dtype)
    if not any(map(operator.mod, size, out)):
        g = _side_by_side(size, out)
        return pools.mean(Pool(g, g.taps), Layout(True, len(out)), x)
    axes = enumerate(zip(size, out), x.ndim - len(out))
    bands = {axis: _windows(n, m) for axis, (n, m) in axes if n != m}
    return resample(x, bands, averages=True).astype(dtype)


@compiled(0, 1)
def maximum(out: Shape, with_indices: bool, x: Array) -> Any:
    """The maxima, and if asked the row-major number of each one's pixel."""
    batch, size = x.shape[: -len(out)], x.shape[-len(out) :]
    pools.require_order(x.dtype)

    def run(program: str, dtype: np.dtype, *arrays: Array) -> Array:
        if 0 in (*batch, *out):
            return jnp.zeros((*batch, *out), dtype)
        pool, mapped = _Copied.of(size, out), Mapped((True,) * len(arrays), (True,))
        cells, rows = (windowed.Cell(out, dtype),), pool.pool.windows.pixels
        compute, linear = getattr(pool, program), (pool.collect, pool.spread)
        f = windowed.Windowed("pooling", compute, mapped, cells, rows, 8 * rows, linear)
        return windowed.run(f, len(batch), *arrays)[0]

    fixed = lax.stop_gradient(x)
    maxima = run("maximum", x.dtype, fixed, x)
    return (maxima, run("locate", dtypes.INT32, fixed)) if with_indices else maxima


@dataclasses.dataclass(frozen=True)
class _Copied:
    """The programs of `Pool`, on planes whose windows are first copied side by side.

    A window that is shorter than the others repeats its last pixel.
    """

    copy: Steps
    pool: Pool

    @classmethod
    def of(cls, size: Shape, out: Shape) -> "_Copied":
        bands, copied = {}, list(size)
        for axis, (n, m) in enumerate(zip(size, out)):
            if n % m:
                pixels = _windows(n, m).tables()[0].T.ravel()
                bands[axis - len(out)], copied[axis] = band.nearest(n, pixels), len(pixels)
        return cls(Steps(tuple(bands.items())), Pool(_side_by_side(tuple(copied), out)))

    def _copied(self, target: Target, x: Array) -> Array:
        return self.copy(target, x)[0][..., None]

    def maximum(self, target: Target, _: Array, x: Array) -> list[Array]:
        return [self.pool.maximum(target, x, self._copied(target, x))[0][..., 0]]

    def locate(self, target: Target, x: Array) -> list[Array]:
        pixels = lax.iota(np.int32, math.prod(x.shape[1:])).reshape(x.shape[1:])
        (found,) = self.pool.locate(target, self._copied(target, x))
        return [self._copied(target, pixels).ravel()[found[..., 0]]]

    def collect(self, target: Target, *arrays: Array) -> list[Array]:
        return [self.pool.collect(target, *(self._copied(target, a) for a in arrays))[0][..., 0]]

    def spread(self, target: Target, x: Array, dy: Array) -> list[Array]:
        (dx,) = self.pool.spread(target, self._copied(target, x), dy[..., None])
        return self.copy.T(target, dx[..., 0])


def _windows(size: int, out: int) -> band.Band:
    edges = band.outputs(out + 1) * size
    return band.sums(size, edges[:-1] // out, -(-edges[1:] // out))


def _side_by_side(size: Shape, out: Shape) -> Geometry:
    return Geometry(tuple(Axis(n, n // m, n // m) for n, m in zip(size, out)))
