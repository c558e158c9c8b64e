"""Which plan computes a problem: the named lowering's, the rules' or the fastest."""

from collections.abc import Callable, Iterator

import jax

from jaxconv._arrays.schedule import Schedule
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import autotune, cpu_rules, gpu_rules, tpu_rules
from jaxconv._planner.arrange import arrange, fits, on_one_shard, simplified
from jaxconv._planner.plan import Plan
from jaxconv._planner.rule import Form, Table
from jaxconv._spec.problem import PASSES, Problem, Task
from jaxconv._spec.sizes import Shape, is_symbolic, known
from jaxconv._spec.target import Target

ALGORITHMS = ("auto", "autotune", *LOWERINGS)

_TABLES = {"cpu": cpu_rules.TABLE, "gpu": gpu_rules.TABLE}

_WORTH_THE_MEMORY = 10  # An inexact plan this many times faster may break the memory bound.

Arrange = Callable[[Form], Plan | None]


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
    table, name = _TABLES.get(target.platform, tpu_rules.TABLE), problem.algorithm
    p, _ = simplified(task)

    # Most lowerings take no input with holes. Naming one still means "not XLA's convolution".
    avoids_xla = _merging_gathers(batch, target) or (name in LOWERINGS and p.geometry.inflated)

    def allowed(form: Form) -> Plan | None:
        if LOWERINGS[form.lowering].partitioned_by_xla and avoids_xla:
            return None
        candidate = arrange(form, problem, batch, target)
        return candidate if candidate and (candidate.exact or not p.exact) else None

    if name in LOWERINGS and (named := arrange(Form(name), problem, batch, target)):
        return named.replace(reason="it was named")
    chosen = _by_rules(table, p, allowed)
    if name in LOWERINGS:
        return chosen.replace(reason=f"{name!r} lacks this pass; {chosen.reason}")
    if name == "autotune" and p.op in PASSES and _measurable(p, batch):
        forms = (*map(Form, LOWERINGS), *table.repacked)
        worthy = (f for f in forms if f == Form(chosen.name) or table.worth_timing(f.lowering, p))
        plans = {f: each for f in worthy if (each := allowed(f)) and (each == chosen or fits(each))}
        return _by_timing(plans, chosen, task)
    return chosen


def _merging_gathers(batch: Shape, target: Target) -> bool:
    """Merging two batch axes all-gathers the second, if that is the one that is split.

    On an accelerator lax takes that risk, and so do we where the first could be split instead.
    """
    axes = [n for n in batch if is_symbolic(n) or n > 1]
    if len(axes) < 2 or target.devices == 1 or target.split_images:
        return False
    return not target.has_matrix_units or known(axes[0]) % target.devices > 0


def _by_timing(plans: dict[Form, Plan], chosen: Plan, task: Task) -> Plan:
    """One device times one shard, and its share of the lanes unless it would take them in turn."""
    target = task.target
    lanes = 1 if target.cheap_loops else max(target.lanes // target.devices, 1)
    alone = Target(target.platform, target.device_kind, lanes=lanes)
    trials = (arrange(form, task, (task.batch,), alone) for form in plans)
    seconds = autotune.measure(tuple(filter(None, trials)))
    name = autotune.winner(seconds, chosen.name)
    if name == chosen.name:
        reason = "no other was clearly faster" if seconds else f"none ran alone; {chosen.reason}"
        return chosen.replace(reason=reason, seconds=seconds)
    (fastest,) = (each for each in plans.values() if each.name == name)
    return fastest.replace(reason="it was the fastest", seconds=seconds)


def _by_rules(table: Table, p: Task, allowed: Arrange) -> Plan:
    estimates: dict[Plan, float] = {}

    def matches() -> Iterator[Plan]:
        """In order of preference."""
        for rule in table.rules:
            if rule.when(p) and (candidate := allowed(Form(rule.lowering))):
                candidate = candidate.replace(reason=rule.reason)
                if rule.estimate:
                    estimates[candidate] = rule.estimate(candidate)
                else:
                    yield candidate
        yield from sorted(estimates, key=estimates.__getitem__)

    chosen = next(filter(fits, matches()), None) or min(matches(), key=lambda each: each.copies)
    # The memory bound must not turn the FFT's seconds into a direct sum's hours.
    limit = estimates.get(chosen, 0) / _WORTH_THE_MEMORY
    far_faster = (each for each, time in estimates.items() if time < limit and not each.exact)
    return min(far_faster, key=estimates.__getitem__, default=chosen)


def _measurable(p: Task, batch: Shape) -> bool:
    return (
        p.target.platform == autotune.default_device().platform
        and not any(map(is_symbolic, batch))
        and not p.target.split_images  # One device cannot time an exchange of halos.
        and jax.process_count() == 1  # Processes must compile one program, but would time apart.
    )
