"""Weighted sums that are stored as integers, rounded as SciPy rounds them.

SciPy sums in float64 and cuts off the fraction. On a flat region of 100, weights that add up to one
give 100 or 99.99999999999999, and so 100 or 99. Agreeing with it therefore takes the same
operations in the same order, each rounded once. That is done here whether or not JAX has x64 on.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arrays import shifts
from jaxconv._arrays.blocks import Block
from jaxconv._arrays.loops import Index, entry, fold_terms, materialize, positions
from jaxconv._ops.pool.taps import collect
from jaxconv._ops.programs import compiled
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.target import Target
from jaxconv.compat._ndimage.frames import in_blocks, on_images


def weighted_sum(
    x: Array, weights: Any, g: Geometry, dtype: np.dtype, cval: Any, taps: Any, pairs: bool
) -> Array:
    """`taps` are those to add, or None for all. `pairs` asks for the order of `correlate1d`."""
    order, sign = _in_pairs(weights) if pairs else (range(g.taps) if taps is None else taps, 0)
    return _run(x, g, _OrderedSum(tuple(order), sign), dtype, _in_parts(cval), _in_parts(weights))


def mean(x: Array, g: Geometry, dtype: np.dtype, cval: Any) -> Array:
    return _run(x, g, _mean, dtype, _in_parts(cval))


def _in_pairs(weights: np.ndarray) -> tuple[list[int], int]:
    """The order of the taps, and the sign with which each is first added to its mirror image."""
    n, half = len(weights), len(weights) // 2
    for sign in (1, -1) if n % 2 else ():
        if not (abs(weights[:half] - sign * weights[:half:-1]) > np.finfo(float).eps).any():
            return [half, *range(half)], sign
    return [n - 1, *range(n - 1)], 0


def _in_parts(a: Any) -> Any:
    """Numbers that add up to `a` along a new last axis, and which JAX does not narrow.

    Three float32 hold all the bits of a float64. Its raw bits would too, but a TPU emulates
    float64, and may refuse to reinterpret them.
    """
    if isinstance(a, jax.core.Tracer):
        return a[..., None]
    rest, parts, largest = np.array(jax.device_get(a), np.float64), [], np.finfo(np.float32).max
    rest = np.where(np.isinf(rest), rest, rest.clip(-largest, largest))
    for _ in range(3):
        parts.append(rest.astype(np.float32))
        rest = np.subtract(rest, parts[-1], out=np.zeros_like(rest), where=np.isfinite(rest))
    return np.stack(parts, -1)


@compiled(1, 2, 3)
def _run(x: Array, g: Geometry, f: Any, dtype: np.dtype, *numbers: Array) -> Array:
    """`f(box, windows, target, *numbers[1:])` in float64, on boxes padded with `numbers[0]`."""

    def compute(images: Array, g: Geometry, *numbers: Array) -> Array:
        return in_blocks(functools.partial(_on_box, f, g, dtype), images, g, dtype, *numbers)

    return on_images(compute, x, g, 0, *numbers).astype(dtype)


def _on_box(
    f: Any,
    g: Geometry,
    dtype: np.dtype,
    box: Array,
    windows: Geometry,
    block: Block,
    target: Target,
    *numbers: Array,
) -> Array:
    cval, *weights = (materialize(_joined, target, a) for a in numbers)

    def filled() -> Array:
        """Constant padding holds `cval` itself, which the image's type may lack."""
        wide = box.astype(np.float64)
        for axis, (a, start) in enumerate(zip(g.axes, block.start[1:]), 1):
            if a.mode == "zeros" and a.kernel > 1:
                at = positions(box.shape, axis) + (start - a.low)
                wide = jnp.where((at >= 0) & (at < a.size), wide, cval)
        return wide

    return stored(f(materialize(filled, target), windows, target, *weights), dtype)


def _joined(parts: Array) -> Array:
    return parts.astype(np.float64).sum(-1)


def _mean(box: Array, windows: Geometry, target: Target) -> Array:
    """Sums of integers are exact in any order. But XLA may multiply by a rounded `1 / count`."""
    sums, count = collect(box, None, windows, target), windows.taps
    nearest = jnp.round(sums / count)
    return jnp.where(abs(nearest * count) > abs(sums), nearest - jnp.sign(nearest), nearest)


@dataclasses.dataclass(frozen=True)
class _OrderedSum:
    order: tuple[int, ...]
    sign: int

    def __call__(self, box: Array, windows: Geometry, target: Target, weights: Array) -> Array:
        read, order = shifts.slicer(box, windows), np.array(self.order, np.int32)

        def add(i: Index, total: Array) -> Array:
            tap = entry(order, i)
            pixels = read(tap)
            if self.sign and not (isinstance(i, int) and i == 0):  # The centre has no pair.
                pixels += self.sign * read(windows.taps - 1 - tap)
            # The selection keeps the product from joining the sum in one fused multiply-add.
            product = pixels * weights[tap]
            return total + jnp.where(jnp.isnan(product), jnp.inf, product)

        zeros = jnp.zeros_like(read(0))
        return fold_terms(len(order), add, zeros) if self.order else zeros


def stored(a: Array, dtype: np.dtype) -> Array:
    """`a` as `dtype`. An integer loses the fraction and wraps round, where XLA would saturate."""
    if dtypes.kind(dtype) != dtypes.INTEGER or dtypes.kind(a.dtype) < dtypes.FLOAT:
        return a.astype(dtype)
    wide = dtypes.canonical(np.int32 if dtype.itemsize < 4 else int)
    if dtype.itemsize < wide.itemsize:
        return a.astype(wide).astype(dtype)
    size = abs(a).astype(f"u{wide.itemsize}")
    return jnp.where(a < 0, -size, size).astype(dtype)
