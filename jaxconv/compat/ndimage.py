"""`scipy.ndimage`'s filters, with SciPy's signatures.

A call with no JAX array is SciPy's own, and returns a NumPy array. Any other is computed here. Its
result has the shape of the input, and its dtype unless `output` names another. Integers are rounded
as SciPy rounds them. Weights, `cval` and `sigma` may be traced, and have gradients. The other
options are static.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxconv._ops.names import Values
from jaxconv._ops.options import each_axis
from jaxconv.compat._ndimage import filters, gaussian
from jaxconv.compat._ndimage.arguments import by_axis, filtered_axes, like_scipy, numbers
from jaxconv.compat._variants import variant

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


correlate = like_scipy(variant(_weighed, False, "scipy.ndimage.correlate"))
convolve = like_scipy(variant(_weighed, True, "scipy.ndimage.convolve"))
correlate1d = like_scipy(variant(_weighed_line, False, "scipy.ndimage.correlate1d"))
convolve1d = like_scipy(variant(_weighed_line, True, "scipy.ndimage.convolve1d"))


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
    y: Any = input
    options = {"sigma": sigma, "order": order, "radius": radius, "mode": mode}
    for axis, width, derivative, reach, name in by_axis(input, axes, **options):
        y = gaussian.smoothed(y, width, (derivative, truncate, reach), axis, output, name, cval)
    return y


@like_scipy
def sobel(
    input: Values,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: ArrayLike = 0.0,
) -> Array:
    """`scipy.ndimage.sobel`: a difference along `axis`, smoothed along every other axis."""
    modes = dict(by_axis(input, None, mode=mode))
    y = filters.weighed(input, [-1, 0, 1], axis, output, modes.pop(axis % len(modes)), cval)
    for other, name in modes.items():
        y = filters.weighed(y, [1, 2, 1], other, output, name, cval)
    return y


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
    largest: bool,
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
    return filters.extreme(largest, input, size, footprint, cval, output, mode, origin, axes)


maximum_filter = like_scipy(variant(_extreme, True, "scipy.ndimage.maximum_filter"))
minimum_filter = like_scipy(variant(_extreme, False, "scipy.ndimage.minimum_filter"))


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
    if footprint is None:
        footprint = np.ones(each_axis("size", size, len(filtered_axes(axes, input))))
    chosen = numbers(footprint) != 0
    return filters.ranked(chosen.sum() // 2, input, chosen, cval, output, mode, origin, axes)
