"""From a lowering to a plan: the shards, rewrites and schedule with which it computes a task."""

import functools
import math

from jaxconv._arrays.slices import budget
from jaxconv._lowerings.interface import Lowering
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import rewrites, shards, slicing
from jaxconv._planner.packed_windows import packed_windows
from jaxconv._planner.plan import Plan
from jaxconv._spec import PASSES, ROLES, USUAL, KernelForm, Op, Problem, Shape, Target, Task, dtypes


@functools.lru_cache(maxsize=8)  # Each rule and each lowering asks.
def on_one_shard(p: Problem, batch: Shape, target: Target, devices: int) -> tuple[Task, Shape]:
    """The task of one shard, and the shards, for a batch that is split for `devices`."""
    g = p.geometry.extended()
    per_window = g.taps if p.op is Op.COL2IM or p.taps_first else 1
    split = shards.split_batch(batch, devices, max(g.pixels, g.windows * per_window))
    if (split or target.devices > 1) and p.op is Op.KERNEL_GRAD:  # Partial sums stay wide.
        p = p.as_summand()
    target = shards.side_by_side(target, shards=split)
    return p.on(math.prod(shards.rest(batch, split)), target), split


def simplified(p: Task, lowering: Lowering) -> tuple[Task, tuple[rewrites.Rewrite, ...]]:
    """The task without what `lowering` need not know of, and the rewrites that lead there."""
    chain: list[rewrites.Rewrite] = []
    if p.geometry.extended() != p.geometry:
        chain.append(rewrites.extend(p))
        p = chain[-1].inner
    padded = any(max(pair) > 0 for pair in p.geometry.padding)
    if p.skips_padding and padded and p.op is Op.FORWARD and dtypes.kind(p.dtype) >= dtypes.FLOAT:
        chain.append(rewrites.skip_padding(p))
        p = chain[-1].inner
    live = [len(axis.live_taps) for axis in p.geometry.axes]
    if p.op in PASSES and lowering.drops_taps(p) and 0 < math.prod(live) < p.geometry.taps:
        chain.append(rewrites.drop_taps(p))
        p = chain[-1].inner
    if p.packed and (lowering.refusal(p) or not lowering.masks_segments(p)):
        chain.append(packed_windows(p))
        p = chain[-1].inner
    return p, tuple(chain)


def arrange(name: str, problem: Problem, batch: Shape, target: Target) -> Plan | None:
    """The plan with that lowering, or None if it cannot compute the operation."""
    devices = 1 if LOWERINGS[name].partitioned_by_xla and not problem.packed else target.devices
    p, split = on_one_shard(problem, batch, target, devices)
    plan = _with_rewrites(name, p.replace(kernel_form=USUAL), ())
    if plan is None:
        return None
    if target.is_cpu and devices == target.devices:
        plan = _in_slices(plan)
    return _for_kernel_form(plan, p.kernel_form).replace(shards=split)


def _for_kernel_form(plan: Plan, form: KernelForm) -> Plan:
    """`plan` for a kernel stored in `form`, which is copied only where the plan cannot read it."""
    if form == USUAL:
        return plan
    lowering, task = LOWERINGS[plan.lowering], plan.task.replace(kernel_form=form)
    kinds = {rewrite.name for rewrite in plan.rewrites} - {"padding mode"}
    readable = not kinds and lowering.reads_kernel(plan.innermost.replace(kernel_form=form))
    # Mirroring starts from any form.
    if (readable or kinds == {"mirrored"}) and (direct := _with_rewrites(plan.lowering, task, ())):
        return direct
    return plan.replace(task=task, rewrites=(rewrites.reorder_kernel(task), *plan.rewrites))


def fits(plan: Plan) -> bool:
    """Whether a plan keeps the memory bound."""
    p = plan.task
    return not p.target.is_cpu or plan.copies <= budget(p.target, max(map(p.nbytes, ROLES[p.op])))


def _in_slices(whole: Plan) -> Plan:
    """The plan with the largest slices that fit. If none do, the one with the fewest copies."""
    tried, p = [whole], whole.task
    try_channels = LOWERINGS[whole.lowering].slices_channels and p.target.runs_in_turn
    for chain in slicing.slicings(p, try_channels and not p.packed):
        if fits(tried[-1]):
            break
        tried.append(_with_rewrites(whole.lowering, p, chain) or whole)
    return min(tried, key=lambda plan: plan.copies)


def _with_rewrites(name: str, task: Task, chain: tuple[rewrites.Rewrite, ...]) -> Plan | None:
    """The plan that starts with the slices in `chain`, and adds the rewrites that it needs."""
    lowering = LOWERINGS[name]
    p, simplifying = simplified(chain[-1].inner if chain else task, lowering)
    chain += simplifying
    if p.groups > 1 and lowering.one_group_at_a_time(p):
        chain += (slicing.groups_apart(p),)
        p = chain[-1].inner
    if p.op in PASSES and _mirrors(lowering, p):
        chain += (_mirror(name, p),)
        p = chain[-1].inner
    if p.op not in lowering.computes or lowering.refusal(p) or not lowering.available(p):
        return None
    call = lowering.onednn_call and lowering.onednn_call(p)
    usable = not call or (p.target.is_cpu and call in p.target.onednn)
    return Plan(task, name, lowering.schedule(p), chain) if usable else None


def _mirrors(lowering: Lowering, p: Task) -> bool:
    if p.op not in lowering.computes:
        return p.mirrored().op in lowering.computes
    # The mirrored kernel gradient branches on the data. Under `vmap` both branches would run.
    may_branch = p.op is not Op.KERNEL_GRAD or p.target.runs_in_turn
    return may_branch and p.geometry.unit_stride and lowering.mirrored(p)


def _mirror(name: str, p: Task) -> rewrites.Rewrite:
    if p.op is not Op.KERNEL_GRAD:
        return rewrites.mirror(p)
    return rewrites.mirror_kernel_grad(p, Plan(p, name, LOWERINGS[name].schedule(p)).run)
