"""Rewrites that compute a task a slice at a time: of its batch, its channels or its image."""

import dataclasses
from collections.abc import Iterator

import jax
from jax import Array

from jaxconv._arrays.schedule import Counts
from jaxconv._arrays.slices import Along, Cut
from jaxconv._planner.rewrites import Compute, Rewrite
from jaxconv._spec import ROLES, Axis, Geometry, Task


def _cut(p: Task, axis: int) -> Cut:
    """Along the batch, a spatial axis, or for -1 the groups, or else a lone group's channels."""
    places = {"x": Along(axis, True), "y": Along(axis), "columns": Along(axis)}
    if axis == 0:
        windows, places["changes"] = Axis(p.known_batch, 1), Along(0)
    elif axis > 0:
        windows = p.geometry.axes[axis - 1]
        places["columns"] = Along(axis + p.geometry.rank * p.taps_first)
    elif p.groups > 1:
        windows, places["kernel"] = Axis(p.groups, 1), Along(-1)
    else:  # Every slice of the channels meets all of `y`.
        windows, places["kernel"] = Axis(p.channels, 1), Along(-2)
        del places["y"]
    return Cut(windows, tuple(map(places.get, p.operand_roles)), (places.get(p.result_role),))


def _slices(p: Task, axis: int, size: int) -> Rewrite:
    """A loop over slices of at most `size`, so that whole-array copies are made of one slice."""
    cut = _cut(p, axis).of_at_most(size)
    inner, n = p if cut.results[0] else p.as_summand(), cut.piece.size
    if axis == 0:
        name, inner = "batch", inner.replace(batch=n)
    elif axis > 0:
        axes = (*p.geometry.axes[: axis - 1], cut.piece, *p.geometry.axes[axis:])
        name, inner = "image", inner.replace(geometry=Geometry(axes))
    else:
        if p.groups > 1:
            inner, n = inner.replace(groups=n, features=n * p.group_features), n * p.group_channels
        name, inner = "channel", inner.replace(channels=n)
    copied = [*(role for role, cuts in zip(ROLES[p.op][:-1], cut.operands) if cuts), p.result_role]
    # Only slices of channels cost enough to change a choice.
    counts: Counts = {"sliced_element": (axis < 0) * cut.count * sum(map(inner.elements, copied))}

    def run(compute: Compute, *operands: Array) -> Array:
        return cut.around(lambda *a: [compute(*a)], p.target)(*operands)[0]

    copies = sum(map(inner.nbytes, copied))
    return Rewrite(f"{name} slices", p, inner, run, copies, counts, cut.count)


def groups_apart(p: Task) -> Rewrite:
    """A grouped pass as ungrouped ones: in a loop, or as a batch where a loop costs launches."""
    loop = dataclasses.replace(_slices(p, -1, 1), name="group by group")
    if p.target.is_cpu:
        return loop

    def run(compute: Compute, *operands: Array) -> Array:
        by_group = (a.reshape(*a.shape[:-1], p.groups, -1) for a in operands)
        return jax.vmap(compute, -2, -2)(*by_group)

    target = dataclasses.replace(p.target, lanes=p.target.lanes * p.groups)
    inner, copies = loop.inner.replace(target=target), p.groups * loop.copies
    return Rewrite("groups side by side", p, inner, run, copies, loop.counts)


def slicings(p: Task, try_channels: bool) -> Iterator[tuple[Rewrite, ...]]:
    """The ways to slice a task, from the largest slices to the smallest.

    The batch is halved until one example is left. With a padding mode, that example's channels and
    then its image are halved too, since every lowering needs a padded copy of it.
    """
    if try_channels:
        yield from _halvings(p, [-1, -1])
    padded = p.geometry.extended() != p.geometry and p.target.runs_in_turn
    yield from _halvings(p, [0, -1, -1, *range(1, p.geometry.rank + 1)] if padded else [0])


def _halvings(p: Task, axes: list[int]) -> Iterator[tuple[Rewrite, ...]]:
    chain: tuple[Rewrite, ...] = ()
    for axis in axes:
        outer, task = chain, chain[-1].inner if chain else p
        whole = _cut(task, axis)
        for halvings in range(1, whole.size.bit_length()):
            if whole.size >> halvings >= 3 * whole.halo:
                yield (chain := (*outer, _slices(task, axis, whole.size >> halvings)))
