"""The table that `swap(fn).explain` returns."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from jax import Array
from jax.extend import core

from jaxconv._ops.explain import Explanation
from jaxconv._ops.table import Table
from jaxconv._planner.autotune import default_device
from jaxconv._primitive import operation
from jaxconv._spec import Target
from jaxconv._swap import pooling
from jaxconv._swap.replacement import Replacer, Site


@dataclasses.dataclass(frozen=True)
class Layer:
    source: str
    scope: str  # The names that Flax and `jax.named_scope` give.
    operands: str
    plan: Explanation | None = None
    left_because: str | None = None
    pooling: str | None = None  # Its kind, if it is no convolution.

    def cells(self) -> dict[str, str]:
        if self.left_because:
            outcome = f"left to XLA: {self.left_because}"
        elif self.pooling:
            outcome = "gradient with no scatter"
        elif self.plan:
            outcome = ", ".join(f"{step.name}: {step.lowering}" for step in self.plan.steps)
        else:
            outcome = "nothing to compute"
        plan = f"{self.pooling}: {outcome}" if self.pooling else outcome
        return {"source": self.source, "scope": self.scope, "operands": self.operands, "plan": plan}


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Table):
    """The convolutions and poolings of one call, in order. Fields may change between releases."""

    layers: tuple[Layer, ...]

    @property
    def convolutions(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if not layer.pooling)

    def _records(self) -> list[dict[str, str]]:
        nothing = {"plan": "no XLA convolution was found, and no pooling, so swap changes nothing"}
        return [layer.cells() for layer in self.layers] or [nothing]


@dataclasses.dataclass(frozen=True)
class Recorder(Replacer):
    """Decides as `Replacer` does, and notes each decision."""

    found: list[Layer] = dataclasses.field(default_factory=list, compare=False)

    def replace(self, site: Site) -> Callable[..., Array] | None:
        ours = super().replace(site)
        if ours and site.primitive in pooling.NAMES and default_device().platform != "cpu":
            self.leave(site, "an accelerator keeps lax's pools")
        elif ours:
            self._note(site, plan=next(_plans(site.traced(ours).params["jaxpr"]), None))
        return ours

    def leave(self, site: Site, reason: str) -> None:
        self._note(site, left_because=reason)

    def _note(self, site: Site, **outcome: Any) -> None:
        scope, kind = str(site.source.name_stack), pooling.NAMES.get(site.primitive)
        self.found.append(Layer(site.line, scope, site.operands, **outcome, pooling=kind))


def _plans(jaxpr: Any) -> Iterator[Explanation]:
    for eqn in jaxpr.eqns:
        if eqn.primitive is operation.primitive:
            p, image = eqn.params["problem"], eqn.invars[0].aval
            mesh, split = image.sharding.mesh, bool(operation.split_axes(image, p))
            devices = math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
            target = Target(default_device().platform, devices, split)
            yield Explanation.of(p, p.batch_shape(image.shape), target)
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _plans(inner)
