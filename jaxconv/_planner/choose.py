"""Which plan computes a problem: the named lowering's, a rule's, the cheapest or the fastest."""

import dataclasses
from collections.abc import Callable, Iterator

import jax

from jaxconv._arrays.schedule import Schedule
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import autotune, onednn_guard, prices, rules
from jaxconv._planner.arrange import arrange, fits, on_one_shard, simplified
from jaxconv._planner.plan import Plan
from jaxconv._spec import PASSES, Problem, Shape, Target, Task, is_symbolic, known

_RULES = {"cpu": rules.CPU, "gpu": rules.GPU}

_WORTH_THE_MEMORY = 10  # An inexact plan this many times faster may break the memory bound.


def check_algorithm(p: Problem) -> None:
    named = p.algorithm in LOWERINGS and not p.geometry.inflated
    if named and (why := LOWERINGS[p.algorithm].refusal(p)):
        raise ValueError(f"algorithm={p.algorithm!r} does not apply: {why}. Use 'auto'.")


def plan(p: Problem, batch: Shape, target: Target) -> Plan:
    """The plan for operands with the batch axes `batch`."""
    task, shards = on_one_shard(p, batch, target, target.devices)
    if task.empty:
        return Plan(task, "none", Schedule.at_once(task), (), shards, "an array is empty")
    chosen = _untimed(p, batch, target)
    timed = p.algorithm == "autotune" and p.op in PASSES and _measurable(batch, target)
    rivals = list(filter(fits, candidates(p, batch, target))) if timed else []
    # The guard may start a process, so it is asked only about a call that a plan wants.
    for call in filter(None, (each.onednn_call for each in (chosen, *rivals))):
        if why := onednn_guard.refusal(call, target):
            rest = tuple(name for name in target.onednn if name != call)
            chosen = plan(p, batch, dataclasses.replace(target, onednn=rest))
            return chosen.replace(reason=f"{chosen.reason}; oneDNN's {call} is not used: {why}")
    plans = {each.lowering: each for each in (*rivals, chosen)}
    return _by_timing(plans, chosen, task) if timed else chosen


def _untimed(p: Problem, batch: Shape, target: Target) -> Plan:
    if p.algorithm not in LOWERINGS:
        return _automatic(p, batch, target)
    if named := arrange(p.algorithm, p, batch, target):
        return named.replace(reason="it was named")
    chosen = _automatic(p, batch, target)
    return chosen.replace(reason=f"{p.algorithm!r} lacks this pass; {chosen.reason}")


def candidates(p: Problem, batch: Shape, target: Target) -> Iterator[Plan]:
    """The plan of each lowering that holds itself worth trying for a pass."""
    for name, lowering in LOWERINGS.items():
        if p.op in PASSES and (each := _allowed(name, lowering.worth_trying, p, batch, target)):
            yield each.replace(reason=lowering.reason)


def _allowed(
    name: str, when: Callable[[Task], bool], p: Problem, batch: Shape, target: Target
) -> Plan | None:
    """The plan of a lowering that the user did not name, if `when` holds and nothing bars it."""
    lowering, (task, _) = LOWERINGS[name], on_one_shard(p, batch, target, target.devices)
    # Most lowerings take no input with holes. Naming one still means "not XLA's convolution".
    avoids_xla = p.algorithm in LOWERINGS and p.geometry.inflated
    if lowering.partitioned_by_xla and (avoids_xla or _xla_would_gather(p, batch, target)):
        return None
    if (p.exact and not lowering.exact) or not when(simplified(task, lowering)[0]):
        return None
    return arrange(name, p, batch, target)


def _xla_would_gather(p: Problem, batch: Shape, target: Target) -> bool:
    """Whether XLA might all-gather the batch, if it were left to partition a pass.

    It does where a packed pass loops over blocks of the batch, and where two batch axes merge and
    the second is the split one. On an accelerator lax takes that second risk. So do we, if the
    devices divide the first axis.
    """
    if target.devices == 1 or target.split_images:
        return False
    axes = [n for n in batch if is_symbolic(n) or n > 1]
    return p.packed or (len(axes) > 1 and (target.is_cpu or known(axes[0]) % target.devices > 0))


def _automatic(p: Problem, batch: Shape, target: Target) -> Plan:
    """The plan of the first rule that holds, or else the one with the lowest estimate."""
    ruled = []
    for rule in _RULES.get(target.platform, rules.TPU):
        if each := _allowed(rule.lowering, rule.when, p, batch, target):
            ruled.append(each.replace(reason=rule.reason))
            if fits(each):
                return ruled[-1]
    estimates = {each: prices.estimate(each) for each in candidates(p, batch, target)}
    ranked = sorted(estimates, key=estimates.__getitem__)
    leanest = min(ruled + ranked, key=lambda each: each.copies)
    chosen = next(filter(fits, ranked), leanest)
    # The memory bound must not turn the FFT's seconds into a direct sum's hours.
    limit = estimates.get(chosen, 0) / _WORTH_THE_MEMORY
    return next((each for each in ranked if estimates[each] < limit and not each.exact), chosen)


def _by_timing(plans: dict[str, Plan], chosen: Plan, task: Task) -> Plan:
    """Times one shard on one device. An accelerator also runs its share of the lanes."""
    target = task.target
    lanes = 1 if target.is_cpu else max(target.lanes // target.devices, 1)
    alone = Target(target.platform, lanes=lanes, onednn=target.onednn)
    trials = (arrange(name, task, (task.batch,), alone) for name in plans)
    seconds = autotune.measure(tuple(filter(None, trials)))
    name = autotune.winner(seconds, chosen.lowering)
    if name == chosen.lowering:
        reason = "no other was clearly faster" if seconds else f"none ran alone; {chosen.reason}"
        return chosen.replace(reason=reason, seconds=seconds)
    return plans[name].replace(reason="it was the fastest", seconds=seconds)


def _measurable(batch: Shape, target: Target) -> bool:
    return (
        target.platform == autotune.default_device().platform
        and not any(map(is_symbolic, batch))
        and not target.split_images  # One device cannot time an exchange of halos.
        and jax.process_count() == 1  # Processes must compile one program, but would time apart.
    )
