"""The weights of a Gaussian and of its derivatives, for a width that is concrete or traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._ops.filters.integers import stored
from jaxconv.compat._ndimage.arguments import is_traced, numbers
from jaxconv.compat._ndimage.filters import weighed

_NO_WIDTH = 1e-15  # Up to this `sigma`, SciPy leaves an axis alone.
_SPIKE = 0.02  # Up to this `sigma`, every weight but the centre's is zero, even in float64.


def smoothed(x: Any, sigma: Any, bell: Any, *options: Any) -> Array:
    """One axis of `gaussian_filter`. `bell` goes on to `weights`, and `options` to `weighed`."""
    if not is_traced(sigma):
        return weighed(x, weights(sigma, *bell), *options) if numbers(sigma) > _NO_WIDTH else x
    y = weighed(x, weights(jnp.where(sigma > _NO_WIDTH, sigma, 1), *bell), *options)
    return jnp.where(sigma > _NO_WIDTH, y, stored(x, y.dtype))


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
