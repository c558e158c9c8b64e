"""`scipy.signal`'s convolutions and polyphase resampling, on arrays with no channel axes.

A call with no JAX array is SciPy's own, and returns a NumPy array. Any other is computed here,
in SciPy's dtype. Integers are summed exactly, and wrap round as NumPy's do. `precision` is that
of `jax.scipy.signal`, but where neither it nor JAX's default is set, an accelerator multiplies in
full precision, as SciPy does.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from jaxconv._ops.arguments import fill_for
from jaxconv._ops.filters.signals import convolved, unless_zero
from jaxconv._ops.names import Values
from jaxconv._ops.operands import converted
from jaxconv._ops.programs import compiled
from jaxconv._spec import Shape, dtypes
from jaxconv.compat._scipy import drop_in, original
from jaxconv.compat._signal_rates import resample_poly, upfirdn
from jaxconv.compat._variants import variant

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "oaconvolve",
    "resample_poly",
    "upfirdn",
]

_BOUNDARIES = {"fill": "zeros", "wrap": "circular", "symm": "symmetric"}
_BOUNDARIES |= {"pad": "zeros", "circular": "circular", "symmetric": "symmetric"}


def _in_any_rank(
    correlates: bool,
    /,
    in1: Values,
    in2: Values,
    mode: str = "full",
    method: str = "auto",
    precision: PrecisionLike = None,
) -> Array:
    """The arrays have one rank. `correlate` is `convolve` with `in2` reversed and conjugated.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import signal
    >>> print(signal.convolve(jnp.array([1, 2, 3]), jnp.array([1, 10])))
    [ 1 12 23 30]

    `method="auto"` takes the FFT where SciPy does, and `"direct"` never does. A direct sum
    multiplies neither array by padding, so a NaN or an infinity stays in the sums that cover it.
    Integers are summed directly under every method, since a transform would round them.
    """
    return _filter(*_arrays(in1, in2), _Filtering.parse(correlates, mode, method, precision))


def _in_2d(
    correlates: bool,
    /,
    in1: Values,
    in2: Values,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
    precision: PrecisionLike = None,
) -> Array:
    """It sums directly, and extends `in1` as `boundary` says.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import signal
    >>> print(signal.convolve2d(jnp.array([[1, 2, 3]]), jnp.array([[1, 10]]), "same", "wrap"))
    [[31 12 23]]

    `correlate2d` differs from `correlate` in two ways. Its `"same"` starts one position later along
    an even axis of `in2`. And where `in2` is the larger, its `"valid"` conjugates `in1` instead.
    """
    call = _Filtering.parse(correlates, mode, "direct", precision)._replace(late=correlates)
    a, b = _arrays(in1, in2)
    dtype = dtypes.promoted(a.dtype, b.dtype)
    if a.ndim != 2:
        raise ValueError(f"in1 and in2 must both be 2-D, got shapes {a.shape} and {b.shape}.")
    if dtype == np.bool_:
        raise ValueError("in1 and in2 must not both be bool. To count, pass in1.astype(int).")
    _check_name("boundary", boundary, _BOUNDARIES)
    padding_mode = _BOUNDARIES[boundary]
    fill = unless_zero(fill_for("fillvalue", fillvalue, dtype)) if padding_mode == "zeros" else None
    if call.mode != "valid":
        return _filter(a, b, call._replace(padding_mode=padding_mode), fill)
    y = _filter(a, b, call)
    return y.conj() if call.correlates and b.size > a.size and jnp.iscomplexobj(y) else y


convolve = drop_in("signal")(variant(_in_any_rank, False, "scipy.signal.convolve"))
correlate = drop_in("signal")(variant(_in_any_rank, True, "scipy.signal.correlate"))
convolve2d = drop_in("signal")(variant(_in_2d, False, "scipy.signal.convolve2d"))
correlate2d = drop_in("signal")(variant(_in_2d, True, "scipy.signal.correlate2d"))


@drop_in("signal")
def fftconvolve(in1: Values, in2: Values, mode: str = "full", axes: Any = None) -> Array:
    """`scipy.signal.fftconvolve`. The other axes broadcast, and the result is at least float32.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import signal
    >>> signal.fftconvolve(jnp.ones((2, 1000)), jnp.ones((1, 50)), "valid", axes=1).shape
    (2, 951)
    """
    a, b = converted("in1", in1), converted("in2", in2)
    if a.ndim != b.ndim:
        raise ValueError(f"in1 and in2 must have one rank, got shapes {a.shape} and {b.shape}.")
    if a.ndim == 0:
        return convolve(a, b)
    if 0 in a.shape + b.shape:
        return jnp.array([])
    named = normalize_axis_tuple(range(a.ndim) if axes is None else axes, a.ndim, "axes")
    summed = tuple(i for i in sorted(named) if 1 not in (a.shape[i], b.shape[i]))
    others = [(n, k) for i, (n, k) in enumerate(zip(a.shape, b.shape)) if i not in summed]
    if not named or any(n != k and 1 not in (n, k) for n, k in others):
        raise ValueError(
            f"axes={axes!r} must name an axis, and in1 and in2 must broadcast along the others, "
            f"but their shapes are {a.shape} and {b.shape}."
        )
    return _filter_along(a, b, _Filtering.parse(False, mode, "fft", None), summed)


@drop_in("signal")
def oaconvolve(in1: Values, in2: Values, mode: str = "full", axes: Any = None) -> Array:
    """`scipy.signal.oaconvolve`. It is `fftconvolve`, which cuts a long input into blocks too."""
    return fftconvolve(converted("in1", in1), in2, mode, axes)


class _Filtering(NamedTuple):
    correlates: bool
    mode: str
    method: str
    precision: Any
    padding_mode: str = "zeros"
    late: bool = False  # Which of an even kernel's two centres "same" takes.

    @classmethod
    def parse(cls, correlates: bool, mode: Any, method: Any, precision: Any) -> "_Filtering":
        _check_name("mode", mode, ("full", "same", "valid"))
        _check_name("method", method, ("auto", "direct", "fft"))
        return cls(correlates, mode, method, dtypes.precision(precision, unset="highest"))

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

    def transforms(self, a: Array, b: Array) -> bool:
        """Whether to take the FFT. Its rounding differs, so SciPy's own choice decides."""
        if self.method == "direct" or dtypes.kind(a.dtype) < dtypes.FLOAT:
            return False
        choose = original("signal", "choose_conv_method")
        stand_ins = (np.broadcast_to(np.float32(0), v.shape) for v in (a, b))
        return self.method == "fft" or choose(*stand_ins, self.mode) == "fft"


def _check_name(name: str, value: Any, allowed: Collection[str]) -> None:
    """Unlike jaxconv's own options, SciPy's are in lower case only."""
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {list(allowed)}, got {value!r}.")


def _arrays(in1: Any, in2: Any) -> tuple[Array, Array]:
    a, b = converted("in1", in1), converted("in2", in2)
    if a.ndim != b.ndim or 0 in a.shape + b.shape:
        raise ValueError(
            f"in1 and in2 must have one rank and no empty axis, got shapes {a.shape} and {b.shape}."
        )
    return a, b


@compiled(2, 3)
def _filter_along(a: Array, b: Array, call: _Filtering, axes: Shape) -> Array:
    """`_filter` of floats along `axes`. An array that broadcasts is transformed only once."""
    if axes:
        a, b = (v.astype(float) if dtypes.kind(v.dtype) < dtypes.FLOAT else v for v in (a, b))
        a, b = (v.astype(dtypes.widened(v.dtype)) for v in (a, b))
    for i in set(range(a.ndim)) - set(axes):
        if call.mode == "same" and a.shape[i] == 1:  # The result has the shape of `a`.
            b = lax.index_in_dim(b, (b.shape[i] - 1) // 2, i)
    last, names = range(-len(axes), 0), (",".join(f"{v}{i}" for i in axes) for v in "aby")
    f = jnp.vectorize(lambda a, b: _filter(a, b, call), signature="({}),({})->({})".format(*names))
    return jnp.moveaxis(f(jnp.moveaxis(a, axes, last), jnp.moveaxis(b, axes, last)), last, axes)


@compiled(2)
def _filter(a: Array, b: Array, call: _Filtering, fill: Array | None = None) -> Array:
    dtype = dtypes.promoted(a.dtype, b.dtype)
    a, b = a.astype(dtype), b.astype(dtype)
    if call.correlates:
        b = jnp.flip(b).conj() if jnp.iscomplexobj(b) else jnp.flip(b)
    if a.ndim == 0:
        return a * b
    part = call.part(a.shape, b.shape)
    by_fft = call.transforms(a, b)
    if b.size > a.size and call.padding_mode == "zeros" and fill is None:
        a, b = b, a  # Convolution commutes, and its time follows the number of taps.
    padding = [(k - 1 - r.start, r.stop - n) for n, k, r in zip(a.shape, b.shape, part)]
    return convolved(a, b, padding, call.padding_mode, fill, call.precision, by_fft).astype(dtype)
