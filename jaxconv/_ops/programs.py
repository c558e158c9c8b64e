"""How the body of a public function becomes one cached program."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def casting(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, free to mix constants with its operands inside `shard_map` if `auto_pcast` is off."""

    @functools.wraps(f)
    def with_casts(*args: Any, **kwargs: Any) -> Any:
        with jax.auto_pcast(True):
            return f(*args, **kwargs)

    return with_casts


def compiled(*static: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` around `casting`, with the arguments at these places static."""
    return lambda f: jax.jit(casting(f), static_argnums=static)


@jax.custom_jvp
def either(for_values: Any, for_derivatives: Any) -> Any:
    """One of two equal results. XLA drops the computation of the other."""
    return for_values


either.defjvp(lambda primals, tangents: (primals[1], tangents[1]))
