"""The grey and the binary morphology of `scipy.ndimage`."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxconv._ops.filters import binary
from jaxconv._ops.filters.chains import chained
from jaxconv._ops.filters.integers import stored
from jaxconv._ops.names import Values
from jaxconv._ops.operands import converted
from jaxconv._ops.options import each_axis
from jaxconv._spec import dtypes
from jaxconv.compat._ndimage.arguments import (
    filtered_axes,
    like_scipy,
    named,
    numbers,
    windows,
    working,
)
from jaxconv.compat._ndimage.filters import chosen, extreme
from jaxconv.compat._scipy import original


def _grey(
    name: str,
    /,
    input: Values,
    size: Any = None,
    footprint: Values | None = None,
    structure: Values | None = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """A NaN always wins. In each erosion or dilation, one pixel and one height get the gradient."""
    x, listed = jnp.asarray(input), filtered_axes(axes, input)
    heights = None if structure is None else numbers(structure)
    taps = chosen(footprint if footprint is not None or heights is None else np.ones(heights.shape))
    sides = [int(n) for n in (each_axis("size", size, len(listed)) if taps is None else taps.shape)]
    reach = np.zeros(x.ndim, int)  # A footprint's axes are in the array's order, and a box's not.
    np.maximum.at(reach, listed + sorted(listed), np.array(2 * sides, int) - 1)
    options = name, sides, taps, heights, output, mode, cval, origin, listed
    if name in ("grey_erosion", "grey_dilation"):
        return _steps(x, *options)
    return chained(_steps, x, reach.tolist(), "wrap" in str(mode), working(output), *options)


def _steps(x: Array, name: str, size: Any, taps: Any, heights: Any, *options: Any) -> Array:
    """The grey function `name`, from erosions and dilations. `size` has an entry for each axis."""
    output, mode, cval, origin, axes = options

    def eroded(x: Array, dtype: np.dtype) -> Array:
        lift = None if heights is None else -heights
        return extreme(lax.min, x, size, taps, lift, cval, dtype, mode, origin, axes)

    def dilated(x: Array, dtype: np.dtype) -> Array:
        flipped = (None if a is None else a.ravel()[::-1].reshape(a.shape) for a in (taps, heights))
        return extreme(lax.max, x, size, *flipped, cval, dtype, mode, _mirrored(origin, size), axes)

    if name == "morphological_gradient":
        return dilated(x, x.dtype) - eroded(x, x.dtype)
    opens = name in ("grey_erosion", "grey_opening", "white_tophat")
    first, second = (eroded, dilated) if opens else (dilated, eroded)
    if name in ("grey_erosion", "grey_dilation"):
        return first(x, output)
    y = stored(second(first(x, x.dtype), output), output)
    if not name.endswith("tophat"):
        return y
    if output.kind == "b":
        return (x != 0) ^ (y != 0)
    x, y = (a.astype(dtypes.promoted(x.dtype, output)) for a in (x, y))
    return x - y if opens else y - x


grey_erosion = named("grey_erosion", _grey, "grey_erosion")
grey_dilation = named("grey_dilation", _grey, "grey_dilation")
grey_opening = named("grey_opening", _grey, "grey_opening")
grey_closing = named("grey_closing", _grey, "grey_closing")
morphological_gradient = named("morphological_gradient", _grey, "morphological_gradient")
white_tophat = named("white_tophat", _grey, "white_tophat")
black_tophat = named("black_tophat", _grey, "black_tophat")


def _mirrored(origin: Any, sides: Any) -> list[int]:
    """The origins that leave a window's centre on its pixel, once its taps are reversed."""
    shifts = each_axis("origin", origin, len(sides))
    return [n % 2 - 1 - shift for n, shift in zip(sides, shifts)]


def generate_binary_structure(rank: int, connectivity: int) -> np.ndarray:
    """`scipy.ndimage.generate_binary_structure`. Its NumPy result stays static inside `jit`."""
    return original("ndimage", "generate_binary_structure")(rank, np.asarray(connectivity))


def _binary(
    dilates: bool,
    /,
    input: Values,
    structure: Values | None = None,
    iterations: int = 1,
    mask: Values | None = None,
    output: Any = None,
    border_value: int = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Array:
    """With `iterations` below 1, it repeats until nothing changes, also inside `jit`.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import ndimage
    >>> print(ndimage.binary_dilation(jnp.array([0, 1, 0, 0, 0]), None, -1, [0, 1, 1, 0, 1]))
    [False  True  True False False]
    """
    x, cross = jnp.asarray(input).astype(bool), len(filtered_axes(axes, input))
    taps = chosen(generate_binary_structure(cross, 1) if structure is None else structure)
    mask = None if mask is None else converted("mask", mask).astype(bool)
    if mask is not None and mask.shape != x.shape:
        raise RuntimeError(f"mask must have the shape of input, {x.shape}, got {mask.shape}.")
    if dilates:
        taps, origin = np.flip(taps), _mirrored(origin, taps.shape)
    g, flat = windows(x, axes, taps.shape, origin, "constant"), tuple(np.flatnonzero(taps).tolist())
    # An erosion dilates the background.
    options = g, flat, bool(border_value) == dilates, operator.index(iterations)
    return binary.dilated(*options, x, mask) if dilates else ~binary.dilated(*options, ~x, mask)


def _there_and_back(
    dilates: bool,
    /,
    input: Values,
    structure: Values | None = None,
    iterations: int = 1,
    output: Any = None,
    origin: Any = 0,
    mask: Values | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Array:
    """An opening erodes and then dilates. A closing dilates first."""
    options = structure, iterations, mask, output, border_value, origin
    return _binary(not dilates, _binary(dilates, input, *options, axes=axes), *options, axes=axes)


binary_erosion = named("binary_erosion", _binary, False)
binary_dilation = named("binary_dilation", _binary, True)
binary_opening = named("binary_opening", _there_and_back, False)
binary_closing = named("binary_closing", _there_and_back, True)


@like_scipy
def binary_propagation(
    input: Values,
    structure: Values | None = None,
    mask: Values | None = None,
    output: Any = None,
    border_value: int = 0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.binary_propagation`: dilation within `mask`, until nothing changes."""
    return _binary(True, input, structure, -1, mask, output, border_value, origin, axes=axes)


@like_scipy
def binary_fill_holes(
    input: Values,
    structure: Values | None = None,
    output: Any = None,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.binary_fill_holes`: all but the background that the border reaches."""
    empty = jnp.asarray(input) == 0
    return ~_binary(True, jnp.zeros_like(empty), structure, -1, empty, output, 1, origin, axes=axes)
