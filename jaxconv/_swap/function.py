"""What `swap` returns for a function, a method or a partial."""

import contextlib
import functools
import inspect
import pkgutil
import types
from typing import Any

import jax

from jaxconv._swap import call, held, state
from jaxconv._swap.interception import Interceptor

# What `inspect` reads from a function or a method.
_PARTS = ("__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__", "__self__")


@jax.tree_util.register_pytree_with_keys_class
class SwappedFunction(call.Wrapper):
    """A function that is also a pytree, and whose `explain` binds along with it."""

    __slots__ = ("__dict__", "_held")

    def __init__(self, fn: Any, interceptor: Interceptor) -> None:
        self._set(held.hold(fn), interceptor)

    def _set(self, fn: Any, interceptor: Interceptor) -> None:
        self._held, self._interceptor = fn, interceptor
        plain = held.release(fn)
        # Decorators such as `nn.compact` leave marks on a function.
        marks = ("__dict__",) if inspect.isfunction(plain) or inspect.ismethod(plain) else ()
        functools.update_wrapper(self, plain, updated=marks)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Haiku gives a method its module's name scope only if `inspect.isfunction` holds."""
        kind = self.__wrapped__.__class__
        return kind if kind in (types.FunctionType, types.MethodType) else SwappedFunction

    @property
    def __func__(self) -> "SwappedFunction":
        return SwappedFunction(self.__wrapped__.__func__, self._interceptor)

    def __getattr__(self, name: str) -> Any:
        if name not in _PARTS:
            raise AttributeError(f"a swapped function has no attribute {name!r}.")
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: Any, owner: type | None = None) -> "SwappedFunction":
        if instance is None or not hasattr(type(self.__wrapped__), "__get__"):
            return self
        return SwappedFunction(self.__wrapped__.__get__(instance, owner), self._interceptor)

    def __eq__(self, other: object) -> bool:
        """As a static argument of `jit`, a function that is swapped again finds its program."""
        return type(other) is SwappedFunction and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> Any:
        """A method or a partial that holds arrays or state equals only itself."""
        leaves, structure = jax.tree.flatten(self._held, state.is_node)
        return id(self) if leaves else (structure, self._interceptor)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by name, since its name now means the swapped one."""
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{self.__qualname__}") is self:
                return self.__qualname__
        return call.for_pickle(self.__wrapped__, self._interceptor.replacer.planning)

    def tree_flatten_with_keys(self) -> tuple[Any, Interceptor]:
        return [(jax.tree_util.GetAttrKey("__wrapped__"), self._held)], self._interceptor

    @classmethod
    def tree_unflatten(cls, interceptor: Interceptor, children: Any) -> "SwappedFunction":
        swapped = cls.__new__(cls)
        swapped._set(children[0], interceptor)
        return swapped
