"""The one way in for the arrays that a user passes, NumPy's included."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._spec import dtypes

_ALIGNMENT = 64  # On a CPU, JAX uses a NumPy array in place if it starts at a multiple of this.


def as_array(name: str, value: Any) -> Any:
    """An operand that its caller can no longer change. Lists are refused, as in `jax.numpy`."""
    value = unread(name, value)
    return _copied(value) if isinstance(value, np.ndarray) else value


def converted(name: str, value: Any) -> jax.Array:
    """`as_array` as a JAX array, for a drop-in whose original takes lists too."""
    if hasattr(value, "__jax_array__") or any(map(is_jax, jax.tree.leaves(value))):
        return jnp.asarray(jax.tree.map(lambda a: in_leaf(name, a), value))
    return jax.device_put(as_array(name, np.asanyarray(value)))


def in_leaf(name: str, leaf: Any) -> Any:
    """`as_array` for the leaf of a pytree, which may be something other than an array."""
    return as_array(name, leaf) if isinstance(leaf, np.ndarray) else leaf


def is_jax(value: Any) -> bool:
    """Whether it is a JAX array, a tracer, or a wrapper of one such as a Keras variable."""
    return isinstance(value, jax.Array) or hasattr(value, "__jax_array__")


def unread(name: str, value: Any) -> Any:
    """The checks of `as_array` with no copy, for a caller that reads the values itself or never."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, but JAX has no masks. Pass {name}.filled(0).")
    if isinstance(value, np.ndarray):
        if not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
            raise TypeError(f"{name} must hold numbers, got {value.dtype}. Use {name}.astype.")
        _check_narrowing(name, value)
        return value
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise TypeError(
                f"{name} must hold numbers, got PRNG keys. Pass jax.random.key_data({name})."
            )
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    raise TypeError(f"{name} must be an array, got {type(value).__name__}. Use jnp.asarray.")


def type_of(name: str, value: Any) -> Any:
    """`unread`, with a NumPy array reduced to the shape and the dtype that JAX would give it."""
    value = unread(name, value)
    is_numpy = isinstance(value, np.ndarray)
    return jax.ShapeDtypeStruct(value.shape, _jax_dtype(value)) if is_numpy else value


def _copied(a: np.ndarray) -> np.ndarray:
    """JAX reads a NumPy array after a call has returned, even under `device_put(may_alias=False)`.

    The copy has the dtype, byte order and alignment that JAX wants, so JAX makes no second one.
    """
    stored, dtype = _stored(a), _jax_dtype(a)
    memory = np.empty(stored.size * dtype.itemsize + _ALIGNMENT, np.uint8)
    copy: np.ndarray = np.ndarray(stored.shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = stored
    return copy if copy.shape == a.shape else np.broadcast_to(copy, a.shape)


def _jax_dtype(a: np.ndarray) -> np.dtype:
    return dtypes.canonical(a.dtype.type)  # The scalar type has no byte order.


def _stored(a: np.ndarray) -> np.ndarray:
    """`a` without the repeats of a broadcast, which may be far too many to read."""
    return np.asarray(a)[*(slice(None if stride else 1) for stride in a.strides), ...]


def _check_narrowing(name: str, a: np.ndarray) -> None:
    """Refuses 64-bit integers that JAX would silently wrap round as it narrows them."""
    if a.dtype.kind not in "iu" or a.size == 0 or (dtype := _jax_dtype(a)).itemsize == a.itemsize:
        return
    for value in (int(_stored(a).min()), int(_stored(a).max())):
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise ValueError(
                f"{name} holds {value}, but JAX would narrow its {a.dtype} to {dtype}. Pass "
                "smaller numbers, or call jax.config.update('jax_enable_x64', True) first."
            )
