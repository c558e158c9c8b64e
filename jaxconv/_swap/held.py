"""Any callable as a pytree of its arrays and state, also where a method or a partial hides them."""

import dataclasses
import functools
import types
from typing import Any

import jax
import numpy as np

from jaxconv._swap import state


def hold(value: Any) -> Any:
    if type(value) is types.MethodType:
        return _Made(types.MethodType, (hold(value.__func__), hold(value.__self__)), {})
    if type(value) is functools.partial:
        keywords = {name: hold(each) for name, each in value.keywords.items()}
        return _Made(functools.partial, tuple(map(hold, (value.func, *value.args))), keywords)
    leaves = jax.tree.leaves(value, state.is_node)
    stateful = any(isinstance(a, jax.Array | np.ndarray) or state.is_node(a) for a in leaves)
    return value if stateful else Static(value)


def release(held: Any) -> Any:
    """The inverse of `hold`."""
    if type(held) is _Made:
        keywords = {name: release(each) for name, each in held.keywords.items()}
        return held.kind(*map(release, held.args), **keywords)
    return held.value if type(held) is Static else held


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """Keeps a function or an option out of the leaves. It need not be hashable."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and other.value is self.value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Made:
    """A method or a partial, as the call that makes it."""

    kind: type = dataclasses.field(metadata={"static": True})
    args: tuple[Any, ...]
    keywords: dict[str, Any]
