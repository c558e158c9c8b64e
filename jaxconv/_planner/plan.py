"""A plan, which both running and `explain` read."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._arrays.loops import materialize
from jaxconv._arrays.schedule import Schedule
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner.repacking import Repack
from jaxconv._planner.rewrites import Rewrite, SliceBatch
from jaxconv._spec import dtypes
from jaxconv._spec.problem import PASSES, ROLES, Op, Task
from jaxconv._spec.sizes import MIB, Shape


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one task is computed: rewrites, outermost first, and then a lowering."""

    task: Task  # Of one shard, if there are shards.
    lowering: str | None  # None where the result is all zeros.
    schedule: Schedule
    rewrites: tuple[Rewrite, ...] = ()
    shards: Shape = ()  # Into how many parts each batch axis is split, if at all.
    reason: str = dataclasses.field(default="", compare=False)
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict, compare=False)

    def replace(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, **changes)

    @property
    def name(self) -> str:
        """What tells it from the other plans for its task."""
        repacks = (rewrite.name for rewrite in self.rewrites if isinstance(rewrite, Repack))
        return " with ".join([str(self.lowering), *repacks])

    @property
    def exact(self) -> bool:
        """Whether each result is a sum over its own window, and nothing else."""
        lowering = self.lowering is None or LOWERINGS[self.lowering].exact
        return lowering and all(rewrite.exact for rewrite in self.rewrites)

    @property
    def innermost(self) -> Task:
        """The task that the lowering sees."""
        return self.rewrites[-1].inner if self.rewrites else self.task

    @property
    def repeats(self) -> int:
        """How often the lowering runs."""
        return functools.reduce(lambda n, rewrite: n * rewrite.repeats, self.rewrites, 1)

    @property
    def copies(self) -> int:
        """The bytes held besides a block of columns."""
        return self.schedule.copies + sum(rewrite.copies for rewrite in self.rewrites)

    def run(self, *operands: Array) -> Array:
        """Computes the task on operands with one batch axis."""
        if self.lowering is None:
            return jnp.zeros(self.task.result_shape, self.task.dtype)
        if not dtypes.are_bytes(*(a.dtype for a in operands)):
            operands = tuple(a.astype(self.task.operand_dtype) for a in operands)
        run = functools.partial(self._run_from, 0, LOWERINGS[self.lowering].computes, *operands)
        return materialize(run, self.task.target) if self._is_one_step else run()

    @property
    def _is_one_step(self) -> bool:
        """Whether to keep XLA from spreading its parts over the user's program.

        A CPU's schedule starts each part as early as it can. Every layer's buffer of zeros,
        reversed kernel and columns for the gradient would then be held from the forward pass on.
        """
        p = self.task
        if p.op not in PASSES or not p.target.runs_in_turn:
            return False
        if any(isinstance(rewrite, SliceBatch) for rewrite in self.rewrites):
            return False  # Memory is short, and a conditional's operands must be stored whole.
        has_parts = p.op is not Op.FORWARD or self.schedule.workspace + self.copies > 0
        return has_parts and max(map(p.nbytes, ROLES[p.op])) >= MIB // 2

    def _run_from(self, depth: int, computes: Any, *operands: Array) -> Array:
        if depth < len(self.rewrites):
            p, rest = (
                self.rewrites[depth].outer,
                functools.partial(self._run_from, depth + 1, computes),
            )
            result = self.rewrites[depth].run(rest, *operands)
        else:
            p = self.innermost
            result = computes[p.op](*operands, p, self.schedule.blocks)
        return result.astype(p.dtype).reshape(p.result_shape)
