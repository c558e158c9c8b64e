"""An exact forward pass of 8-bit integers, in any mix of signs.

oneDNN is right only for a uint8 image and an int8 kernel, so other operands are moved by 128. Some
of its code passes the int32 sums through float32, which rounds those above 2**24.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import onednn
from jaxconv._arrays.gemm import as_int8
from jaxconv._arrays.padding import pad_zeros
from jaxconv._spec import Geometry
from jaxconv._spec.dtypes import FLOAT32, INT32

# No sum can be rounded if the magnitudes of one feature's weights add up to this at most.
_TOTAL_WEIGHT = 2**24 // 255
LONGEST_SUM = _TOTAL_WEIGHT // 8  # The most terms for which weights of four bits keep to that.


def convolve(x: Array, kernel: Array, g: Geometry) -> Array:
    if kernel.dtype == np.uint8:  # One more feature adds up each window.
        ones = jnp.ones_like(kernel[..., :1], np.int8)
        y = convolve(x, jnp.concatenate([as_int8(kernel), ones], -1), g)
        return y[..., :-1] + 128 * y[..., -1:]
    signed = x.dtype == np.int8
    if signed:  # Its padding must move too.
        x = pad_zeros(x, g.padding).view(np.uint8) ^ np.uint8(128)
        g = g.unpadded()

    def once(kernel: Array) -> Array:
        bias = [-128 * _totals(kernel).astype(FLOAT32)] if signed else []
        return onednn.convolution(x, kernel, *bias, g=g, groups=1, dtype=INT32)

    def four_bits_at_a_time(kernel: Array) -> Array:
        high = (kernel.astype(INT32) + 8) >> 4
        low = kernel.astype(INT32) - 16 * high
        return 16 * once(high.astype(np.int8)) + once(low.astype(np.int8))

    if 128 * g.taps * x.shape[-1] <= _TOTAL_WEIGHT:
        return once(kernel)
    # The kernel or the result can show that no sum was too large. The smaller is quicker to read.
    if g.taps * x.shape[-1] <= len(x) * g.windows:
        negated_magnitudes = jnp.minimum(kernel, -kernel)  # 128 is no int8.
        small = _totals(negated_magnitudes).min() >= -_TOTAL_WEIGHT
        return lax.cond(small, once, four_bits_at_a_time, kernel)
    y = once(kernel)
    moved = 128 * jnp.abs(_totals(kernel)).max() if signed else 0
    return lax.cond(jnp.abs(y).max() + moved < 2**24, lambda _: y, four_bits_at_a_time, kernel)


def _totals(kernel: Array) -> Array:
    """The sum of each feature's weights. A product with ones is faster than XLA's reduction."""
    weights = kernel.reshape(-1, kernel.shape[-1])
    ones = jnp.ones((1, len(weights)), np.int8)
    return jnp.matmul(ones, weights, precision="default", preferred_element_type=INT32)[0]
