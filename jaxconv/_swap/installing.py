"""`install` and `uninstall`: `swap`'s replacements, made as JAX compiles and not as it traces."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from jaxconv._ops.arguments import Planning
from jaxconv._ops.names import Algorithm
from jaxconv._primitive import lowering_table
from jaxconv._swap import pooling, switch
from jaxconv._swap.replacement import Replacer, Site

_WARNED: weakref.WeakSet[Any] = weakref.WeakSet()  # The programs that have had their warning.


def install(
    *, algorithm: Algorithm = "auto", workspace: int | None = None, exact: bool = True
) -> None:
    """Has JAX compile lax's convolutions by jaxconv's plans, and on a CPU its pools, from now on.

    >>> import jax, jax.numpy as jnp, jaxconv
    >>> jaxconv.install()
    >>> print(jax.lax.conv(jnp.ones((1, 1, 4)), jnp.ones((1, 1, 2)), (1,), "VALID"))
    [[[2. 2. 2.]]]
    >>> jaxconv.uninstall()

    This is the one function of jaxconv that affects the whole process. It clears JAX's caches, so
    jitted functions compile again on their next call. Jaxprs keep lax's primitives, so frameworks
    and tools see no change. A second call changes the options, and a `swap` keeps its own.

    Args:
        algorithm: As for `conv`.
        workspace: As for `conv`.
        exact: As for `conv`.

    Raises:
        RuntimeError: If this version of JAX keeps its lowering rules in some other way.
    """
    installed = _Installed(Planning.parse(algorithm, workspace, exact))
    if installed != lowering_table.current():
        platforms = {lax.conv_general_dilated_p: None, **dict.fromkeys(pooling.NAMES, "cpu")}
        lowering_table.override(platforms, installed)
        jax.clear_caches()


def uninstall() -> None:
    """Undoes `install`, if it is in force. JAX then compiles exactly the programs that it did."""
    if lowering_table.current():
        lowering_table.restore()
        jax.clear_caches()


@dataclasses.dataclass(frozen=True)
class _Installed:
    planning: Planning

    def __call__(
        self, primitive: core.Primitive, ctx: Any, params: dict[str, Any]
    ) -> Callable[..., Any] | None:
        if switch.turns_off(self.planning):
            return None
        site = Site(primitive, list(ctx.avals_in), params, source_info_util.current())
        program = ctx.module_context.shape_poly_state  # All parts of one program share this.
        return _InProgram(self.planning, program=program).replace(site)


@dataclasses.dataclass(frozen=True)
class _InProgram(Replacer):
    program: Any = None

    def warn(self, message: str) -> None:
        if self.program not in _WARNED:
            _WARNED.add(self.program)
            super().warn(message)
