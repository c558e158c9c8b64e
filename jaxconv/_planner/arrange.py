"""From a lowering to a plan: the shards, rewrites and schedule with which it computes a task."""

import itertools
import math
from collections.abc import Iterator

from jaxconv._lowerings.interface import Lowering
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import rewrites, shards
from jaxconv._planner.plan import Plan
from jaxconv._planner.rule import Form
from jaxconv._spec import dtypes
from jaxconv._spec.problem import PASSES, ROLES, Op, Problem, Task
from jaxconv._spec.sizes import MIB, Shape
from jaxconv._spec.target import Target


def on_one_shard(p: Problem, batch: Shape, target: Target, devices: int) -> tuple[Task, Shape]:
    """The task of one shard, and the shards, for a batch that is split for `devices`."""
    g = p.geometry.extended()
    per_window = g.taps if p.op is Op.COL2IM or p.taps_first else 1
    split = shards.split_batch(batch, devices, max(g.pixels, g.windows * per_window))
    if (split or target.devices > 1) and p.op is Op.KERNEL_GRAD:  # Partial sums stay wide.
        p = p.as_summand()
    target = shards.side_by_side(target, shards=split)
    return p.on(math.prod(shards.rest(batch, split)), target), split


def simplified(p: Task, drop_taps: bool = True) -> tuple[Task, tuple[rewrites.Rewrite, ...]]:
    """What rules and lowerings see, and the rewrites that lead there."""
    chain: list[rewrites.Rewrite] = []
    if p.geometry.extended() != p.geometry:
        chain.append(rewrites.Extend(p))
        p = chain[-1].inner
    padded = any(max(pair) > 0 for pair in p.geometry.padding)
    if p.skips_padding and padded and p.op is Op.FORWARD and dtypes.kind(p.dtype) >= dtypes.FLOAT:
        chain.append(rewrites.SkipPadding(p))
        p = chain[-1].inner
    live = [len(axis.live_taps) for axis in p.geometry.axes]
    if drop_taps and p.op in PASSES and 0 < math.prod(live) < p.geometry.taps:
        chain.append(rewrites.DropTaps(p))
        p = chain[-1].inner
    return p, tuple(chain)


def arrange(form: Form, problem: Problem, batch: Shape, target: Target) -> Plan | None:
    """The plan in that form, or None if it cannot compute the operation."""
    devices = 1 if LOWERINGS[form.lowering].partitioned_by_xla else target.devices
    p, split = on_one_shard(problem, batch, target, devices)
    plan = _with_rewrites(form, p, ())
    if plan is None:
        return None
    if target.cheap_loops and devices == target.devices:
        plan = _in_slices(form, plan)
    return plan.replace(shards=split)


def fits(plan: Plan) -> bool:
    """Whether its copies leave room, within the memory bound, for the layer's layout and blocks."""
    p = plan.task
    allowance = max(map(p.nbytes, ROLES[p.op])) * 9 // 8 + 24 * MIB // p.target.copies_per_device
    return not p.target.cheap_loops or plan.copies <= allowance


def _in_slices(form: Form, whole: Plan) -> Plan:
    """With the largest slices that fit, or else with the fewest copies."""
    tried = [whole]
    p = whole.task
    by_channels = LOWERINGS[form.lowering].slices_channels and p.target.runs_in_turn
    for chain in itertools.chain(_channel_slicings(p) if by_channels else (), _slicings(p)):
        if fits(tried[-1]):
            break
        tried.append(_with_rewrites(form, p, chain) or whole)
    return min(tried, key=lambda plan: plan.copies)


def _slicings(p: Task) -> Iterator[tuple[rewrites.Rewrite, ...]]:
    """Ever smaller. Only for a padding mode, whose copies no lowering avoids, within an example."""
    chain: tuple[rewrites.Rewrite, ...] = ()
    for halvings in range(1, p.known_batch.bit_length()):
        yield (chain := (rewrites.SliceBatch(p, p.known_batch >> halvings),))
    if p.op in PASSES and p.geometry.extended() != p.geometry and p.target.runs_in_turn:
        for slices in _channel_slicings(chain[0].inner if chain else p):
            yield (*chain, *slices)


def _channel_slicings(p: Task) -> Iterator[tuple[rewrites.Rewrite, ...]]:
    """Ever fewer groups, then ever fewer channels of one group."""
    count = p.groups if p.groups > 1 else p.channels
    for parts in range(2, count + 1):
        if count % parts == 0:
            yield (rewrites.SliceChannels(p, parts),)
    if p.groups > 1:
        apart = rewrites.SliceChannels(p, p.groups)
        yield from ((apart, *slices) for slices in _channel_slicings(apart.inner))


def _with_rewrites(form: Form, task: Task, chain: tuple[rewrites.Rewrite, ...]) -> Plan | None:
    """Each rewrite comes at most once, and in this order."""
    name, lowering = form.lowering, LOWERINGS[form.lowering]
    p, simplifying = simplified(chain[-1].inner if chain else task, lowering.drops_taps(task))
    chain += simplifying
    if form.repack:
        if not (repack := form.repack(p)).applies:
            return None
        chain, p = (*chain, repack), repack.inner
    if lowering.obstacle(p) or not lowering.available(p):
        return None
    if p.groups > 1 and lowering.one_group_at_a_time(p):
        apart = rewrites.LoopOverGroups if p.target.cheap_loops else rewrites.GroupsSideBySide
        chain += (apart(p, p.groups),)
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
