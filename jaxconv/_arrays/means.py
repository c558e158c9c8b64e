"""The last step of a mean."""

from typing import Any

import jax.numpy as jnp
from jax import Array


def divided(sums: Array, counts: Any) -> Array:
    """`sums / counts`, rounded once, so that a mean of ones is 1.

    XLA would multiply by the rounded inverse of a constant or a broadcast divisor. So the divisor
    is made to depend on the sums, in a way that changes no result.
    """
    if isinstance(counts, int) and counts.bit_count() == 1:  # A power of 2 has an exact inverse.
        return sums / counts
    return sums / jnp.where(sums == sums, jnp.asarray(counts).astype(sums.dtype), 1)
