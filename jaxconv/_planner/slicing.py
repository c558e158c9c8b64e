"""Rewrites that compute a task a slice at a time: of its batch, its channels or its groups."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.loops import materialize, read, repeat, write
from jaxconv._arrays.schedule import Counts
from jaxconv._planner.rewrites import Compute, Rewrite
from jaxconv._spec.problem import PASSES, ROLES, Op, Task
from jaxconv._spec.sizes import MIB


@dataclasses.dataclass(frozen=True)
class SliceBatch(Rewrite):
    """A loop over slices of the batch, so that whole-array copies are made of one slice only."""

    examples: int
    name = "batch slices"

    @property
    def blocks(self) -> Blocks:
        return Blocks.of_at_most(self.examples, (self.outer.batch,))

    @property
    def repeats(self) -> int:
        return self.blocks.count

    @property
    def copied(self) -> tuple[str, ...]:
        return tuple(role for role in ROLES[self.outer.op] if role != "kernel")

    @property
    def inner(self) -> Task:
        p = self.outer
        dtype = p.accumulator if p.op is Op.KERNEL_GRAD else p.dtype
        return p.replace(batch=self.blocks.size[0], dtype=dtype)

    def run(self, compute: Compute, *operands: Array) -> Array:
        p = self.outer

        def part(block: Block, role: str, a: Array) -> Array:
            if role == "kernel":
                return a
            a = materialize(lambda: block.read(a), p.target)
            return block.zero_repeats(a) if p.op is Op.KERNEL_GRAD else a

        def result(block: Block) -> Array:
            return compute(*(part(block, role, a) for role, a in zip(p.operand_roles, operands)))

        if p.op is Op.KERNEL_GRAD:
            return self.blocks.sum(result, p.result_shape, p.accumulator)
        return self.blocks.map(result, p.result_shape[1:], p.dtype)


@dataclasses.dataclass(frozen=True)
class SliceChannels(Rewrite):
    """A loop over equal parts of the groups, or of the channels if there is only one group."""

    parts: int
    name = "channel slices"

    @property
    def repeats(self) -> int:
        return self.parts

    @property
    def axes(self) -> dict[str, int]:
        """Which axis of each array is sliced. With one group, every slice meets all of `y`."""
        return (
            {"x": -1, "y": -1, "kernel": -1} if self.outer.groups > 1 else {"x": -1, "kernel": -2}
        )

    @property
    def copied(self) -> tuple[str, ...]:
        return tuple({*self.axes, self.outer.result_role})

    @property
    def counts(self) -> Counts:
        p = self.inner
        sizes = [(self.parts * p.elements(role), p.shape(role, ())[-1]) for role in self.copied]
        return {
            "sliced_element": sum(elements for elements, _ in sizes),
            # Each slice reads its rows afresh from an array that is larger than a core's cache.
            "sliced_uncached_row": sum(n // row for n, row in sizes if 4 * n > MIB),
        }

    @property
    def inner(self) -> Task:
        p = self.outer
        p = p.replace(channels=p.channels // self.parts)
        if p.groups > 1:
            return p.replace(groups=p.groups // self.parts, features=p.features // self.parts)
        return p.replace(dtype=p.accumulator) if p.op is Op.FORWARD else p

    def run(self, compute: Compute, *operands: Array) -> Array:
        p = self.inner

        def corner(role: str, number: Array) -> list:
            start: list = [0] * len(shape := p.shape(role, (p.batch,)))
            start[self.axes[role]] = number * shape[self.axes[role]]
            return start

        def part(role: str, a: Array, number: Array) -> Array:
            if role not in self.axes:
                return a
            size = p.shape(role, (p.batch,))
            return materialize(lambda: read(a, corner(role, number), size), p.target)

        def step(number: Array, result: Array) -> Array:
            box = compute(*(part(role, a, number) for role, a in zip(p.operand_roles, operands)))
            if p.result_role not in self.axes:
                return result + box
            return write(result, corner(p.result_role, number), box)

        return repeat(self.parts, step, jnp.zeros(self.outer.result_shape, p.dtype))


class LoopOverGroups(SliceChannels):
    """A grouped pass as a loop of ungrouped ones."""

    name = "group by group"


class GroupsSideBySide(SliceChannels):
    """A grouped pass as a batch of ungrouped ones, where a loop would cost launches."""

    name = "groups side by side"
    repeats = 1

    @property
    def copies(self) -> int:
        return self.parts * super().copies

    @property
    def inner(self) -> Task:
        target = self.outer.target
        lanes = target.lanes * self.parts
        return super().inner.replace(target=dataclasses.replace(target, lanes=lanes))

    def run(self, compute: Compute, *operands: Array) -> Array:
        by_group = (a.reshape(*a.shape[:-1], self.parts, -1) for a in operands)
        return jax.vmap(compute, -2, -2)(*by_group)


def slicings(p: Task, try_channels: bool) -> Iterator[tuple[Rewrite, ...]]:
    """The ways to slice a task, from the largest slices to the smallest.

    The batch is halved until one example is left. With a padding mode, that example's channels are
    sliced next, since every lowering needs a padded copy of it.
    """
    if try_channels:
        yield from _channel_slicings(p)
    chain: tuple[Rewrite, ...] = ()
    for halvings in range(1, p.known_batch.bit_length()):
        yield (chain := (SliceBatch(p, p.known_batch >> halvings),))
    if p.op in PASSES and p.geometry.extended() != p.geometry and p.target.runs_in_turn:
        for slices in _channel_slicings(chain[0].inner if chain else p):
            yield (*chain, *slices)


def _channel_slicings(p: Task) -> Iterator[tuple[Rewrite, ...]]:
    """Slices with fewer and fewer groups, and then with fewer and fewer channels of one group."""
    count = p.groups if p.groups > 1 else p.channels
    for parts in range(2, count + 1):
        if count % parts == 0:
            yield (SliceChannels(p, parts),)
    if p.groups > 1:
        apart = SliceChannels(p, p.groups)
        yield from ((apart, *slices) for slices in _channel_slicings(apart.inner))
