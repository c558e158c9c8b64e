"""The array picks the library: a call to one of SciPy's drop-ins with no JAX array is SciPy's."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import numpy as np

from jaxconv._ops.operands import is_jax
from jaxconv._ops.programs import casting
from jaxconv._spec import dtypes

Arguments = ParamSpec("Arguments")

_NOTE = (
    "With no JAX array among its arguments, this is SciPy's own call, and returns a NumPy array."
)


def original(module: str, name: str) -> Any:
    """A function of `scipy.<module>`. Importing that takes up to a second, which only users pay."""
    return getattr(importlib.import_module(f"scipy.{module}"), name)


def drop_in(module: str) -> Callable[[Callable[Arguments, Any]], Callable[Arguments, Any]]:
    """Decorates our version of the function of the same name in `scipy.<module>`."""

    def decorate(ours: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
        signature, ours = inspect.signature(ours), casting(ours)

        @functools.wraps(ours)
        def either(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
            leaves = jax.tree.leaves((args, list(kwargs.values())))
            if any(map(is_jax, leaves)):
                return ours(*args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            given |= given.pop("kwargs", {})
            types = [dtype for dtype in map(_dtype, leaves) if dtype is not None]
            if any(dtype.isbuiltin == 2 for dtype in types):  # One that JAX added, as bfloat16.
                return ours(*args, **kwargs)
            dtypes.precision(given.pop("precision", None))
            try:
                return original(module, ours.__name__)(**given)
            except (RuntimeError, ValueError):
                if np.dtype(np.float16) not in types:  # SciPy has only some of its loops for that.
                    raise
            return ours(*args, **kwargs)

        summary, _, rest = inspect.cleandoc(ours.__doc__ or "").partition("\n\n")
        either.__doc__ = "\n\n".join([summary, _NOTE, rest]).strip()
        return either

    return decorate


def _dtype(value: Any) -> Any:
    """The dtype that an argument has or names, if any."""
    if isinstance(value, np.ndarray | np.generic):
        return np.dtype(value.dtype.type)
    is_name = isinstance(value, str) and value in ("float16", "bfloat16")
    return np.dtype(value) if is_name or isinstance(value, type | np.dtype) else None
