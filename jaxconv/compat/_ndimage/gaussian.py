"""Filtering by a Gaussian or its derivatives, for a width that is concrete or traced."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._ops.filters.chains import chained
from jaxconv._ops.filters.integers import square_root, stored
from jaxconv._ops.options import each_axis
from jaxconv._spec import dtypes
from jaxconv.compat._ndimage.arguments import by_axis, expanded, is_traced, numbers, working
from jaxconv.compat._ndimage.filters import weighed

_NO_WIDTH = 1e-15  # Up to this `sigma`, SciPy leaves an axis alone.
_SPIKE = 0.02  # Up to this `sigma`, every weight but the centre's is zero, even in float64.


def filtered(
    x: Any,
    sigma: Any,
    order: Any,
    output: Any,
    mode: Any,
    cval: Any,
    truncate: float = 4.0,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    options = {"sigma": sigma, "order": order, "radius": radius, "mode": mode}
    for axis, width, derivative, reach, name in by_axis(x, axes, **options):
        bell, rest = (derivative, truncate, reach), (axis, output, name, cval)
        if is_traced(width):
            y = weighed(x, weights(jnp.where(width > _NO_WIDTH, width, 1), *bell), *rest)
            x = jnp.where(width > _NO_WIDTH, y, stored(x, y.dtype))
        elif numbers(width) > _NO_WIDTH:
            x = weighed(x, weights(width, *bell), *rest)
    return x


def combined(
    x: Array, order: int, sigma: Any, output: Any, mode: Any, cval: Any, axes: Any, **bell: Any
) -> Array:
    """The length of the first derivatives along `axes`, or the sum of the second ones."""
    if not (modes := list(by_axis(x, axes, mode=mode))):
        return x
    # SciPy matches `sigma` to `axes` for the Laplacian, but to every axis for the magnitude.
    widths = dict(expanded(x, axes if order == 2 else None, sigma=sigma))
    sigma = [widths.get(axis, 0) for axis in range(x.ndim)]
    truncate, radii = bell.get("truncate", 4.0), each_axis("radius", bell.get("radius"), x.ndim)
    reach = [
        len(weights(s, 0, truncate, radius)) // 2 if is_traced(s) or s > _NO_WIDTH else 0
        for s, radius in zip(sigma, radii)
    ]
    options = order, sigma, output, modes, cval, truncate, radii
    return chained(_combined, x, reach, "wrap" in str(mode), working(output), *options)


def _combined(x: Array, order: int, sigma: Any, output: Any, modes: Any, *rest: Any) -> Array:
    def term(axis: int, mode: str) -> Array:
        y = filtered(x, sigma, [order * (i == axis) for i in range(x.ndim)], output, mode, *rest)
        y = stored(y, output).astype(dtypes.widened(output))
        return y if order == 2 else y * y

    total = functools.reduce(jnp.add, [term(*each) for each in modes])
    return stored(square_root(total) if order == 1 else total, output)


def weights(sigma: Any, order: int, truncate: float, radius: int | None) -> Any:
    """The weights that correlate with a derivative of a normalised Gaussian."""
    if not is_traced(sigma):
        sigma = np.asarray(jax.device_get(sigma))[()]  # As in SciPy, it is squared in its own type.
        radius = int(truncate * float(sigma) + 0.5) if radius is None else radius
        return _derivative(np, sigma * sigma, order, radius)
    if radius is None:
        raise TypeError("a traced sigma needs a static radius, such as radius=8 for sigma up to 2.")
    # A narrower bell would have the same shape, but its gradient would be zero times infinity.
    sigma = abs(sigma.astype(float))
    wide = jnp.maximum(sigma, _SPIKE)
    found = _derivative(jnp, wide * wide, order, radius)
    return found * (wide / sigma) ** order if order and order % 2 == 0 else found


def _derivative(xp: Any, variance: Any, order: int, radius: int) -> Any:
    at = np.arange(-radius, radius + 1.0)
    bell = xp.exp(-0.5 / variance * at**2)
    before, found = 0, bell / bell.sum()
    for n in range(order):  # The recurrence of Hermite's polynomials.
        before, found = found, (at * found - n * before) / variance
    return found
