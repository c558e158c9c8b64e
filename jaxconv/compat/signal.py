"""`scipy.signal`'s convolutions, on arrays with no batch or channel axes.

Results have JAX's promoted dtype. Integers are summed exactly, and wrap round as NumPy's do. The
last argument, `precision`, is that of `jax.scipy.signal`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxconv._ops.conv import conv
from jaxconv._ops.options import choice
from jaxconv._spec import dtypes
from jaxconv._spec.sizes import Shape

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d"]

_BOUNDARIES = {"fill": "zeros", "wrap": "circular", "symm": "symmetric"}
_BOUNDARIES |= {"pad": "zeros", "circular": "circular", "symmetric": "symmetric"}


def convolve(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    precision: PrecisionLike = None,
) -> Array:
    """`scipy.signal.convolve`, for two arrays of one rank.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import signal
    >>> print(signal.convolve(jnp.array([1, 2, 3]), jnp.array([1, 10])))
    [ 1 12 23 30]

    `method="auto"` takes the FFT where that is faster, like `exact=False`; `"direct"` never does.
    Integers are summed directly under every method, since a transform would round them.
    """
    return _filter(*_arrays(in1, in2), _Call.parse(False, mode, method, precision))


def correlate(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    precision: PrecisionLike = None,
) -> Array:
    """`scipy.signal.correlate`: `convolve` with `in2` reversed and conjugated."""
    return _filter(*_arrays(in1, in2), _Call.parse(True, mode, method, precision))


def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
    precision: PrecisionLike = None,
) -> Array:
    """`scipy.signal.convolve2d`. It sums directly, and extends `in1` as `boundary` says.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import signal
    >>> print(signal.convolve2d(jnp.array([[1, 2, 3]]), jnp.array([[1, 10]]), "same", "wrap"))
    [[31 12 23]]
    """
    return _filter_2d(in1, in2, _Call.parse(False, mode, "direct", precision), boundary, fillvalue)


def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
    precision: PrecisionLike = None,
) -> Array:
    """`scipy.signal.correlate2d`, which differs from `correlate` in two ways.

    Its `"same"` starts one position later along an even axis of `in2`. And where `in2` is the
    larger, its `"valid"` conjugates `in1` instead.
    """
    call = _Call.parse(True, mode, "direct", precision)._replace(late=True)
    return _filter_2d(in1, in2, call, boundary, fillvalue)


class _Call(NamedTuple):
    correlates: bool
    mode: str
    method: str
    precision: Any
    padding_mode: str = "zeros"
    late: bool = False  # Which of an even kernel's two centres "same" takes.

    @classmethod
    def parse(cls, correlates: bool, mode: Any, method: Any, precision: Any) -> "_Call":
        mode = choice("mode", mode, ("full", "same", "valid"))
        method = choice("method", method, ("auto", "direct", "fft"))
        return cls(correlates, mode, method, dtypes.precision(precision))

    def part(self, first: Shape, second: Shape) -> list[range]:
        """The positions of the full convolution that the mode keeps."""
        pairs = list(zip(first, second))
        if self.mode == "full":
            return [range(n + k - 1) for n, k in pairs]
        if self.mode == "same":
            return [range(start := (k - 1 + self.late) // 2, start + n) for n, k in pairs]
        if any(n < k for n, k in pairs) and any(n > k for n, k in pairs):
            raise ValueError(
                "for mode='valid', one input must be at least as large as the other on every "
                f"axis, but their shapes are {first} and {second}."
            )
        return [range(min(pair) - 1, max(pair)) for pair in pairs]


def _arrays(in1: Any, in2: Any) -> tuple[Array, Array]:
    a, b = jnp.asarray(in1), jnp.asarray(in2)
    if a.ndim != b.ndim or 0 in a.shape + b.shape:
        raise ValueError(
            f"in1 and in2 must have one rank and no empty axis, got shapes {a.shape} and {b.shape}."
        )
    return a, b


def _filter_2d(in1: Any, in2: Any, call: _Call, boundary: Any, fillvalue: Any) -> Array:
    a, b = _arrays(in1, in2)
    if a.ndim != 2:
        raise ValueError(f"in1 and in2 must both be 2-D, got shapes {a.shape} and {b.shape}.")
    padding_mode = _BOUNDARIES[choice("boundary", boundary, _BOUNDARIES)]
    if call.mode == "valid":
        y = _filter(a, b, call)
        return y.conj() if call.correlates and b.size > a.size and jnp.iscomplexobj(y) else y
    if padding_mode != "zeros" or (isinstance(fillvalue, int | float) and fillvalue == 0):
        return _filter(a, b, call._replace(padding_mode=padding_mode))
    dtype = jnp.result_type(a, b)
    fill = jnp.asarray(fillvalue)
    if fill.size != 1 or (jnp.iscomplexobj(fill) and dtypes.kind(dtype) != dtypes.COMPLEX):
        raise ValueError(f"fillvalue must be one number that {dtype} can hold, got {fillvalue!r}.")
    return _filter(a, b, call, fill)


@functools.partial(jax.jit, static_argnums=2)
def _filter(a: Array, b: Array, call: _Call, fill: Array | None = None) -> Array:
    dtype = jnp.result_type(a, b)
    a, b = a.astype(dtype), b.astype(dtype)
    if call.correlates:
        b = jnp.flip(b).conj() if jnp.iscomplexobj(b) else jnp.flip(b)
    if a.ndim == 0:
        return a * b
    part = call.part(a.shape, b.shape)
    if b.size > a.size and call.padding_mode == "zeros" and fill is None:
        a, b = b, a  # Convolution commutes, and its time follows the number of taps.
    padding = [(k - 1 - r.start, r.stop - n) for n, k, r in zip(a.shape, b.shape, part)]
    if fill is not None:
        a = lax.pad(a, fill.astype(dtype).reshape(()), [(*pair, 0) for pair in padding])
    y = conv(
        a[..., None],
        jnp.flip(b)[..., None, None],
        padding=padding if fill is None else "VALID",
        padding_mode=call.padding_mode,
        precision=call.precision,
        algorithm="fft" if call.method == "fft" and dtypes.kind(dtype) >= dtypes.FLOAT else "auto",
        exact=call.method == "direct",
        custom_vjp=False,  # Forward mode works on `jax.scipy.signal`, so it must here.
    )
    return y[..., 0].astype(dtype)
