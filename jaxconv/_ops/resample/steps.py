"""Applies one band to each axis in turn. The gradient applies the transposed bands."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import along_axis
from jaxconv._arrays.loops import UNROLL, VECTOR, Index, entry, materialize, read, sum_terms, write
from jaxconv._arrays.means import divided
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._ops.resample.band import Band
from jaxconv._primitive import windowed
from jaxconv._spec import Axis, Geometry, Shape, Target, dtypes, known

# Set by hand, in units of one tap on a long row: storing an element, and a tap on a short row.
_STORED, _SCATTERED = 3, 4


def resample(x: Array, bands: Mapping[int, Band], dtype: np.dtype, means: bool = False) -> Array:
    """`x` with `bands[axis]` applied along each of those axes, as `dtype`.

    Weighted sums that end as integers are rounded and clipped. For `means`, each result is divided
    by the number of pixels that it has read.
    """
    shape = tuple(bands[axis].out if axis in bands else n for axis, n in enumerate(x.shape))
    if not bands or 0 in shape:
        return jnp.zeros(shape, dtype) if bands else x.astype(dtype)
    whole = [uncut(bands[i]) if i in bands else Axis(known(n), 1) for i, n in enumerate(x.shape)]
    itemsize = min(x.dtype.itemsize, dtype.itemsize)
    if len(bands) > 1 and _held(itemsize, None, Geometry(tuple(whole[i] for i in bands))) > 2**26:
        # One channel is too large. After a step of its own, the axis that shrinks most can be cut.
        axis = min(bands, key=lambda axis: bands[axis].out / bands[axis].size)
        wide = dtypes.widened(dtypes.floating(dtype)) if bands[axis].weigh else x.dtype
        later = {i: band for i, band in bands.items() if i != axis}
        return resample(resample(x, {axis: bands[axis]}, wide, means), later, dtype, means)
    steps = _Steps(tuple(map(bands.get, range(x.ndim))), dtype, means)
    rest = {"linear": (steps, steps.T), "held": functools.partial(_held, itemsize)}
    cell, g = windowed.Cell(shape, dtype), Geometry(tuple(whole))
    return windowed.run("resampling", steps, g, "xy", cell, x, reorder=_reordered, **rest)


def uncut(band: Band) -> Axis:
    """Windows with the sizes of `band`, and with so much padding that no slice can cut them."""
    return Axis(band.size, band.size, low=band.size).fitted(band.out)


def _held(itemsize: int, target: Target | None, g: Geometry) -> int:
    """Steps on a narrow type hold float32. Others hold no more than their largest array."""
    elements = max(g.pixels, g.windows)
    return 12 * elements * (itemsize < 4) if target is None or target.is_cpu else 0


def _reordered(f: windowed.Windowed, order: Shape, shape: Shape) -> Any:
    n, steps = len(f.axes), f.compute
    if order[:n] != tuple(range(n)) or not isinstance(steps, _Steps):
        return None

    def stored(values: Any) -> Any:
        return tuple(values[order.index(axis) - n] for axis in range(n, len(order)))

    steps = dataclasses.replace(steps, bands=stored(steps.bands))
    cell, g = f.results[0], Geometry(stored(f.windows.axes))
    f = f.replace(compute=steps, linear=(steps, steps.T), windows=g)
    return f.replace(results=(cell._replace(shape=stored(cell.shape)),)), order


@dataclasses.dataclass(frozen=True)
class _Steps:
    """The program of `resample`. Sums of 16-bit floats are float32, and are left so."""

    bands: tuple[Band | None, ...]  # For each axis but the batch.
    dtype: np.dtype
    means: bool
    transposed: bool = False

    @property
    def T(self) -> "_Steps":
        return dataclasses.replace(self, transposed=not self.transposed)

    def __call__(self, target: Target, _: Geometry, x: Array) -> list[Array]:
        bands = {axis: band for axis, band in enumerate(self.bands, 1) if band}
        y = self._sums(target, self._divided(x, bands) if self.transposed else x, bands)
        y = y if self.transposed else self._divided(y, bands)
        if dtypes.kind(self.dtype) == dtypes.INTEGER < dtypes.kind(y.dtype):
            y = jnp.floor(y + 0.5).clip(jnp.iinfo(self.dtype).min, jnp.iinfo(self.dtype).max)
        return [y]

    def _divided(self, y: Array, bands: Mapping[int, Band]) -> Array:
        counts = []
        for axis, band in bands.items() if self.means else ():
            with _like_numpy():
                outputs = (jnp if band.is_long else np).arange(band.out)
                count = (band.rows(outputs)[1] != 0).sum(0, np.int32)
            counts.append(jnp.expand_dims(count, along_axis(axis, y.ndim).offset_dims))
        return divided(y.astype(dtypes.widened(y.dtype)), math.prod(counts)) if counts else y

    def _sums(self, target: Target, x: Array, bands: Mapping[int, Band]) -> Array:
        tables = {i: band.tables(self.transposed) for i, band in bands.items() if not band.is_long}
        growth = {i: (b.out / b.size) ** (-1 if self.transposed else 1) for i, b in bands.items()}
        # Shrinking comes first, and the last axis, whose rows are short, meets the smallest image.
        shrinking = [axis for axis in bands if growth[axis] < 1]
        order = [*shrinking, *sorted(bands.keys() - shrinking, reverse=True)]
        short = {axis for axis in order if math.prod(map(known, x.shape[axis:][1:])) < VECTOR}
        wide = dtypes.widened(dtypes.floating(self.dtype))

        def cost(*axes: int) -> int:
            """The cost per element of one loop that takes the steps along `axes` together."""
            taps = math.prod(len(tables[a][0]) if a in tables else 1 for a in axes)
            return taps * (_SCATTERED if short & {*axes} else 1)

        def step(x: Array, axis: int) -> Array:
            if axis in tables:
                return _along(x, axis, *tables[axis], wide, target.is_cpu)
            return _along_long(x, axis, bands[axis], wide, self.transposed, target)

        # XLA fuses one step into the next, which multiplies their taps, unless it is stored.
        fused = order[:1]
        for axis in order[1:]:
            grows = growth[axis]
            if cost(*fused) + _STORED + grows * cost(axis) < grows * cost(*fused, axis):
                run = functools.partial(functools.reduce, step, fused)
                x, fused = materialize(run, target, x), []
            fused = [*fused, axis]
        return functools.reduce(step, fused, x)


def _along(x: Array, axis: int, pixels: Any, weights: Any, wide: np.dtype, loops: bool) -> Array:
    """`y[i] = sum(weights[t, i] * x[pixels[t, i]] for t in taps)` along `axis`, as one loop."""
    numbers, sizes = along_axis(axis, x.ndim), (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    is_known = isinstance(weights, np.ndarray)

    def take(tap: Index) -> Array:
        at, a = entry(pixels, tap)[:, None], x if is_known else as_bits(x)
        return from_bits(lax.gather(a, at, numbers, sizes, mode="promise_in_bounds"), x.dtype)

    if weights is None or (is_known and len(weights) == 1 and (weights == 1).all()):
        return take(0)
    weights = weights.astype(np.finfo(wide).dtype)

    def term(tap: Index) -> Array:
        weight = jnp.expand_dims(entry(weights, tap), numbers.offset_dims)
        product = take(tap).astype(wide) * weight.astype(wide)
        is_full = is_known and isinstance(tap, int) and weights[tap].all()
        return product if is_full else jnp.where(weight != 0, product, 0)  # 0 * NaN would be NaN.

    if len(weights) > UNROLL and not loops:
        return jax.vmap(term)(lax.iota(np.int32, len(weights))).sum(0)
    return sum_terms(len(weights), term)


@contextlib.contextmanager
def _like_numpy() -> Iterator[None]:
    """The settings under which JAX evaluates the rule of a `Band`."""
    promotion = jax.numpy_dtype_promotion("standard")
    with jax.enable_x64(True), promotion, jax.numpy_rank_promotion("allow"):
        yield


def _along_long(
    x: Array, axis: int, band: Band, wide: np.dtype, transposed: bool, target: Target
) -> Array:
    """`_along` with tables for one block of outputs at a time. Its transpose is a scatter."""
    before, after, lead = x.shape[:axis], x.shape[axis + 1 :], [0] * axis
    others = max(math.prod(map(known, before + after)), VECTOR)
    blocks = Blocks.of_at_most(target.workspace[0] // (4 * others * band.width), (band.out,))

    def table(block: Block, part: int, dtype: Any) -> Array:
        with _like_numpy():
            outputs = block.coordinates()[0]
            return materialize(lambda: band.rows(outputs)[part].astype(dtype), target)

    def step(block: Block, total: Array) -> Array:
        pixels, weights = table(block, 0, np.int32), table(block, 1, np.finfo(wide).dtype)
        if not transposed:
            used = weights if band.weigh else None
            y = materialize(lambda: _along(x, axis, pixels, used, wide, False), target)
            return write(total, [*lead, *block.start], y)
        dy = from_bits(read(as_bits(x), [*lead, *block.start], (*before, *block.size)), x.dtype)
        dy = jnp.expand_dims(block.zero_repeats(dy.astype(wide), axis), axis)
        weights = jnp.expand_dims(weights, [*range(axis), *range(axis + 2, dy.ndim)])
        terms = jnp.where(weights != 0, dy * weights.astype(wide), 0)
        return total.at[*[slice(None)] * axis, pixels].add(terms, mode="promise_in_bounds")

    shape = (*before, band.size if transposed else band.out, *after)
    return blocks.fold(step, jnp.zeros(shape, wide if band.weigh or transposed else x.dtype))
