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


def run(interceptor: Interceptor, fn: Any, args: Any, kwargs: Any) -> Any:
    """`fn` is a callable as `held.hold` returns it."""
    args, kwargs = jax.tree.map(_from_numpy, (args, kwargs), is_leaf=state.is_node)
    return state.carry_across(interceptor.call, _apply, (fn, args, kwargs))


def explain(interceptor: Interceptor, fn: Any, args: Any, kwargs: Any) -> Report:
    leaves, structure = jax.tree.flatten(state.detach((fn, args, kwargs)))
    leaves, recorder = list(map(_from_numpy, leaves)), Recorder(interceptor.replacer.planning)

    def trace(arrays: dict[int, Any]) -> None:
        traced = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        _apply(state.attach(jax.tree.unflatten(structure, traced)))

    arrays = {i: a for i, a in enumerate(leaves) if isinstance(a, jax.Array | jax.ShapeDtypeStruct)}
    jax.make_jaxpr(functools.partial(Interceptor(recorder, exhaustive=True).call, trace))(arrays)
    return Report(tuple(recorder.found))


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
