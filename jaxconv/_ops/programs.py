"""How the body of a public function becomes one cached program."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def compiled(*static: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit`, with the arguments at these places static.

    The body may mix constants with its operands inside `shard_map`, even if `auto_pcast` is off.
    """

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(f)
        def casting(*args: Any) -> Any:
            with jax.auto_pcast(True):
                return f(*args)

        return jax.jit(casting, static_argnums=static)

    return decorate


@jax.custom_jvp
def either(for_values: Any, for_derivatives: Any) -> Any:
    """One of two equal results. XLA drops the computation of the other."""
    return for_values


either.defjvp(lambda primals, tangents: (primals[1], tangents[1]))
