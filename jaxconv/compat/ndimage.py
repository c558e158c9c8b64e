"""`scipy.ndimage`'s filters, with SciPy's signatures less `output`.

A result has the shape and the dtype of the input, and integers are rounded as SciPy rounds them.
Weights, `cval` and `sigma` may be traced, and have gradients. The other options are static.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxconv._ops.options import each_axis
from jaxconv.compat._ndimage import filters, linear
from jaxconv.compat._ndimage.arguments import (
    by_axis,
    checked_by_scipy,
    filtered_axes,
    is_traced,
    numbers,
)

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "laplace",
    "maximum_filter",
    "median_filter",
    "minimum_filter",
    "sobel",
    "uniform_filter",
]


@checked_by_scipy
def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.correlate`. Concrete weights of zero are skipped, and so cost nothing.

    >>> import numpy as np
    >>> from jaxconv.compat import ndimage
    >>> print(ndimage.correlate(np.array([[1, 2, 3], [4, 5, 6]]), [[1, 0, 10]], mode="wrap"))
    [[23 31 12]
     [56 64 45]]
    """
    return filters.correlate(input, numbers(weights).conj(), axes, mode, cval, origin)


@checked_by_scipy
def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.convolve`: `correlate` with the weights reversed, and not conjugated."""
    return filters.correlate(input, numbers(weights), axes, mode, cval, origin, flips=True)


@checked_by_scipy
def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: int = 0,
) -> Array:
    """`scipy.ndimage.correlate1d`. As in SciPy, it multiplies by weights of zero too."""
    return filters.correlate(
        input, numbers(weights).conj(), axis, mode, cval, origin, along_line=True
    )


@checked_by_scipy
def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: int = 0,
) -> Array:
    """`scipy.ndimage.convolve1d`."""
    return filters.correlate(
        input, numbers(weights), axis, mode, cval, origin, True, along_line=True
    )


@checked_by_scipy
def gaussian_filter1d(
    input: ArrayLike,
    sigma: ArrayLike,
    axis: int = -1,
    order: int = 0,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """`scipy.ndimage.gaussian_filter1d`. A traced `sigma` needs a `radius`."""
    weights = filters.gaussian(sigma, order, truncate, radius)
    return filters.correlate(input, weights, axis, mode, cval, along_line=True)


@checked_by_scipy
def gaussian_filter(
    input: ArrayLike,
    sigma: Any,
    order: Any = 0,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.gaussian_filter`. A traced `sigma` needs a `radius`.

    >>> import jax, jax.numpy as jnp
    >>> from jaxconv.compat import ndimage
    >>> spike = jnp.zeros((9, 9)).at[4, 4].set(1)
    >>> peak = lambda sigma: ndimage.gaussian_filter(spike, sigma, radius=4)[4, 4]
    >>> print(f"{peak(1.0):.3f} {jax.grad(peak)(1.0):.3f}")
    0.159 -0.318
    """
    options = {"sigma": sigma, "order": order, "radius": radius, "mode": mode}
    stages = [
        (axis, filters.gaussian(width, derivative, truncate, reach), name)
        for axis, width, derivative, reach, name in by_axis(filtered_axes(axes, input), **options)
        if is_traced(width) or width > 1e-15
    ]
    return filters.in_turn(input, stages, cval)


@checked_by_scipy
def sobel(input: ArrayLike, axis: int = -1, mode: Any = "reflect", cval: ArrayLike = 0.0) -> Array:
    """`scipy.ndimage.sobel`: a difference along `axis`, smoothed along every other axis."""
    modes = dict(by_axis(filtered_axes(None, input), mode=mode))
    stages = [(axis, [-1, 0, 1], modes.pop(axis % len(modes)))]
    return filters.in_turn(
        input, stages + [(i, [1, 2, 1], name) for i, name in modes.items()], cval
    )


@checked_by_scipy
def laplace(
    input: ArrayLike, mode: Any = "reflect", cval: ArrayLike = 0.0, *, axes: Any = None
) -> Array:
    """`scipy.ndimage.laplace`: the sum of the second differences along each axis."""
    pairs = by_axis(filtered_axes(axes, input), mode=mode)
    terms = [filters.in_turn(input, [(axis, [1, -2, 1], name)], cval) for axis, name in pairs]
    return functools.reduce(jnp.add, terms or [jnp.asarray(input)])


@checked_by_scipy
def uniform_filter(
    input: ArrayLike,
    size: Any = 3,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.uniform_filter`: the mean of each window.

    A NaN stays in the windows that cover it. SciPy's running sum carries it to the end of the line.
    """
    mean = functools.partial(linear.mean, cval=cval)
    return filters.as_bytes(lambda x: filters.over_box(mean, x, size, mode, origin, axes), input)


@checked_by_scipy
def maximum_filter(
    input: ArrayLike,
    size: Any = None,
    footprint: ArrayLike | None = None,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.maximum_filter`. A NaN always wins, and one pixel gets the gradient."""
    return filters.extreme(True, input, size, footprint, mode, cval, origin, axes)


@checked_by_scipy
def minimum_filter(
    input: ArrayLike,
    size: Any = None,
    footprint: ArrayLike | None = None,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.minimum_filter`. A NaN always wins, and one pixel gets the gradient."""
    return filters.extreme(False, input, size, footprint, mode, cval, origin, axes)


@checked_by_scipy
def median_filter(
    input: ArrayLike,
    size: Any = None,
    footprint: ArrayLike | None = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.median_filter`. Of an even number of values, it takes the upper middle one.

    >>> from jaxconv.compat import ndimage
    >>> print(ndimage.median_filter([1, 9, 2, 3, 0, 4], size=3))
    [1 2 3 2 3 4]

    A NaN always wins, and one pixel gets the gradient.
    """
    if footprint is None:
        footprint = np.ones(each_axis("size", size, len(filtered_axes(axes, input))))
    rank = np.count_nonzero(footprint) // 2
    return filters.ranked(rank, input, np.asarray(footprint, bool), mode, cval, origin, axes)
