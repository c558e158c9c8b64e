"""One input channel per group: each pass is one fused loop, with no GEMM and no columns.

The loop is vectorised over the channels. With a channel multiplier, the input's channels are first
repeated to match the output's, which keeps it long.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._blocks import Blocks, Index, materialize, read, sum_terms, unravel
from jaxconv._gather import sum_over_windows, take_pixels, take_rows, tap_reader
from jaxconv._geometry import Geometry
from jaxconv._lowerings import _partial_sums
from jaxconv._problem import Problem

schedule = _partial_sums.schedule


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    return _correlate(_repeat_channels(x, p), _weights(kernel, p), p.geometry, p.dtype, p)


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    g, weights = p.geometry, _weights(kernel, p)
    dtype = p.dtype if p.group_features == 1 else p.accumulator
    if g.unit_stride:
        dx = _correlate(dy, weights[::-1], g.reversed(), dtype, p)
    else:
        dx = materialize(lambda: _spread(dy, weights, p).astype(dtype), p.on_cpu)
    return dx.reshape(*dx.shape[:-1], p.channels, p.group_features).sum(-1, dtype)


def kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    return _partial_sums.kernel_grad(_repeat_channels(x, p), dy, jnp.multiply, p)


def _weights(kernel: Array, p: Problem) -> Array:
    return kernel.reshape(-1, p.features).astype(p.accumulator)


def _repeat_channels(x: Array, p: Problem) -> Array:
    if p.group_features == 1:
        return x
    return materialize(lambda: jnp.repeat(x, p.group_features, -1), p.on_cpu)


def _correlate(x: Array, weights: Array, g: Geometry, dtype: np.dtype, p: Problem) -> Array:
    def compute() -> Array:
        read_tap = tap_reader(x, g, Blocks.whole((p.batch, *g.out))[0].coordinates())

        def term(tap: Index) -> Array:
            pixels = read_tap(unravel(tap, g.kernel)).astype(p.accumulator)
            return lax.mul(pixels, lax.broadcast_to_rank(read(weights, [tap], (1,)), pixels.ndim))

        return sum_terms(g.taps, term).astype(dtype)

    return materialize(compute, p.on_cpu)


def _spread(dy: Array, weights: Array, p: Problem) -> Array:
    """The strided transpose of `_correlate`. It visits only the taps that can reach a pixel."""
    g = p.geometry
    example, *pixels = Blocks.whole((p.batch, *g.size))[0].coordinates()

    def term(window: list[Array], tap: Index, covered: Array) -> Array:
        values = take_pixels(dy, [example, *window], covered).astype(p.accumulator)
        # Indexed per example, the weights are fused in, not stored as an image of their own.
        tap = jnp.broadcast_to(jnp.where(covered, tap, 0), values.shape[:-1])
        return values * take_rows(weights, tap)

    return sum_over_windows(g, g.out, [i + lo for i, lo in zip(pixels, g.low)], term)


def obstacle(p: Problem) -> str | None:
    if p.group_channels != 1:
        return f"it needs one channel per group, but {p.channels} channels are in {p.groups} groups"
    return None
