"""What every kind of wrapper does: run a call, explain it, and pickle."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxconv._ops.arguments import Planning
from jaxconv._ops.operands import converted
from jaxconv._swap import held, out_of_reach, state
from jaxconv._swap.interception import Interceptor
from jaxconv._swap.report import Recorder, Report

_ARRAYS = jax.Array | jax.Ref | jax.ShapeDtypeStruct


class Wrapper:
    """`_held` is the callable that it wraps, as `held.hold` returns it."""

    __slots__ = ("__weakref__", "_interceptor")
    __wrapped__: Any
    _held: Any
    _interceptor: Interceptor

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(_from_numpy, (args, kwargs), is_leaf=state.is_node)
        out_of_reach.check_arguments(jax.tree.leaves(args, state.is_node))
        return state.carry_across(self._interceptor.call, _apply, (self._held, args, kwargs))

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Lists a call's convolutions and poolings: their source, and plan or why they are left.

        `jax.ShapeDtypeStruct`s may stand for arrays. The call is only traced, so no state changes.
        """
        run, arrays = as_program(self.__wrapped__, args, kwargs)
        recorder = Recorder(self._interceptor.replacer.planning)
        jax.make_jaxpr(lambda a: Interceptor(recorder, exhaustive=True).call(run, a))(arrays)
        return Report(tuple(recorder.found))

    def __repr__(self) -> str:
        return f"swap({self.__wrapped__!r})"


def as_program(fn: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Any], list[Any]]:
    """A call as a pure function of a list of arrays, and that list, which holds the model's too.

    The function works on copies of any state, and returns what it wrote to them with its results.
    """
    leaves, structure = jax.tree.flatten(state.detach((held.hold(fn), args, kwargs)))
    leaves = list(map(_from_numpy, leaves))
    places = [i for i, a in enumerate(leaves) if isinstance(a, _ARRAYS)]

    def run(arrays: list[Any]) -> list[Any]:
        copies = [jax.new_ref(a[...]) if isinstance(a, jax.Ref) else a for a in arrays]
        given = dict(zip(places, copies))
        traced = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
        inputs = state.attach(jax.tree.unflatten(structure, traced))
        results = jax.tree.leaves(state.detach((_apply(inputs), inputs)))
        results = [a[...] if isinstance(a, jax.Ref) else a for a in results]
        unchanged = set(map(id, arrays))
        return [a for a in results if isinstance(a, jax.Array) and id(a) not in unchanged]

    return run, [leaves[i] for i in places]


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
