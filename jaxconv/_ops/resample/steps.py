"""Applies one band to each axis in turn. The gradient applies the transposed bands."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.gather import along_axis
from jaxconv._arrays.loops import UNROLL, VECTOR, Index, entry, materialize, sum_terms
from jaxconv._arrays.means import divided
from jaxconv._ops.resample.band import Band
from jaxconv._primitive import windowed
from jaxconv._primitive.leading_axes import Mapped
from jaxconv._spec import dtypes
from jaxconv._spec.sizes import known
from jaxconv._spec.target import Target

# In units of one tap on a long row: storing an element, and a tap on a short row.
_STORED, _SCATTERED = 3, 4


def resample(x: Array, bands: Mapping[int, Band], averages: bool = False) -> Array:
    """`x` with `bands[axis]` applied along each of those axes. Weighted integers give float32.

    If it `averages`, each result is then divided by the number of pixels that it has read.
    """
    shape = tuple(bands[axis].out if axis in bands else n for axis, n in enumerate(x.shape))
    copies = all(band.copies for band in bands.values())
    dtype = x.dtype if copies else dtypes.floating(x.dtype)
    if not bands or 0 in shape:
        return jnp.zeros(shape, dtype) if bands else x
    forward = Steps(
        tuple((axis - x.ndim, band) for axis, band in bands.items()), averages and not copies
    )
    cell, mapped = windowed.Cell(shape, dtype), Mapped((True,), (True,))
    f = windowed.Windowed("resampling", forward, mapped, (cell,), 1, linear=(forward, forward.T))
    return windowed.run(f, 0, x)[0]


@dataclasses.dataclass(frozen=True)
class Steps:
    """The program of `resample`. Sums of 16-bit floats are float32, and are left so."""

    bands: tuple[tuple[int, Band], ...]  # Axes count from the end.
    averages: bool = False
    transposed: bool = False

    @property
    def T(self) -> "Steps":
        return dataclasses.replace(self, transposed=not self.transposed)

    def along(self, axes: Sequence[int]) -> "Steps":
        """The same steps, with the one along axis `i` moved to `axes[i]`."""
        return dataclasses.replace(self, bands=tuple((axes[i], band) for i, band in self.bands))

    def __call__(self, target: Target, x: Array) -> list[Array]:
        if not self.averages:
            return [self._sums(target, x)]
        if self.transposed:
            return [self._sums(target, self._divided(x))]
        return [self._divided(self._sums(target, x))]

    def _divided(self, y: Array) -> Array:
        y, counts = y.astype(dtypes.widened(y.dtype)), []
        for axis, band in self.bands:
            others = [i for i in range(y.ndim) if i != y.ndim + axis]
            counts.append(jnp.expand_dims(band.counts.astype(np.int32), others))
        return divided(y, math.prod(counts))

    def _sums(self, target: Target, x: Array) -> Array:
        bands = {axis: band.transposed if self.transposed else band for axis, band in self.bands}
        # Shrinking comes first, and the last axis, whose rows are short, meets the smallest image.
        shrinking = [axis for axis in sorted(bands) if bands[axis].out < bands[axis].size]
        order = [*shrinking, *sorted(bands.keys() - shrinking, reverse=True)]
        short = {axis for axis in order if math.prod(map(known, x.shape[axis:][1:])) < VECTOR}

        def cost(*axes: int) -> int:
            """The cost per element of one loop that takes the steps along `axes` together."""
            return math.prod(bands[a].taps for a in axes) * (_SCATTERED if short & {*axes} else 1)

        def run(axes: list[int], x: Array) -> Array:
            return functools.reduce(lambda x, a: _along(x, x.ndim + a, bands[a], target), axes, x)

        # XLA fuses one step into the next, which multiplies their taps, unless it is stored.
        fused = order[:1]
        for axis in order[1:]:
            growth = bands[axis].out / bands[axis].size
            if cost(*fused) + _STORED + growth * cost(axis) < growth * cost(*fused, axis):
                x, fused = materialize(functools.partial(run, fused), target, x), []
            fused = [*fused, axis]
        return run(fused, x)


def _along(x: Array, axis: int, band: Band, target: Target) -> Array:
    """`y[i] = sum(weights[t, i] * x[pixels[t, i]] for t in taps)` along `axis`, as one loop."""
    pixels, weights = band.tables()
    numbers = along_axis(axis, x.ndim)
    sizes = (*x.shape[:axis], 1, *x.shape[axis + 1 :])

    def read(tap: Index) -> Array:
        return lax.gather(x, entry(pixels, tap)[:, None], numbers, sizes, mode="promise_in_bounds")

    if band.copies:
        return read(0)
    wide = dtypes.widened(dtypes.floating(x.dtype))
    weights = weights.astype(np.finfo(wide).dtype)

    def term(tap: Index) -> Array:
        weight = jnp.expand_dims(entry(weights, tap), numbers.offset_dims)
        product = read(tap).astype(wide) * weight.astype(wide)
        is_full = isinstance(tap, int) and weights[tap].all()
        return product if is_full else jnp.where(weight != 0, product, 0)  # 0 * NaN would be NaN.

    if band.taps > UNROLL and not target.is_cpu:  # Each step of a loop would launch a kernel.
        return jax.vmap(term)(lax.iota(np.int32, band.taps)).sum(0)
    return sum_terms(band.taps, term)
