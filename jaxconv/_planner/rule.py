"""The form of a platform's table of rules."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxconv._planner.plan import Plan
from jaxconv._planner.repacking import Repack
from jaxconv._spec.problem import Task


class Form(NamedTuple):
    """A lowering, and a repacking of the task for it."""

    lowering: str
    repack: type[Repack] | None = None


class Rule(NamedTuple):
    lowering: str
    reason: str
    when: Callable[[Task], bool] = lambda p: True
    estimate: Callable[[Plan], float] | None = None  # of the time


class Table(NamedTuple):
    """The first rule that holds decides, if its lowering computes the task within the memory bound.

    Rules with an estimate come last, and the lowest estimate among those that hold decides.
    Rules see the task of one shard, with zero padding and only its live taps.
    """

    rules: Sequence[Rule]
    # False for candidates of "autotune" that are known to lose, some of them by minutes.
    worth_timing: Callable[[str, Task], bool]
    repacked: Sequence[Form] = ()  # Further candidates.
