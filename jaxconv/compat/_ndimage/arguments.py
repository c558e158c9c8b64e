"""The arguments of `scipy.ndimage`, checked by SciPy itself and turned into windows."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._ops.arguments import fill_for
from jaxconv._ops.filters.integers import stored
from jaxconv._ops.operands import converted
from jaxconv._ops.options import each_axis
from jaxconv._ops.scan import MOST_TAPS
from jaxconv._spec import Axis, Geometry, Shape, dtypes, known
from jaxconv.compat._scipy import drop_in, original
from jaxconv.compat._variants import variant

Arguments = ParamSpec("Arguments")

_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "replicate"}
_MODES |= {"wrap": "circular", "constant": "zeros"}
_MODES |= {"grid-mirror": "symmetric", "grid-wrap": "circular", "grid-constant": "zeros"}


def like_scipy(f: Callable[Arguments, Array]) -> Callable[Arguments, Any]:
    """A drop-in that first calls its original on an empty array, to refuse and warn alike.

    `f` then gets `input` as a JAX array, and as `output` the dtype that the original returned.
    """
    signature = inspect.signature(f)

    @functools.wraps(f)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Array:
        given = signature.bind(*args, **kwargs).arguments
        x, output = converted("input", given.pop("input")), given.pop("output", None)
        given |= given.pop("kwargs", {})
        stand_ins = {name: _stand_in(f.__name__, name, value) for name, value in given.items()}
        _check_size(f.__name__, x, stand_ins)
        wanted = x.dtype if output is None else _named_dtype(output)
        if output is not None:
            stand_ins["output"] = np.float32 if dtypes.is_narrow_float(wanted) else output
        empty = np.empty((0,) * x.ndim, dtypes.widened(x.dtype))
        found = original("ndimage", f.__name__)(empty, **stand_ins).dtype.type
        output = dtypes.canonical(wanted if found == dtypes.widened(wanted) else found)
        y = f(x.astype(working(x.dtype)), **given, output=output)  # type: ignore[call-arg, arg-type]
        return stored(y, output)

    return drop_in("ndimage")(checked)


def named(
    name: str, f: Callable[Concatenate[Any, Arguments], Array], first: Any
) -> Callable[Arguments, Any]:
    """`like_scipy` for one of several functions that share the body `f`."""
    return like_scipy(variant(f, first, f"scipy.ndimage.{name}"))


def working(dtype: np.dtype) -> np.dtype:
    """The type that stands for `dtype` between the steps of a filter."""
    return np.dtype(np.uint8) if dtype == np.bool_ else dtype


def _named_dtype(value: Any) -> np.dtype:
    if isinstance(value, np.ndarray | jax.Array):
        raise TypeError(
            "output must be None or a dtype, since JAX cannot write into an array. Write "
            "out = f(..., output=out.dtype), or pass only NumPy arrays."
        )
    try:
        dtypes.kind(dtype := np.dtype(value))
    except TypeError:
        raise TypeError(
            f"output must be None or a dtype of numbers, got {value!r}. It comes before mode, so "
            "pass the options after it by name, as in mode='wrap'."
        ) from None
    return np.dtype(dtype.type)


def _stand_in(function: str, name: str, value: Any) -> Any:
    if name == "mask":  # It is an image, and is checked against the input later.
        return None
    if not is_traced(value):  # SciPy would take as many steps on an empty array.
        return 0 * value if name == "iterations" else jax.device_get(value)
    has_heights = name == "structure" and not function.startswith("binary")
    if not (has_heights or name in ("weights", "cval", "sigma")):
        raise TypeError(f"{name} must be static, but is traced. List it in jit's static_argnames.")
    return jax.tree.map(lambda a: np.ones(np.shape(a), dtypes.widened(jnp.result_type(a))), value)


def _check_size(name: str, x: Array, options: Any) -> None:
    """Refuses what SciPy itself would not survive, such as a window that fills the memory."""

    def entries(option: str, default: float = np.nan) -> np.ndarray:
        return np.array(options.get(option, default), float).ravel()  # None becomes NaN.

    footprint, structure = options.get("footprint"), options.get("structure")
    both = footprint is not None and structure is not None  # SciPy would read beyond their ends.
    if both and not (np.shape(footprint) == np.shape(structure) and np.any(footprint)):
        raise ValueError(
            f"footprint must hold a true value and have the shape of structure, "
            f"{np.shape(structure)}, got {np.count_nonzero(footprint)} in {np.shape(footprint)}."
        )
    radii = entries("radius")
    reach = entries("truncate", 4) * entries("sigma") if np.isnan(radii).any() else []
    sides = np.concatenate([entries("size"), 2 * radii + 1, np.multiply(2, reach) + 1])
    if name.startswith(("median", "rank", "percentile")):  # The others take one axis at a time.
        axes = x.ndim if options.get("axes") is None else entries("axes").size
        sides = np.resize(entries("size"), axes).prod(keepdims=True)
    if (taps := np.nanmax([0, *sides])) > MOST_TAPS:
        raise ValueError(
            f"the window of {name} has {taps:,.0f} taps, but the limit is {MOST_TAPS:,}."
        )


def is_traced(value: Any) -> bool:
    """Whether `value` is a tracer, or a list that holds one."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def numbers(value: Any) -> Any:
    """A traced array, or else a NumPy array that keeps all 64 bits."""
    if is_traced(value):
        return jnp.asarray(value)
    value = np.asarray(jax.device_get(value))
    return value.astype(np.complex128 if np.iscomplexobj(value) else np.float64)


def fill(cval: Any, x: Array, g: Geometry) -> Any:
    """`cval` in the type of `x`, which it must fit only if a window reads it."""
    is_read = any(a.mode == "zeros" and a.kernel > 1 for a in g.axes)
    if is_traced(cval) and dtypes.kind(x.dtype) == dtypes.kind(cval.dtype) == dtypes.INTEGER:
        ends = jnp.iinfo(x.dtype), jnp.iinfo(cval.dtype)  # It saturates, as a traced float does.
        limits = max(info.min for info in ends), min(info.max for info in ends)
        cval = jnp.clip(cval, *np.array(limits, cval.dtype))
    return fill_for("cval", cval if is_read else 0, x.dtype)


def filtered_axes(axes: Any, x: Any) -> list[int]:
    listed = range(x.ndim) if axes is None else axes if np.iterable(axes) else [axes]
    return [int(axis) % x.ndim for axis in listed]


def by_axis(x: Any, axes: Any, **options: Any) -> Any:
    """Each filtered axis, with its entry of each option. An option may also be one for all."""
    axes = filtered_axes(axes, x)
    return zip(axes, *(each_axis(name, value, len(axes)) for name, value in options.items()))


def expanded(x: Any, axes: Any, **options: Any) -> Any:
    """`by_axis` where SciPy extends an option to all axes. It ignores an `axes` that names all."""
    return by_axis(x, axes if len(filtered_axes(axes, x)) < x.ndim else None, **options)


def windows(x: Array, axes: Any, kernel: Shape, origin: Any, mode: Any) -> Geometry:
    """Centred windows over every axis of `x`, which are wider than one pixel only along `axes`.

    As in SciPy, the kernel's axes are in the order of the array's, whatever the order of `axes`.
    """
    axes, result = filtered_axes(axes, x), [Axis(known(n), 1) for n in x.shape]
    sides = dict(zip(sorted(axes), kernel))
    for axis, shift, name in expanded(x, axes, origin=origin, mode=mode):
        low, side = sides[axis] // 2 + int(shift), sides[axis]
        result[axis] = Axis(x.shape[axis], side, 1, 1, low, side - 1 - low, _MODES[name])
    return Geometry(tuple(result))
