"""Convolutions of signals with no channel axes, and changes of their sampling rate."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arrays import workarounds
from jaxconv._arrays.padding import continuation
from jaxconv._ops.arguments import Compute, layer_problem, pass_problem
from jaxconv._ops.conv import run_pass
from jaxconv._ops.layout import Layout
from jaxconv._ops.programs import compiled
from jaxconv._primitive import windowed
from jaxconv._primitive.operation import gathered
from jaxconv._spec import Axis, Geometry, Op, Target, ceil_div, dtypes

_COPIES = {"symmetric": "symmetric", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
MODES = ("constant", *_COPIES, "smooth", "line", "antisymmetric", "antireflect")


def unless_zero(fill: Any) -> Any:
    """None for a concrete zero, which needs no padded copy."""
    return None if isinstance(fill, np.ndarray) and not fill else fill


def convolved(
    a: Array, b: Array, padding: Any, mode: str, fill: Any, precision: Any, by_fft: bool
) -> Array:
    """`a`, padded with `fill` or else by `mode`, convolved with `b` over all their axes."""
    if fill is not None:
        a = workarounds.pad(gathered(a, range(a.ndim)), fill, [(*pair, 0) for pair in padding])
        padding = [(0, 0)] * a.ndim
    x, kernel = a[..., None], jnp.flip(b)[..., None, None]
    compute = Compute.parse(1, precision, None, "fft" if by_fft else "auto", None, True)
    p, axes = layer_problem(x, kernel, (1, padding, 1, mode), "channels_last", compute)
    return run_pass(p.replace(skips_padding=not by_fft), axes, x, kernel)[..., 0]


@compiled(3, 4, 5, 6)
def at_rate(h: Array, x: Array, fill: Any, a: Axis, axis: int, mode: str, dtype: np.dtype) -> Array:
    """`x` filtered by `h` along `axis`. The rates are the inflation and the stride of `a`."""
    given = max(h.dtype, x.dtype, key=dtypes.kind)
    precision = dtypes.precision_for(dtypes.precision(None, unset="highest"), given, dtype)
    options = Compute.parse(1, precision, None, "auto", None, True)
    x, kernel = jnp.moveaxis(gathered(x, [axis]), axis, -1), h.astype(dtype)[::-1, None, None]
    ends, margin = [], ceil_div(len(h), a.inflation) + 1
    if fill is not None:
        ends = [jnp.full_like(x, fill, dtype, (*x.shape[:-1], margin))] * 2
    elif mode != "constant":
        wide = x.astype(dtype)
        ends = [_beyond(wide[..., ::-1], margin, mode)[..., ::-1], _beyond(wide, margin, mode)]

    def compute(_: Target, g: Geometry, x: Array, kernel: Array, *ends: Array) -> list[Array]:
        x, (a,) = x.astype(dtype), g.axes
        if ends:
            x = workarounds.between(ends[0], x, ends[1], 1)
            a = a.replace(size=x.shape[1], low=a.low - margin * a.inflation).fitted(a.out)
        p = pass_problem(Op.FORWARD, Geometry((a,)), 1, 1, (x, kernel), options)
        return [run_pass(p, Layout(False, 1), x[..., None], kernel)[..., 0]]

    def held(_: Target, g: Geometry) -> int:
        """It copies the signal only to extend it or to convert it."""
        return 2 * (g.pixels + g.windows + 2 * margin) * dtype.itemsize * copies

    copies, roles = bool(ends) or x.dtype != dtype, f"x-{'b' * len(ends)}y"
    g, cell = Geometry((a,)), windowed.Cell((a.out,), dtype)
    y = windowed.run("resampling", compute, g, roles, cell, x, kernel, *ends, held=held)
    return jnp.moveaxis(y, -1, axis)


def _beyond(x: Array, length: int, mode: str) -> Array:
    """The `length` samples that follow `x` along its last axis."""
    if mode in _COPIES:
        return continuation(x, x.ndim - 1, _COPIES[mode], length)
    n, first, last = x.shape[-1], x[..., :1], x[..., -1:]
    at = np.arange(length).reshape(*[1] * (x.ndim - 1), length)
    if mode in ("smooth", "line"):
        slope = last - x[..., -2:-1] if mode == "smooth" else (last - first) / (n - 1)
        return last + slope * (at + 1).astype(x.dtype)
    if mode == "antisymmetric":
        mirrored = continuation(x, x.ndim - 1, "symmetric", length)
        return jnp.where(at // n % 2 == 0, -mirrored, mirrored)
    # Each copy is the one before, turned about its last point. Two turns shift the signal upward.
    mirrored, turns = continuation(x, x.ndim - 1, "reflect", length), at // (n - 1) + 1
    shift = jnp.where(turns > 1, (last - first) * (turns // 2 * 2).astype(x.dtype), 0)
    return jnp.where(turns % 2 == 1, 2 * last - mirrored, mirrored) + shift
