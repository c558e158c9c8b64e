"""`scipy.signal`'s changes of sampling rate, each one convolution over an input with holes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from jaxconv._arrays import workarounds
from jaxconv._arrays.padding import continuation
from jaxconv._ops.arguments import Compute, fill_for, pass_problem
from jaxconv._ops.conv import run_pass
from jaxconv._ops.layout import Layout
from jaxconv._ops.names import Values
from jaxconv._ops.operands import converted
from jaxconv._ops.options import choice, integer
from jaxconv._ops.programs import compiled
from jaxconv._primitive.operation import gathered
from jaxconv._spec import dtypes
from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Op
from jaxconv._spec.sizes import INDEX_LIMIT, ceil_div
from jaxconv.compat._scipy import drop_in, original
from jaxconv.compat._slices import by_examples

_COPIES = {"symmetric": "symmetric", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_MODES = ("constant", *_COPIES, "smooth", "line", "antisymmetric", "antireflect")
_BACKGROUNDS: dict[str, Any] = {"mean": jnp.mean, "median": jnp.median}
_BACKGROUNDS |= {"minimum": jnp.min, "maximum": jnp.max}

_HIGHEST_RATE = 2**20  # For a filter that is designed here, with 20 taps for each unit.


@drop_in("signal")
def upfirdn(
    h: Values,
    x: Values,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: ArrayLike = 0,
) -> Array:
    """`scipy.signal.upfirdn`: upsamples `x`, filters it with `h`, and keeps every `down`th value.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import signal
    >>> signal.upfirdn([0.5, 1, 0.5], jnp.array([2, 4, 8]), up=2)
    Array([1., 2., 3., 4., 6., 8., 4.], dtype=float32)

    The upsampled signal is never built, and no value is computed only to be dropped.
    """
    h, x = _taps("h", h), converted("x", x)
    up, down = (_rate(name, value) for name, value in (("up", up), ("down", down)))
    axis, mode = normalize_axis_index(axis, x.ndim), choice("mode", mode, _MODES)
    out = max(ceil_div((x.shape[axis] - 1) * up + len(h), down), 0)
    return _resample(h, x, up, down, axis, mode, cval, 0, out)


@drop_in("signal")
def resample_poly(
    x: Values,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: ArrayLike | None = None,
) -> Array:
    """`scipy.signal.resample_poly`. A `window` that is an array of taps may be traced.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import signal
    >>> signal.resample_poly(jnp.ones((44_100, 2)), 48_000, 44_100).shape
    (48000, 2)
    """
    x, up, down = converted("x", x), _rate("up", up, whole=True), _rate("down", down, whole=True)
    if cval is not None and padtype != "constant":
        raise ValueError(f"cval has no effect with padtype={padtype!r}. Leave one of them out.")
    up, down = up // math.gcd(up, down), down // math.gcd(up, down)
    if up == down:
        return x
    axis = normalize_axis_index(axis, x.ndim)
    if padtype not in (allowed := [*_MODES, *_BACKGROUNDS]):
        raise ValueError(f"padtype must be one of {allowed}, got {padtype!r}.")
    if isinstance(window, list | np.ndarray | jax.Array):
        h: Any = _taps("window", window) * up
    else:
        h = _low_pass(up, down, window, x.dtype if dtypes.kind(x.dtype) >= dtypes.FLOAT else float)
    place = (len(h) - 1) // 2, ceil_div(x.shape[axis] * up, down)
    if padtype in _MODES:
        return _resample(h, x, up, down, axis, padtype, 0 if cval is None else cval, *place)
    x = x.astype(_result_type(h.real, x))
    background = _BACKGROUNDS[padtype](x, axis, keepdims=True)
    y = _resample(h, x - background, up, down, axis, "constant", 0, *place)
    return y + background.astype(y.dtype)


def _rate(name: str, value: Any, whole: bool = False) -> int:
    """As in SciPy, a float is cut to an integer, unless it must be `whole`."""
    if isinstance(value, float | np.floating):
        if whole and value != int(value):
            raise ValueError(f"{name} must be an integer, got {value!r}.")
        value = int(value)
    return integer(name, value, 1)


def _taps(name: str, value: Any) -> Array:
    h = converted(name, value)
    if h.ndim != 1 or h.size == 0:
        raise ValueError(f"{name} must be 1-D and not empty, got shape {h.shape}.")
    return h


def _low_pass(up: int, down: int, window: Any, dtype: Any) -> np.ndarray:
    if (rate := max(up, down)) > _HIGHEST_RATE:
        raise ValueError(
            f"up/down is {up}/{down} in lowest terms, which needs a filter of {20 * rate + 1:,} "
            f"taps. Round it to a fraction with terms up to {_HIGHEST_RATE:,}."
        )
    h = up * original("signal", "firwin")(20 * rate + 1, 1 / rate, window=window)
    return h.astype(np.finfo(dtypes.widened(np.dtype(dtype))).dtype)


def _result_type(h: Any, x: Array) -> np.dtype:
    wide = np.result_type(dtypes.widened(h.dtype), dtypes.widened(x.dtype), np.float32)
    return dtypes.canonical(wide)


def _resample(h: Any, x: Array, *options: Any) -> Array:
    """`options` are `(up, down, axis, mode, cval, skipped, out)`.

    It returns `out` values, of which the first lies `skipped` places into the filtered signal.
    """
    up, down, axis, mode, cval, skipped, out = options
    dtype, n = _result_type(h, x), x.shape[axis]
    if max(n, out) + 2 * (len(h) + up + down) >= INDEX_LIMIT:
        raise ValueError(
            f"{n:,} samples would become {out:,} with up={up:,} and down={down:,}, but there must "
            "be fewer than 2**31. Resample them in pieces."
        )
    if n < (mode != "constant") + (mode in ("smooth", "line", "reflect", "antireflect")):
        raise ValueError(f"{mode!r} cannot extend a signal of {n} samples. Use 'constant'.")
    fill = fill_for("cval", cval, dtype) if mode == "constant" else None
    if isinstance(fill, np.ndarray) and not fill:
        fill = None
    margin = 0 if mode == "constant" and fill is None else ceil_div(len(h) + down, up)
    low = len(h) - 1 - skipped - margin * up
    windows = Axis(n + 2 * margin, len(h), down, 1, low, inflation=up).fitted(out)
    if 0 in (out, x.size + margin):
        return jnp.zeros((*x.shape[:axis], out, *x.shape[axis + 1 :]), dtype)
    return _run(h, x, fill, windows, axis, mode)


@compiled(3, 4, 5)
def _run(h: Array, x: Array, fill: Array | None, windows: Axis, axis: int, mode: str) -> Array:
    dtype, given = _result_type(h, x), max(h.dtype, x.dtype, key=dtypes.kind)
    precision = dtypes.precision_for(dtypes.precision(None, unset="highest"), given, dtype)
    options = Compute.parse(1, precision, None, "auto", None, True)

    def compute(x: Array, kernel: Array, *fill: Array) -> Array:
        x = x.astype(dtype)
        margin = (windows.size - x.shape[-1]) // 2
        if fill:
            x = workarounds.pad(x, fill[0], [*[(0, 0, 0)] * (x.ndim - 1), (margin, margin, 0)])
        elif margin:
            head = _beyond(x[..., ::-1], margin, mode)[..., ::-1]
            x = workarounds.between(head, x, _beyond(x, margin, mode), x.ndim - 1)
        p = pass_problem(Op.FORWARD, Geometry((windows,)), 1, 1, (x, kernel), options)
        return run_pass(p, Layout(False, 1), x[..., None], kernel)[..., 0]

    x, kernel = jnp.moveaxis(gathered(x, [axis]), axis, -1), h.astype(dtype)[::-1, None, None]
    y = by_examples(compute, x.ndim - 1, x, kernel, *jax.tree.leaves(fill))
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
