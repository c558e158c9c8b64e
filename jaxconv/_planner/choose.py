"""Which plan computes a problem: the named lowering's, the rules' or the fastest."""

from collections.abc import Callable, Iterator

import jax

from jaxconv._arrays.schedule import Schedule
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import accelerator_rules, autotune, cpu_rules
from jaxconv._planner.arrange import arrange, fits, on_one_shard, simplified
from jaxconv._planner.plan import Plan
from jaxconv._planner.rule import Table
from jaxconv._spec.problem import PASSES, Problem, Task
from jaxconv._spec.sizes import Shape, is_symbolic
from jaxconv._spec.target import Target

ALGORITHMS = ("auto", "autotune", *LOWERINGS)

_TABLES = {"cpu": cpu_rules.TABLE}

Arrange = Callable[[str], Plan | None]


def check_algorithm(p: Problem) -> None:
    if (
        p.algorithm in LOWERINGS
        and not p.geometry.inflated
        and (why := LOWERINGS[p.algorithm].obstacle(p))
    ):
        raise ValueError(f"algorithm={p.algorithm!r} does not apply: {why}. Use 'auto'.")


def plan(problem: Problem, batch: Shape, target: Target) -> Plan:
    """The plan for operands with the batch axes `batch`."""
    task, shards = on_one_shard(problem, batch, target, target.devices)
    if task.empty:
        return Plan(task, None, Schedule.at_once(task), (), shards, "an array is empty")
    table, name = _TABLES.get(target.platform, accelerator_rules.TABLE), problem.algorithm
    p, _ = simplified(task)

    def allowed(name: str) -> Plan | None:
        permitted = LOWERINGS[name].exact or not p.exact
        if LOWERINGS[name].partitioned_by_xla and target.devices > 1 and not target.split_images:
            # Merging two batch axes would all-gather the second.
            permitted &= sum(is_symbolic(n) or n > 1 for n in batch) <= 1
        return arrange(name, problem, batch, target) if permitted else None

    if name in LOWERINGS and (named := arrange(name, problem, batch, target)):
        return named.replace(reason="it was named")
    chosen = _by_rules(table, p, allowed)
    if name in LOWERINGS:
        return chosen.replace(reason=f"{name!r} lacks this pass; {chosen.reason}")
    if name == "autotune" and p.op in PASSES and _measurable(p, batch):
        names = [n for n in LOWERINGS if n == chosen.lowering or table.worth_timing(n, p)]
        plans = {n: each for n in names if (each := allowed(n)) and (each == chosen or fits(each))}
        # One device times one shard.
        alone = Target(target.platform, target.device_kind)
        trials = (arrange(n, task, (task.batch,), alone) for n in plans)
        seconds = autotune.measure(tuple(filter(None, trials)))
        fastest = plans[min(seconds, key=seconds.__getitem__)]
        return fastest.replace(reason="it was the fastest", seconds=seconds)
    return chosen


def _by_rules(table: Table, p: Task, allowed: Arrange) -> Plan:
    def matches() -> Iterator[Plan]:
        """In order of preference."""
        estimates = {}
        for rule in table.rules:
            if rule.when(p) and (candidate := allowed(rule.lowering)):
                candidate = candidate.replace(reason=rule.reason)
                if rule.estimate:
                    estimates[candidate] = rule.estimate(candidate)
                else:
                    yield candidate
        yield from sorted(estimates, key=estimates.__getitem__)

    return next(filter(fits, matches()), None) or min(matches(), key=lambda each: each.copies)


def _measurable(p: Task, batch: Shape) -> bool:
    return (
        p.target.platform == autotune.default_device().platform
        and not any(map(is_symbolic, batch))
        and not p.target.split_images  # One device cannot time an exchange of halos.
        and jax.process_count() == 1  # Processes must compile one program, but would time apart.
    )
