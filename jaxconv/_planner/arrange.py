"""From a lowering to a plan: the shards, rewrites and schedule with which it computes a task."""

import math
from collections.abc import Iterator

from jaxconv._lowerings.interface import Lowering
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import rewrites, shards
from jaxconv._planner.plan import Plan
from jaxconv._spec.problem import PASSES, ROLES, Op, Problem, Task
from jaxconv._spec.sizes import MIB, Shape
from jaxconv._spec.target import Target


def on_one_shard(p: Problem, batch: Shape, target: Target, devices: int) -> tuple[Task, Shape]:
    """The task of one shard, and the shards, for a batch that is split for `devices`."""
    g = p.geometry.extended()
    per_window = g.taps if p.op is Op.COL2IM or p.taps_first else 1
    split = shards.split_batch(batch, devices, max(g.pixels, g.windows * per_window))
    if (split or target.devices > 1) and p.op is Op.KERNEL_GRAD:  # Partial sums stay wide.
        p = p.replace(dtype=p.accumulator)
    target = shards.side_by_side(target, shards=split)
    return p.on(math.prod(shards.rest(batch, split)), target), split


def simplified(p: Task) -> tuple[Task, tuple[rewrites.Rewrite, ...]]:
    """What rules and lowerings see, and the rewrites that lead there."""
    chain: list[rewrites.Rewrite] = []
    if p.geometry.extended() != p.geometry:
        chain.append(rewrites.Extend(p))
        p = chain[-1].inner
    live = [len(axis.live_taps) for axis in p.geometry.axes]
    if p.op in PASSES and 0 < math.prod(live) < p.geometry.taps:
        chain.append(rewrites.DropTaps(p))
        p = chain[-1].inner
    return p, tuple(chain)


def arrange(name: str, problem: Problem, batch: Shape, target: Target) -> Plan | None:
    """The plan with the lowering `name`, or None if that cannot compute the operation."""
    devices = 1 if LOWERINGS[name].partitioned_by_xla else target.devices
    p, split = on_one_shard(problem, batch, target, devices)
    plan = _with_rewrites(name, p, ())
    if plan is None:
        return None
    if target.cheap_loops and devices == target.devices:
        plan = _in_slices(name, plan)
    return plan.replace(shards=split)


def fits(plan: Plan) -> bool:
    """Whether its copies leave room, within the memory bound, for the layer's layout and blocks."""
    p = plan.task
    allowance = max(map(p.nbytes, ROLES[p.op])) * 9 // 8 + 24 * MIB // p.target.copies_per_device
    return not p.target.cheap_loops or plan.copies <= allowance


def _in_slices(name: str, whole: Plan) -> Plan:
    """With the largest slices that fit, or else with the fewest copies."""
    tried = [whole]
    for chain in _slicings(whole.task):
        if fits(tried[-1]):
            break
        tried.append(_with_rewrites(name, whole.task, chain) or whole)
    return min(tried, key=lambda plan: plan.copies)


def _slicings(p: Task) -> Iterator[tuple[rewrites.Rewrite, ...]]:
    """Ever smaller. Only for a padding mode, whose copies no lowering avoids, within an example."""
    chain: tuple[rewrites.Rewrite, ...] = ()
    for halvings in range(1, p.known_batch.bit_length()):
        yield (chain := (rewrites.SliceBatch(p, p.known_batch >> halvings),))
    if p.op in PASSES and p.geometry.extended() != p.geometry and p.target.runs_in_turn:
        p, count = chain[0].inner if chain else p, p.groups if p.groups > 1 else p.channels
        for parts in range(2, count + 1):
            if count % parts == 0:
                yield (*chain, rewrites.SliceChannels(p, parts))


def _with_rewrites(name: str, task: Task, chain: tuple[rewrites.Rewrite, ...]) -> Plan | None:
    """Each rewrite comes at most once, and in this order."""
    lowering = LOWERINGS[name]
    p, simplifying = simplified(chain[-1].inner if chain else task)
    chain += simplifying
    available = lowering.platforms is None or p.target.platform in lowering.platforms
    if not available or lowering.obstacle(p) or p.geometry.inflated > lowering.takes_inflation:
        return None
    if p.groups > 1 and lowering.one_group_at_a_time(p):
        chain += (rewrites.LoopOverGroups(p, p.groups),)
        p = chain[-1].inner
    if _mirrors(lowering, p):
        chain += (_mirror(name, p),)
        p = chain[-1].inner
    return Plan(task, name, lowering.schedule(p), chain) if p.op in lowering.computes else None


def _mirrors(lowering: Lowering, p: Task) -> bool:
    if p.op not in PASSES or not p.geometry.unit_stride or p.mirrored().op not in lowering.computes:
        return False
    if p.op not in lowering.computes:
        return True
    # The mirrored kernel gradient branches on the data. Under `vmap` both branches would run.
    may_branch = p.op is not Op.KERNEL_GRAD or p.target.runs_in_turn
    return may_branch and lowering.mirrored(p)


def _mirror(name: str, p: Task) -> rewrites.Rewrite:
    if p.op is not Op.KERNEL_GRAD:
        return rewrites.Mirror(p)
    return rewrites.MirrorKernelGrad(p, Plan(p, name, LOWERINGS[name].schedule(p)).run)
