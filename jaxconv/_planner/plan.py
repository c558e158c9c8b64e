"""A plan, which both running and `explain` read."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._arrays.loops import materialize
from jaxconv._arrays.schedule import Counts, Schedule
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner.rewrites import Rewrite
from jaxconv._spec import MIB, PASSES, ROLES, Op, Shape, Task, dtypes


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one task is computed: rewrites, outermost first, and then a lowering."""

    task: Task  # Of one shard, if there are shards.
    lowering: str  # "none" where an array is empty.
    schedule: Schedule
    rewrites: tuple[Rewrite, ...] = ()
    shards: Shape = ()  # Into how many parts each batch axis is split, if at all.
    reason: str = dataclasses.field(default="", compare=False)
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict, compare=False)

    def replace(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, **changes)

    @property
    def exact(self) -> bool:
        """Whether each result is a sum over its own window, and nothing else."""
        return self.task.empty or LOWERINGS[self.lowering].exact

    @property
    def innermost(self) -> Task:
        """The task that the lowering sees."""
        return self.rewrites[-1].inner if self.rewrites else self.task

    @property
    def onednn_call(self) -> str | None:
        """Which of `Target.onednn` it needs, if any."""
        asks = not self.task.empty and LOWERINGS[self.lowering].onednn_call
        return asks(self.innermost) if asks else None

    @property
    def repeats(self) -> int:
        """How often the lowering runs."""
        return math.prod(rewrite.repeats for rewrite in self.rewrites)

    @property
    def copies(self) -> int:
        """The bytes held besides a block of columns."""
        return self.schedule.copies + sum(rewrite.copies for rewrite in self.rewrites)

    @property
    def counts(self) -> Counts:
        """The work of the lowering and of the rewrites, each as often as it runs."""
        total: Counts = LOWERINGS[self.lowering].counts(self.innermost, self.schedule)
        for rewrite in reversed(self.rewrites):
            total = {name: rewrite.repeats * count for name, count in total.items()}
            total |= {name: total.get(name, 0) + count for name, count in rewrite.counts.items()}
        return {"pass": 1, **total}

    @property
    def parts(self) -> Counts:
        """What the program holds, however often it runs. These take the time to build."""
        loops = [self.schedule.blocks.count, *(rewrite.repeats for rewrite in self.rewrites)]
        return {
            "pass": 1,
            self.lowering: 1,
            f"{self.lowering}_term": self.schedule.terms,
            "loop": sum(n > 1 for n in loops),
            "rewrite": len(self.rewrites),
            "second_pass": any(rewrite.name == "mirrored if finite" for rewrite in self.rewrites),
        }

    def run(self, *operands: Array) -> Array:
        """Computes the task on operands with one batch axis."""
        p = self.task
        if p.empty:
            return jnp.zeros(p.result_shape, p.dtype)
        factors, changes = p.split_operands(operands)
        if not dtypes.are_bytes(*(a.dtype for a in factors)):
            factors = [a.astype(p.operand_dtype) for a in factors]
        run, arrays = functools.partial(self._run_from, 0), (*factors, *changes)
        return materialize(run, p.target, *arrays) if self._is_one_step else run(*arrays)

    @property
    def _is_one_step(self) -> bool:
        """Whether to keep the pass in one piece.

        On a CPU, XLA starts each operation as early as it can. A network would then hold every
        layer's zeroed result, reversed kernel and columns from the forward pass on.
        """
        p = self.task
        if p.op not in PASSES or not p.target.runs_in_turn:
            return False
        if any(rewrite.name in ("batch slices", "image slices") for rewrite in self.rewrites):
            return False  # Memory is short, and the operands of a call must be stored whole.
        windowed = p.op is not Op.FORWARD and p.geometry.taps > 1
        has_parts = windowed or self.schedule.blocks.count > 1 or bool(self.rewrites)
        return has_parts and max(map(p.nbytes, ROLES[p.op])) >= MIB // 2

    def _run_from(self, depth: int, *operands: Array) -> Array:
        if depth < len(self.rewrites):
            rewrite, compute = self.rewrites[depth], functools.partial(self._run_from, depth + 1)
            p, result = rewrite.outer, rewrite.run(compute, *operands)
        else:
            p = self.innermost
            factors, changes = p.split_operands(operands)
            lowering = LOWERINGS[self.lowering].computes[p.op]
            result = lowering(*factors, p, self.schedule.blocks, *changes)
        return result.astype(p.dtype).reshape(p.result_shape)
