"""`scipy.ndimage`'s filters and morphology, with SciPy's signatures.

A call with no JAX array is SciPy's own, and returns a NumPy array. Any other is computed here. Its
result has the shape of the input, and its dtype unless `output` names another. Integers are rounded
as SciPy rounds them. Weights, `cval`, `sigma` and a grey `structure` may be traced, and have
gradients. A `mask` may be traced too. The other options are static.
"""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxconv._ops.names import Values
from jaxconv.compat._ndimage import filters, gaussian
from jaxconv.compat._ndimage.arguments import by_axis, like_scipy, named
from jaxconv.compat._ndimage.morphology import (
    binary_closing,
    binary_dilation,
    binary_erosion,
    binary_fill_holes,
    binary_opening,
    binary_propagation,
    black_tophat,
    generate_binary_structure,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    morphological_gradient,
    white_tophat,
)

__all__ = [
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_fill_holes",
    "binary_opening",
    "binary_propagation",
    "black_tophat",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "generate_binary_structure",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "morphological_gradient",
    "percentile_filter",
    "prewitt",
    "rank_filter",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
    "white_tophat",
]


def _weighed(
    flips: bool,
    /,
    input: Values,
    weights: Values,
    output: Any = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """Concrete weights of zero are skipped, and so cost nothing.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import ndimage
    >>> ndimage.correlate(jnp.array([[1, 2, 3], [4, 5, 6]]), [[1, 0, 10]], mode="wrap")
    Array([[23, 31, 12],
           [56, 64, 45]], dtype=int32)

    `correlate` conjugates the weights, and `convolve` reverses them.
    """
    return filters.weighed(input, weights, axes, output, mode, cval, origin, flips, is_line=False)


def _weighed_line(
    flips: bool,
    /,
    input: Values,
    weights: Values,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: int = 0,
) -> Array:
    """As in SciPy, it multiplies by weights of zero too."""
    return filters.weighed(input, weights, axis, output, mode, cval, origin, flips)


correlate = named("correlate", _weighed, False)
convolve = named("convolve", _weighed, True)
correlate1d = named("correlate1d", _weighed_line, False)
convolve1d = named("convolve1d", _weighed_line, True)


@like_scipy
def gaussian_filter1d(
    input: Values,
    sigma: ArrayLike,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """`scipy.ndimage.gaussian_filter1d`. A traced `sigma` needs a `radius`."""
    weights = gaussian.weights(sigma, order, truncate, radius)
    return filters.weighed(input, weights, axis, output, mode, cval)


@like_scipy
def gaussian_filter(
    input: Values,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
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
    return gaussian.filtered(input, sigma, order, output, mode, cval, truncate, radius, axes)


def _of_gaussian(
    order: int,
    /,
    input: Values,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """It also takes the `truncate` and `radius` of `gaussian_filter`."""
    return gaussian.combined(jnp.asarray(input), order, sigma, output, mode, cval, axes, **kwargs)


gaussian_laplace = named("gaussian_laplace", _of_gaussian, 2)
gaussian_gradient_magnitude = named("gaussian_gradient_magnitude", _of_gaussian, 1)


def _edges(
    smoothing: list[int],
    /,
    input: Values,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
) -> Array:
    """A difference along `axis`, smoothed along every other axis."""
    modes = dict(by_axis(input, None, mode=mode))
    y = filters.weighed(input, [-1, 0, 1], axis, output, modes.pop(axis % len(modes)), cval)
    for other, name in modes.items():
        y = filters.weighed(y, smoothing, other, output, name, cval)
    return y


sobel = named("sobel", _edges, [1, 2, 1])
prewitt = named("prewitt", _edges, [1, 1, 1])


@like_scipy
def laplace(
    input: Values,
    output: Any = None,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.laplace`: the sum of the second differences along each axis."""
    pairs = by_axis(input, axes, mode=mode)
    terms = [filters.weighed(input, [1, -2, 1], i, output, name, cval) for i, name in pairs]
    return functools.reduce(jnp.add, [a.astype(output) for a in terms] or [jnp.asarray(input)])


@like_scipy
def uniform_filter(
    input: Values,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.uniform_filter`: the mean of each window.

    A NaN stays in the windows that cover it. SciPy's running sum carries it to the end of the line.
    """
    mean = functools.partial(filters.mean, cval)
    return filters.over_box(mean, input, size, output, mode, origin, axes)


def _extreme(
    op: Any,
    /,
    input: Values,
    size: Any = None,
    footprint: Values | None = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """A NaN always wins, and one pixel gets the gradient."""
    footprint = filters.chosen(footprint)
    return filters.extreme(op, input, size, footprint, None, cval, output, mode, origin, axes)


maximum_filter = named("maximum_filter", _extreme, lax.max)
minimum_filter = named("minimum_filter", _extreme, lax.min)


def _line(
    op: Any,
    /,
    input: Values,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: int = 0,
) -> Array:
    """A NaN reaches the windows that cover it, and no others."""
    options = output, mode, origin, axis
    if op is None:
        return filters.over_box(functools.partial(filters.mean, cval), input, size, *options)
    return filters.extreme(op, input, size, None, None, cval, *options)


uniform_filter1d = named("uniform_filter1d", _line, None)
maximum_filter1d = named("maximum_filter1d", _line, lax.max)
minimum_filter1d = named("minimum_filter1d", _line, lax.min)


@like_scipy
def median_filter(
    input: Values,
    size: Any = None,
    footprint: Values | None = None,
    output: Any = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.median_filter`. Of an even number of values, it takes the upper middle one.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import ndimage
    >>> ndimage.median_filter(jnp.array([1, 9, 2, 3, 0, 4]), size=3)
    Array([1, 2, 3, 2, 3, 4], dtype=int32)

    A NaN always wins, and one pixel gets the gradient.
    """
    options = size, footprint, cval, output, mode, origin, axes
    return filters.ranked(lambda n: n // 2, input, *options)


@like_scipy
def rank_filter(
    input: Values,
    rank: int,
    size: Any = None,
    footprint: Values | None = None,
    output: Any = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.rank_filter`. A NaN always wins, and one pixel gets the gradient."""
    options = size, footprint, cval, output, mode, origin, axes
    return filters.ranked(lambda n: operator.index(rank) % n, input, *options)


@like_scipy
def percentile_filter(
    input: Values,
    percentile: float,
    size: Any = None,
    footprint: Values | None = None,
    output: Any = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.percentile_filter`. A NaN always wins, and one pixel gets the gradient."""
    share = np.asarray(percentile)[()] + 100.0 * bool(percentile < 0)
    options = size, footprint, cval, output, mode, origin, axes
    return filters.ranked(lambda n: min(int(n * share / 100), n - 1), input, *options)
