"""`swap`, and the callable pytree that it returns."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._ops.arguments import Planning
from jaxconv.compat._swap import state
from jaxconv.compat._swap.interception import Interceptor
from jaxconv.compat._swap.replacement import Replacer
from jaxconv.compat._swap.report import Recorder, Report

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def swap(
    fn: Callable[_Args, _Result],
    *,
    algorithm: str = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> "Swapped[_Args, _Result]":
    """Returns `fn` with every XLA convolution and pooling in it computed by jaxconv.

    >>> import jax, jax.numpy as jnp, jaxconv
    >>> def model(kernel, x):
    ...     return jax.nn.relu(jax.lax.conv(x, kernel, (1, 1), "SAME")).sum()
    >>> step = jax.jit(jax.grad(jaxconv.swap(model)))
    >>> step(jnp.ones((8, 3, 3, 3)), jnp.ones((2, 3, 16, 16))).shape
    (8, 3, 3, 3)

    It reaches inside `jit`, control flow, `checkpoint`, `shard_map` and custom derivative rules. A
    convolution that it cannot reach runs as before, and a warning names it.
    `swap(fn).explain(*args)` lists them all.

    `fn` runs on every call and is not compiled, so put the result under `jax.jit`. The result is a
    pytree of `fn`'s arrays, and works as a decorator of methods. Flax NNX state in `fn` and in the
    arguments is updated as under `nnx.jit`.

    Args:
        fn: A function, or a callable model.
        algorithm: As for `conv`.
        workspace: As for `conv`.
        exact: As for `conv`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}.")
    return Swapped.around(fn, Interceptor(Replacer(Planning.parse(algorithm, workspace, exact))))


@jax.tree_util.register_pytree_with_keys_class
class Swapped(Generic[_Args, _Result]):
    """The result of `swap`. It hashes by identity, as a function does."""

    def __init__(self, fn: Any, interceptor: Interceptor) -> None:
        self._fn, self._interceptor = fn, interceptor

    @classmethod
    def around(cls, fn: Any, interceptor: Interceptor) -> "Swapped[_Args, _Result]":
        swapped = cls(_as_pytree(fn), interceptor)
        functools.update_wrapper(swapped, fn, updated=())
        if isinstance(fn, types.FunctionType):  # Decorators such as `nn.compact` leave marks.
            swapped.__dict__ = vars(fn) | vars(swapped)
        return swapped

    def __call__(self, /, *args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        inputs = (self._fn, args, kwargs)
        return state.carry_across(self._interceptor.call, _run, inputs, _from_numpy)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Lists a call's convolutions and poolings: their source, and plan or why they are left.

        `jax.ShapeDtypeStruct`s may stand for arrays. The call is only traced, so no state changes.
        """
        leaves, structure = jax.tree.flatten(state.detach((self._fn, args, kwargs)))
        kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
        recorder = Recorder(self._interceptor.replacer.planning)

        def run(arrays: dict[int, Any]) -> None:
            traced = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
            _run(state.attach(jax.tree.unflatten(structure, traced)))

        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}
        jax.make_jaxpr(functools.partial(Interceptor(recorder, exhaustive=True).call, run))(arrays)
        return Report(tuple(recorder.found))

    def __get__(self, instance: Any, owner: type | None = None) -> "Swapped[..., _Result]":
        fn = getattr(self, "__wrapped__", None)
        if instance is None or not hasattr(type(fn), "__get__"):
            return self
        return Swapped.around(fn.__get__(instance, owner), self._interceptor)  # type: ignore[union-attr]

    def tree_flatten_with_keys(self) -> tuple[Any, Interceptor]:
        return [(jax.tree_util.GetAttrKey("_fn"), self._fn)], self._interceptor

    @classmethod
    def tree_unflatten(cls, interceptor: Interceptor, children: Any) -> "Swapped[_Args, _Result]":
        return cls(children[0], interceptor)


def _run(inputs: Any) -> Any:
    fn, args, kwargs = inputs
    return _value(fn)(*args, **kwargs)


def _from_numpy(leaf: Any) -> Any:
    """As under `jit`, `fn` may treat a NumPy argument as a JAX array."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind in "OSU" or leaf.dtype == jax.float0:
        return leaf
    return jnp.asarray(leaf)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """Keeps a function or an option out of the leaves. It need not be hashable."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and other.value is self.value


def _as_pytree(value: Any) -> Any:
    """`value` with its arrays and state in view, also where a method or a partial hides them."""
    if isinstance(value, types.MethodType):
        value = functools.partial(value.__func__, value.__self__)
    if type(value) is functools.partial:
        args = map(_if_stateful, value.args)
        keywords = {name: _if_stateful(v) for name, v in value.keywords.items()}
        return jax.tree_util.Partial(_apply, _as_pytree(value.func), tuple(args), keywords)
    return _if_stateful(value)


def _if_stateful(value: Any) -> Any:
    leaves = jax.tree.leaves(value, state.is_node)
    stateful = any(isinstance(a, jax.Array | np.ndarray) or state.is_node(a) for a in leaves)
    return value if stateful else _Static(value)


def _value(held: Any) -> Any:
    return held.value if isinstance(held, _Static) else held


def _apply(fn: Any, first: Any, keywords: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    keywords = {name: _value(held) for name, held in keywords.items()}
    return _value(fn)(*map(_value, first), *args, **(keywords | kwargs))
