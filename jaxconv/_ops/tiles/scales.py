"""How a model's result relates to its tile: by a scale, less a trim at the edges."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from jaxconv._ops.options import each_axis
from jaxconv._ops.tiles.axis import TiledAxis
from jaxconv._spec import Shape


def for_each(tree: Any, scale: Any, rank: int) -> list[list[Fraction]]:
    """Each array's scales, from one `scale` for all or a tree of them. None gives []."""
    try:
        entries = tree.flatten_up_to(scale)
    except ValueError:
        entries = [scale] * tree.num_leaves
    per_axis = (() if s is None else each_axis("scale", s, rank) for s in entries)
    return [list(map(_fraction, each)) for each in per_axis]


def _fraction(value: Any) -> Fraction:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"scale must be a static number, such as 1, 2 or 1/2, got {value!r}.")
    nearest = Fraction(float(value) if 0 < float(value) < 2**31 else 0).limit_denominator(2**12)
    if not nearest or not math.isclose(nearest, value, rel_tol=1e-7):
        raise ValueError(f"scale must be a positive fraction, such as 1, 2 or 1/3, got {value!r}.")
    return nearest


def infer(tile: Shape, result: Shape, result_for: Callable[[Shape], Shape]) -> list[Fraction]:
    """The scales, where shapes leave no doubt. `result_for` traces the model on another size."""
    sizes = zip(tile, result)
    scales = [Fraction(m, n) if m and (m % n == 0 or n % m == 0) else Fraction(1) for n, m in sizes]
    turns = f"fn turns a tile of {tile} into {result}"
    if min(scales) < 1:
        trimming = [max(scale, Fraction(1)) for scale in scales]
        raise ValueError(
            f"{turns}, which may be a downscale or a trim. For a downscale, call map_tiles(..., "
            f"scale={_shown(scales)}). If fn only trims, as padding='VALID' does, call "
            f"map_tiles(..., scale={_shown(trimming)})."
        )
    trims = [n * scale - m for n, m, scale in zip(tile, result, scales)]
    if not any(trims):
        return scales
    # A model with strides may seem to trim too. Its result grows more slowly than its tile.
    try:
        doubled = result_for(tuple(2 * n for n in tile))
    except Exception:  # A model that takes only one size refuses others in its own way.
        doubled = result
    slopes = [Fraction(later - m, n) for n, m, later in zip(tile, result, doubled)]
    for trim, scale, slope in zip(trims, scales, slopes):
        if trim < 0 or (slope != scale if slope else trim % 2):
            hint = [
                each.limit_denominator(max(n // 4, 2)) or Fraction(1)
                for each, n in zip(slopes, tile)
            ]
            raise ValueError(
                f"{turns}, which is neither a whole scale nor a plain trim. Say how many pixels it "
                f"returns for each that it takes, as in map_tiles(..., scale={_shown(hint)})."
            )
    return scales


def _shown(scales: Sequence[Fraction]) -> str:
    return str(scales[0]) if len(set(scales)) == 1 else f"({', '.join(map(str, scales))})"


def place(axis: int, t: TiledAxis, length: int, scale: Fraction) -> tuple[TiledAxis, TiledAxis]:
    """Where the tiles lie, and their results of `length`. Tiles move closer until results meet."""
    unit = scale.denominator
    if not scale.numerator <= length <= math.ceil(t.tile * scale):
        raise ValueError(
            f"fn turns a tile's {t.tile} pixels on spatial axis {axis} into {length}, but at "
            f"scale={scale} it must return from {scale.numerator} to {math.ceil(t.tile * scale)}."
        )
    t = dataclasses.replace(t, step=min(t.step, length // scale.numerator * unit))
    if t.count > 1 and t.step % unit:
        less = (overlap := t.tile - t.step) - -t.step % unit
        raise ValueError(
            f"fn scales spatial axis {axis} by {scale}, so tiles must lie a multiple of {unit} "
            f"apart. Pass another overlap, such as {less + unit * (less < 0)}, got {overlap}."
        )
    if t.last_start % unit:
        raise ValueError(
            f"fn scales spatial axis {axis} by {scale}, so its size must be the tile's plus a "
            f"multiple of {unit}, got {t.size}. Pad x to {t.size + -t.last_start % unit}."
        )
    result = t.of_result(length, scale)
    if result.size < 0:
        raise ValueError(
            f"fn trims more than the {t.size} pixels that x has on spatial axis {axis}. Pad x."
        )
    return t, result
