"""The tables that `profile` returns. Their fields may change between releases."""

import dataclasses
import html
import math
from typing import NamedTuple

from jaxconv._ops.table import Table

_SHOWN = 12  # The other layers share one row.
_NAMES = ("source", "scope", "operation", "operands", "lowering")


class Cost(NamedTuple):
    """Of the whole call."""

    seconds: float
    build_seconds: float
    temporaries: int  # bytes


@dataclasses.dataclass(frozen=True)
class LayerCost:
    """Of one use of a layer, timed alone."""

    source: str
    scope: str  # Of its first use: the names that Flax and `jax.named_scope` give.
    operation: str
    operands: str
    count: int
    flops: int
    lowering: str
    lax_seconds: float
    seconds: float


@dataclasses.dataclass(frozen=True, repr=False)
class Profile(Table):
    """What a call costs in plain JAX and with jaxconv. It prints, and renders in a notebook."""

    device: str
    plain: Cost
    swapped: Cost
    layers: tuple[LayerCost, ...]

    @property
    def speedup(self) -> float:
        return self.plain.seconds / self.swapped.seconds

    def _lead(self) -> str:
        """The verdict, and the figures of the whole call."""
        plain, ours = self.plain, self.swapped
        wait, saved = ours.build_seconds - plain.build_seconds, plain.seconds - ours.seconds
        if self.speedup < 1.05:
            verdict = "That is no clear gain."
        else:
            verdict = f"It repays its building by call {max(math.ceil(wait / saved), 1):,}."
        figures = (
            f"{name}: {_ms(cost.seconds)} ms a call, {cost.build_seconds:.2f} s to build, "
            f"{cost.temporaries / 1e6:.1f} MB of temporaries"
            for name, cost in (("plain JAX", plain), ("  jaxconv", ours))
        )
        speed = f"jaxconv runs this call at {self.speedup:.2f} times the speed of plain JAX"
        return "\n".join([f"{speed}, on {self.device}. {verdict}", *figures])

    def _records(self) -> list[dict[str, str]]:
        """A row's FLOPs and times are for all of its uses."""

        def row(layers: tuple[LayerCost, ...], **names: str) -> dict[str, str]:
            def total(field: str) -> float:
                return sum(layer.count * getattr(layer, field) for layer in layers)

            return {name: names.get(name, "") for name in _NAMES} | {
                "count": str(sum(layer.count for layer in layers)),
                "MFLOPs": f"{total('flops') / 1e6:,.0f}",
                "lax, ms": _ms(total("lax_seconds")),
                "jaxconv, ms": _ms(total("seconds")),
            }

        shown, rest = self.layers[:_SHOWN], self.layers[_SHOWN:]
        rows = [row((layer,), **vars(layer)) for layer in shown]
        rows += [row(rest, source=f"{len(rest)} more")] if rest else []
        return rows or [{"layers": "the call has none of lax's convolutions or pools"}]

    def __repr__(self) -> str:
        return f"{self._lead()}\n\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self._lead())}</pre>{super()._repr_html_()}"


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:.3g}" if seconds < 0.1 else f"{1e3 * seconds:,.0f}"
