"""What `swap` returns for a callable object: a proxy that passes for it."""

import functools
import inspect
from typing import Any

import jax

from jaxconv._swap import call, held
from jaxconv._swap.interception import Interceptor


@jax.tree_util.register_pytree_with_keys_class
class SwappedModel(call.Wrapper):
    """A proxy with the model's attributes, leaves and paths. It hashes by identity, for `jit`."""

    __slots__ = ("__wrapped__",)
    _held = property(lambda self: held.hold(self.__wrapped__))

    def __init__(self, model: Any, interceptor: Interceptor) -> None:
        object.__setattr__(self, "__wrapped__", model)
        object.__setattr__(self, "_interceptor", interceptor)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Containers ask `isinstance`, as `eqx.nn.Sequential` does before it passes a state."""
        return self.__wrapped__.__class__

    def __getattr__(self, name: str) -> Any:
        """The model's methods are swapped too. They get their arguments as they are."""
        value = getattr(self.__wrapped__, name)
        if not (callable(value) and inspect.isfunction(getattr(self.__class__, name, None))):
            return value
        method = functools.partial(self._interceptor.call, value)
        return functools.update_wrapper(method, value, updated=())

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return [*dir(self.__wrapped__), "__wrapped__", "explain"]

    def __getitem__(self, index: Any) -> Any:
        return self.__wrapped__[index]

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return call.for_pickle(self.__wrapped__, self._interceptor.replacer.planning)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        """The model's own children, so that no path gains a level."""
        model = self.__wrapped__
        root = held.Static(model) if jax.tree_util.all_leaves([model]) else model
        children, node = jax.tree.flatten_with_path(root, lambda value: value is not root)
        return [(key, child) for (key,), child in children], (node, self._interceptor)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "SwappedModel":
        node, interceptor = static
        return cls(held.release(node.unflatten(children)), interceptor)
