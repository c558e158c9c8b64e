"""`swap`, which picks the kind of wrapper that can stand in for its argument."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from jaxconv._ops.arguments import Planning
from jaxconv._ops.names import Algorithm
from jaxconv._swap import flax_module, out_of_reach
from jaxconv._swap.function import SwappedFunction
from jaxconv._swap.interception import Interceptor
from jaxconv._swap.model import SwappedModel
from jaxconv._swap.replacement import Replacer
from jaxconv._swap.report import Report

Arguments = ParamSpec("Arguments")
Rest = ParamSpec("Rest")
Result = TypeVar("Result", covariant=True)


class Swapped(Protocol[Arguments, Result]):
    """What `swap` returns, for a type checker. Any other attribute is the model's."""

    def __call__(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...
    def explain(self, /, *args: Any, **kwargs: Any) -> Report: ...
    def __getattr__(self, name: str) -> Any: ...
    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Swapped[Concatenate[Any, Rest], Result]", instance: object, owner: type, /
    ) -> "Swapped[Rest, Result]": ...


@overload
def swap(
    fn: Callable[Arguments, Result],
    *,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Swapped[Arguments, Result]: ...
@overload
def swap(
    *, algorithm: Algorithm = "auto", workspace: int | None = None, exact: bool = True
) -> Callable[[Callable[Arguments, Result]], Swapped[Arguments, Result]]: ...
def swap(
    fn: Callable[..., Any] | None = None,
    *,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Any:
    """Returns `fn` with every XLA convolution in it computed by jaxconv, and on a CPU every pool.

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
    pytree of `fn`'s arrays, and gives `fn` back as `__wrapped__`. For a function it works as a
    decorator of methods. For a model it has the model's attributes, and pickles if the model does.
    Flax NNX state in `fn` and in the arguments is updated as under `nnx.jit`.

    Args:
        fn: A function, or a callable model. Without it, `swap` returns a decorator.
        algorithm: As for `conv`.
        workspace: As for `conv`.
        exact: As for `conv`.
    """
    planning = Planning.parse(algorithm, workspace, exact)
    if fn is None:
        return functools.partial(swap, **vars(planning))
    if not callable(fn):
        raise TypeError(
            f"fn must be callable, got {type(fn).__name__}. Pass a function, a model, or a method "
            "such as model.apply."
        )
    out_of_reach.check_callable(fn)
    if flax_module.base_of(fn):
        return flax_module.swapped(fn, planning)
    is_function = inspect.isroutine(fn) or isinstance(fn, functools.partial | type)
    return (SwappedFunction if is_function else SwappedModel)(fn, Interceptor(Replacer(planning)))


swap.__module__ = "jaxconv"  # Pickles store this path.
