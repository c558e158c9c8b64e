"""What `swap` returns for a Flax module: the same attributes, in a subclass with swapped methods.

Flax clones, splits and names a module by its real type, so a proxy would be lost or misplaced.
"""

import functools
import inspect
import sys
import types
import weakref
from typing import Any

import jax

from jaxconv._ops.arguments import Planning
from jaxconv._swap import call
from jaxconv._swap.function import SwappedFunction
from jaxconv._swap.interception import Interceptor
from jaxconv._swap.replacement import Replacer
from jaxconv._swap.report import Report

# By the id of what `swap` returned, the module that it was given. No attribute could hold that,
# since the two share all of them.
_ORIGINALS: dict[int, Any] = {}


def base_of(value: Any) -> Any:
    """The `Module` class that `value` derives from, or None. Flax is no dependency."""
    bases = (sys.modules[name].Module for name in ("flax.linen", "flax.nnx") if name in sys.modules)
    return next((base for base in bases if isinstance(value, base)), None)


def swapped(model: Any, planning: Planning) -> Any:
    view = _view(model, _subclass(model.__class__, base_of(model), planning))
    _ORIGINALS[id(view)] = model
    weakref.finalize(view, _ORIGINALS.pop, id(view))
    return view


def _view(model: Any, cls: type) -> Any:
    """An instance of `cls` that shares the attributes of `model`, and so sees every change."""
    view: Any = object.__new__(cls)
    object.__setattr__(view, "__dict__", vars(model))
    return view


@functools.cache
def _subclass(cls: type, base: type, planning: Planning) -> type:
    interceptor, is_linen = Interceptor(Replacer(planning)), "linen" in base.__module__

    def plain(self: Any) -> Any:
        """The unswapped module. If Flax or JAX has rebuilt this one, a view of its attributes."""
        return _ORIGINALS[id(self)] if id(self) in _ORIGINALS else _view(self, cls)

    def explain(self: Any, /, *args: Any, **kwargs: Any) -> Report:
        """Lists a call's convolutions. An unbound linen module takes the arguments of `apply`."""
        fn = plain(self).apply if is_linen and self.scope is None else plain(self)
        return SwappedFunction(fn, interceptor).explain(*args, **kwargs)

    namespace: dict[str, Any] = {
        name: SwappedFunction(method, interceptor)
        for name in dir(cls)
        if name == "__call__" or not (name.startswith("_") or hasattr(base, name))
        if inspect.isfunction(method := inspect.getattr_static(cls, name))
    }
    namespace |= {
        "__doc__": cls.__doc__,
        "__module__": __name__,
        "__wrapped__": property(plain),
        "__reduce_ex__": lambda self, _: call.for_pickle(plain(self), planning),
        "explain": explain,
    }
    # An NNX subclass does not inherit whether it is a pytree.
    options = {} if is_linen or jax.tree_util.is_tree_node(cls) else {"pytree": False}
    return types.new_class(cls.__name__, (cls,), options, lambda body: body.update(namespace))
