"""Rewrites that compute a task a slice at a time: of its batch, its channels or its image."""

import dataclasses
from collections.abc import Iterator

import jax
from jax import Array

from jaxconv._arrays.schedule import Counts
from jaxconv._arrays.slices import Along, Cut
from jaxconv._planner.rewrites import Compute, Rewrite
from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import ROLES, Task
from jaxconv._spec.sizes import MIB


@dataclasses.dataclass(frozen=True)
class Slices(Rewrite):
    """A loop over the slices of `cut`, so that copies of whole arrays are made of one slice."""

    cut: Cut
    piece: Task
    label: str

    @classmethod
    def of(cls, p: Task, axis: int, size: int, name: str | None = None) -> "Slices":
        """Along the batch, a spatial axis, or for -1 the groups. A lone group's channels count."""
        g, rank = p.geometry, p.geometry.rank
        places = {"x": Along(axis, True), "y": Along(axis), "columns": Along(axis)}
        if axis == 0:
            windows, places["changes"] = Axis(p.batch, 1), Along(0)
        elif axis > 0:
            windows, places["columns"] = g.axes[axis - 1], Along(axis + rank * p.taps_first)
        elif p.groups > 1:
            windows, places["kernel"] = Axis(p.groups, 1), Along(-1)
        else:  # Every slice of the channels meets all of `y`.
            windows, places["kernel"] = Axis(p.channels, 1), Along(-2)
            del places["y"]
        cut = Cut(windows, tuple(map(places.get, p.operand_roles)), (places.get(p.result_role),))
        cut, piece = cut.of_at_most(size), p if cut.results[0] else p.as_summand()
        n = cut.piece.size
        if axis == 0:
            return cls(p, cut, piece.replace(batch=n), "batch slices")
        if axis > 0:
            axes = (*g.axes[: axis - 1], cut.piece, *g.axes[axis:])
            return cls(p, cut, piece.replace(geometry=Geometry(axes)), "image slices")
        if p.groups > 1:
            piece, n = piece.replace(groups=n, features=n * p.group_features), n * p.group_channels
        return cls(p, cut, piece.replace(channels=n), name or "channel slices")

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.label

    @property
    def inner(self) -> Task:
        return self.piece

    @property
    def repeats(self) -> int:
        return self.cut.count

    @property
    def copied(self) -> tuple[str, ...]:
        p = self.outer
        sliced = (role for role, along in zip(ROLES[p.op][:-1], self.cut.operands) if along)
        return (*sliced, p.result_role)

    @property
    def counts(self) -> Counts:
        """Only slices of channels cost enough to change a choice."""
        if self.piece.channels == self.outer.channels:
            return {}
        p, parts = self.piece, self.cut.count
        sizes = [(parts * p.elements(role), p.shape(role, ())[-1]) for role in self.copied]
        return {
            "sliced_element": sum(elements for elements, _ in sizes),
            # Each slice reads its rows afresh from an array that is larger than a core's cache.
            "sliced_uncached_row": sum(n // row for n, row in sizes if 4 * n > MIB),
        }

    def run(self, compute: Compute, *operands: Array) -> Array:
        return self.cut.around(lambda *a: [compute(*a)], self.outer.target)(*operands)[0]


class GroupsSideBySide(Slices):
    """A grouped pass as a batch of ungrouped ones, where a loop would cost launches."""

    repeats = 1

    @property
    def copies(self) -> int:
        return self.outer.groups * super().copies

    @property
    def inner(self) -> Task:
        target = self.outer.target
        lanes = target.lanes * self.outer.groups
        return self.piece.replace(target=dataclasses.replace(target, lanes=lanes))

    def run(self, compute: Compute, *operands: Array) -> Array:
        by_group = (a.reshape(*a.shape[:-1], self.outer.groups, -1) for a in operands)
        return jax.vmap(compute, -2, -2)(*by_group)


def groups_apart(p: Task) -> Slices:
    """A grouped pass as ungrouped ones."""
    if p.target.is_cpu:
        return Slices.of(p, -1, 1, "group by group")
    return GroupsSideBySide.of(p, -1, 1, "groups side by side")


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
    chain: tuple[Slices, ...] = ()
    for axis in axes[p.known_batch == 1 and axes[0] == 0 :]:
        outer, task = chain, chain[-1].inner if chain else p
        whole = Slices.of(task, axis, 2**62).cut
        for halvings in range(1, whole.size.bit_length()):
            if whole.size >> halvings >= 3 * whole.halo:
                yield (chain := (*outer, Slices.of(task, axis, whole.size >> halvings)))
