"""`scipy.signal`'s changes of sampling rate, each one convolution over an input with holes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from jaxconv._ops.arguments import fill_for
from jaxconv._ops.filters.signals import MODES, at_rate, unless_zero
from jaxconv._ops.names import Values
from jaxconv._ops.operands import converted
from jaxconv._ops.options import choice, integer
from jaxconv._spec import INDEX_LIMIT, Axis, ceil_div, dtypes
from jaxconv.compat._scipy import drop_in, original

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
    axis, mode = normalize_axis_index(axis, x.ndim), choice("mode", mode, MODES)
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
    if padtype not in (allowed := [*MODES, *_BACKGROUNDS]):
        raise ValueError(f"padtype must be one of {allowed}, got {padtype!r}.")
    if isinstance(window, list | np.ndarray | jax.Array):
        h: Any = _taps("window", window) * up
    else:
        h = _low_pass(up, down, window, x.dtype if dtypes.kind(x.dtype) >= dtypes.FLOAT else float)
    place = (len(h) - 1) // 2, ceil_div(x.shape[axis] * up, down)
    if padtype in MODES:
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


def _resample(
    h: Any, x: Array, up: int, down: int, axis: int, mode: str, cval: Any, skipped: int, out: int
) -> Array:
    """`out` values, of which the first lies `skipped` places into the filtered signal."""
    dtype, n = _result_type(h, x), x.shape[axis]
    down = down if out > 1 else 1
    if max(n, out) + 2 * (len(h) + up + down) >= INDEX_LIMIT:
        raise ValueError(
            f"{n:,} samples would become {out:,} with up={up:,} and down={down:,}, but there must "
            "be fewer than 2**31. Resample them in pieces."
        )
    if n < (mode != "constant") + (mode in ("smooth", "line", "reflect", "antireflect")):
        raise ValueError(f"{mode!r} cannot extend a signal of {n} samples. Use 'constant'.")
    fill = unless_zero(fill_for("cval", cval, dtype)) if mode == "constant" else None
    shape = (*x.shape[:axis], out, *x.shape[axis + 1 :])
    if 0 in shape or (n == 0 and fill is None):
        return jnp.zeros(shape, dtype)
    if n == 0:  # All that it reads is `fill`, as it would of one more sample.
        x, n = jnp.full((*shape[:axis], 1, *shape[axis + 1 :]), fill_for("cval", cval, dtype)), 1
    windows = Axis(n, len(h), down, 1, len(h) - 1 - skipped, inflation=up).fitted(out)
    return at_rate(h, x, fill, windows, axis, mode, dtype)
