"""Edits JAX's table of lowerings, so that a primitive of lax compiles as a function of ours."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxconv._arrays import own_calls
from jaxconv._primitive import operation

# From a primitive, JAX's context for lowering it and its parameters, to our function or None.
Substitute = Callable[[Primitive, Any, dict[str, Any]], Callable[..., Any] | None]


@dataclasses.dataclass(frozen=True)
class _Override:
    """A lowering rule. It holds the entry that it displaced, so the table is the only state."""

    primitive: Primitive
    substitute: Substitute
    displaced: Any  # None where the platform used the rule that is common to all.

    def __call__(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        is_own = own_calls.is_marked(ctx.jaxpr_eqn_ctx)
        if not is_own and (ours := self.substitute(self.primitive, ctx, params)):
            # JAX may lower `ours` only once in a program, so it must serve all of its platforms.
            everywhere = ctx.replace(platforms=None)
            return mlir.lower_fun(ours, multiple_results=False)(everywhere, *operands)
        entry = self.displaced or _tables()[None][self.primitive]
        return entry.rule(ctx, *operands, **params)


def override(platforms: Mapping[Primitive, str | None], substitute: Substitute) -> None:
    """Overrides each primitive on its one platform, or for None on all."""
    tables = _tables()
    # `register_lowering` entered our own primitive, so a table that has it is one that JAX reads.
    entries = [tables.get(None, {}).get(p) for p in (operation.primitive, *platforms)]
    entries.append(tables.get("cpu", {}).get(operation.primitive))
    if not all(dataclasses.is_dataclass(e) and hasattr(e, "rule") for e in entries):
        raise RuntimeError(
            f"jaxconv.install does not know the table of lowerings of JAX {jax.__version__}, and "
            "has changed nothing. Use jaxconv.swap, or upgrade jaxconv."
        )
    restore()
    for primitive, only in platforms.items():
        for table in [tables[only]] if only else [t for t in tables.values() if primitive in t]:
            displaced = table.get(primitive)
            rule = _Override(primitive, substitute, displaced)
            table[primitive] = dataclasses.replace(displaced or tables[None][primitive], rule=rule)


def restore() -> None:
    for table, rule in list(_overrides()):
        if rule.displaced:
            table[rule.primitive] = rule.displaced
        else:
            del table[rule.primitive]


def current() -> Any:
    """The `substitute` that is in force, or None."""
    return next((rule.substitute for _, rule in _overrides()), None)


def _overrides() -> Iterator[tuple[Any, _Override]]:
    for table in _tables().values():
        for entry in list(table.values()):
            if isinstance(getattr(entry, "rule", None), _Override):
                yield table, entry.rule


def _tables() -> dict[str | None, Any]:
    """By platform, and the common one under None. JAX exports them, but may drop them."""
    common = getattr(mlir, "_lowerings", {})
    return {None: common, **getattr(mlir, "_platform_specific_lowerings", {})}
