"""The types in which operands are multiplied, summed and returned."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

FLOAT32 = np.dtype("float32")
INT32 = np.dtype("int32")

BOOL, INTEGER, FLOAT, COMPLEX = range(4)


def canonical(dtype: DTypeLike) -> np.dtype:
    """`dtype` as JAX holds it: 64 bits become 32 unless x64 is on."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def of(a: Any) -> np.dtype:
    return canonical(a.dtype)


@functools.cache
def kind(dtype: DTypeLike) -> int:
    families: list[Any] = [jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating]
    for number, family in enumerate(families):
        if jnp.issubdtype(dtype, family):
            return number
    raise TypeError(f"expected a bool, integer, float or complex dtype, got {dtype}.")


def are_bytes(*dtypes: np.dtype) -> bool:
    """Whether all are int8 or uint8, which a GEMM takes in any mix."""
    return all(dtype in (np.int8, np.uint8) for dtype in dtypes)


def are_mixed_bytes(*dtypes: np.dtype) -> bool:
    return are_bytes(*dtypes) and len(set(dtypes)) > 1


def wider(a: np.dtype, b: np.dtype) -> np.dtype:
    """A type that holds the values of two types of one kind, and is of that kind too."""
    if a != b and a.itemsize == b.itemsize and kind(a) == FLOAT:
        return FLOAT32
    if are_mixed_bytes(a, b):
        return np.dtype("int16")
    return max(b, a, key=lambda dtype: dtype.itemsize)


def promoted(a: np.dtype, b: np.dtype) -> np.dtype:
    """NumPy's common type, as wide as is enabled. JAX's would turn uint16 into float16."""
    known = (dtype if dtype == np.float16 else widened(dtype) for dtype in (a, b))
    return canonical(a if a == b else np.result_type(*known))


@functools.cache
def accumulator(operand: np.dtype, result: np.dtype) -> np.dtype:
    """The type of every sum. Integers wrap alike whether they are narrowed early or late."""
    least = FLOAT32 if kind(result) >= FLOAT else INT32
    return wider(least, wider(operand, result))


def result_type(name: str, requested: DTypeLike | None, default: np.dtype) -> np.dtype:
    """The type that argument `name` asks for, given values of type `default`."""
    if requested is None:
        return default
    try:
        dtype = canonical(requested)
    except TypeError:
        raise TypeError(f"{name} must be a dtype, got {requested!r}.") from None
    if kind(default) == COMPLEX and kind(dtype) != COMPLEX:
        raise TypeError(f"{name}={dtype} would drop the imaginary part; use a complex type.")
    return dtype


def pass_types(a: Any, b: Any, preferred: DTypeLike | None) -> tuple[np.dtype, np.dtype]:
    """The type that both operands of a pass take, and the type of its result."""
    operand = np.dtype(jnp.result_type(*(v if isinstance(v, jax.Array) else of(v) for v in (a, b))))
    if kind(operand) == BOOL:
        operand = INT32
    result = result_type("preferred_element_type", preferred, operand)
    if kind(result) < kind(operand):
        raise TypeError(
            f"preferred_element_type={result} cannot hold sums of {operand}. "
            "Ask for a type of the same kind, and convert the result."
        )
    if kind(operand) == FLOAT < kind(result):
        return promoted(operand, np.dtype("complex64")), result
    return accumulator(result, result) if kind(operand) < kind(result) else operand, result


def is_narrow_float(dtype: np.dtype) -> bool:
    return kind(dtype) == FLOAT and dtype.itemsize < FLOAT32.itemsize


def widened(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if is_narrow_float(dtype) else dtype


def floating(dtype: np.dtype) -> np.dtype:
    """The type of a mean or an interpolation: float32 for integers and bools."""
    return dtype if kind(dtype) >= FLOAT else FLOAT32


def enabled(*dtypes: np.dtype) -> AbstractContextManager[Any]:
    """A context in which `dtypes` exist, for code traced after the user's `enable_x64` ended."""
    lacking = any(canonical(dtype) != dtype for dtype in dtypes)
    return jax.enable_x64(True) if lacking else nullcontext()


def is_dot_algorithm(precision: Any) -> bool:
    return isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)


def is_default_precision(precision: Any) -> bool:
    return precision in (lax.Precision.DEFAULT, (lax.Precision.DEFAULT,) * 2)


def precision(value: Any, unset: str = "default") -> Any:
    """A hashable precision. The ambient default is read now, as compiling may come later."""
    if value is None:
        value = jax.config.jax_default_matmul_precision or unset  # type: ignore[attr-defined]
    if is_dot_algorithm(value):
        return value
    if isinstance(value, tuple | list) and len(value) == 2:
        return tuple(map(precision, value))
    presets = lax.DotAlgorithmPreset.__members__.keys() - {"DEFAULT"}
    if isinstance(value, str) and value.upper() in presets:
        return lax.DotAlgorithmPreset[value.upper()]
    try:
        return lax.Precision(value.lower() if isinstance(value, str) else value)
    except (ValueError, TypeError):
        raise ValueError(
            f"precision must be None, 'default', 'high', 'highest', a jax.lax.Precision or a pair "
            f"of them, got {value!r}."
        ) from None


def precision_for(requested: Any, given: np.dtype, summed: np.dtype) -> Any:
    """The precision for products of operands of type `given`, whose sums are of type `summed`.

    A dot algorithm converts its operands to real floats of its own. So it applies only to real
    floats, and only if its sums are at least as wide as `summed`. An `ANY_F8` algorithm never
    applies, since it refuses operands wider than 8 bits.
    """
    if kind(summed) < FLOAT:
        return lax.Precision.DEFAULT
    if kind(given) < FLOAT:
        return lax.Precision.HIGHEST
    if not is_dot_algorithm(requested):
        return requested
    sums = requested.accumulation_type
    wide = sums is None or np.dtype(sums).itemsize >= summed.itemsize
    takes_bytes = getattr(requested, "name", "").startswith("ANY_F8")
    applies = kind(summed) == FLOAT and wide and not takes_bytes
    return requested if applies else lax.Precision.HIGHEST
