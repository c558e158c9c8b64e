"""What every kind of wrapper does: run a call, explain it, and pickle."""

import contextlib
import functools
import pkgutil
from typing import Any

import jax
import numpy as np

from jaxconv._ops.arguments import Planning
from jaxconv._ops.operands import converted
from jaxconv._swap import held, state
from jaxconv._swap.interception import Interceptor
from jaxconv._swap.report import Recorder, Report


class Wrapper:
    """`_held` is the callable that it wraps, as `held.hold` returns it."""

    __slots__ = ("__weakref__", "_interceptor")
    __wrapped__: Any
    _held: Any
    _interceptor: Interceptor

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(_from_numpy, (args, kwargs), is_leaf=state.is_node)
        return state.carry_across(self._interceptor.call, _apply, (self._held, args, kwargs))

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Lists a call's convolutions and poolings: their source, and plan or why they are left.

        `jax.ShapeDtypeStruct`s may stand for arrays. The call is only traced, so no state changes.
        """
        leaves, structure = jax.tree.flatten(state.detach((self._held, args, kwargs)))
        leaves = list(map(_from_numpy, leaves))
        recorder = Recorder(self._interceptor.replacer.planning)

        def trace(arrays: dict[int, Any]) -> None:
            traced = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
            _apply(state.attach(jax.tree.unflatten(structure, traced)))

        is_array = jax.Array | jax.ShapeDtypeStruct
        arrays = {i: a for i, a in enumerate(leaves) if isinstance(a, is_array)}
        jax.make_jaxpr(lambda a: Interceptor(recorder, exhaustive=True).call(trace, a))(arrays)
        return Report(tuple(recorder.found))

    def __repr__(self) -> str:
        return f"swap({self.__wrapped__!r})"


def for_pickle(fn: Any, planning: Planning) -> Any:
    """How pickle makes a wrapper again: by the public `swap`, which will not move."""
    return functools.partial(pkgutil.resolve_name("jaxconv:swap"), **vars(planning)), (fn,)


def _apply(inputs: Any) -> Any:
    fn, args, kwargs = inputs
    return held.release(fn)(*args, **kwargs)


def _from_numpy(leaf: Any) -> Any:
    """As under `jit`, `fn` may treat a NumPy argument as a JAX array, if JAX can hold it."""
    if isinstance(leaf, np.ndarray):
        with contextlib.suppress(TypeError, ValueError):
            return converted("an argument", leaf)
    return leaf
