"""Each rewrite turns a task into another, and computes the first by means of the second."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import padding
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import numbered_taps, reads_image
from jaxconv._arrays.gemm import mirrored_kernel
from jaxconv._arrays.loops import materialize, read, repeat, write
from jaxconv._spec.problem import ROLES, Op, Task

Compute = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class Rewrite(abc.ABC):
    outer: Task
    name: ClassVar[str]

    @property
    @abc.abstractmethod
    def inner(self) -> Task: ...

    @abc.abstractmethod
    def run(self, compute: Compute, *operands: Array) -> Array:
        """The result of `outer`, given the function that computes `inner`."""

    @property
    def exact(self) -> bool:
        return True

    @property
    def repeats(self) -> int:
        """How often `inner` is computed."""
        return 1

    @property
    def copied(self) -> tuple[str, ...]:
        """The arrays of `inner` that take memory of their own."""
        return ROLES[self.inner.op]

    @property
    def copies(self) -> int:
        return sum(map(self.inner.nbytes, self.copied))


class Extend(Rewrite):
    """Padding other than zeros is added before the lowering, or summed back after it."""

    name = "padding mode"

    @property
    def copies(self) -> int:
        """Each axis is extended from a copy that the one before made. XLA joins 16 bits as 32."""
        p, axes = self.inner, zip(self.inner.geometry.axes, self.outer.geometry.axes)
        size = max(p.nbytes("x"), 4 * p.elements("x"))
        return size * min(sum(after != before for after, before in axes), 2)

    @property
    def inner(self) -> Task:
        p = self.outer.replace(geometry=self.outer.geometry.extended())
        return p.as_summand() if p.result_role == "x" else p

    def run(self, compute: Compute, *operands: Array) -> Array:
        g = self.outer.geometry
        if self.outer.result_role == "x":
            return padding.extend_transpose(compute(*operands), g)
        return compute(padding.extend(operands[0], g), *operands[1:])


class SkipPadding(Rewrite):
    """A lowering may multiply a weight by zero padding, which turns an infinite one into a NaN.

    So the rare kernel that is not finite takes a slow loop, which drops those products.
    """

    name = "padding skipped"
    copied = ()

    @property
    def inner(self) -> Task:
        return self.outer.replace(skips_padding=False)

    def run(self, compute: Compute, *operands: Array) -> Array:
        p, (x, kernel) = self.outer, operands
        g = p.geometry

        def add(tap: Array, y: Array) -> Array:
            pixels = numbered_taps(x, g)(tap).reshape(p.batch, *g.out, p.groups, -1)
            weights = kernel.reshape(g.taps, -1, p.groups, p.group_features)[tap].swapaxes(0, 1)
            pixels, weights = pixels.astype(y.dtype)[..., None], weights.astype(y.dtype)
            products = (pixels * lax.broadcast_to_rank(weights, pixels.ndim)).sum(-2)
            return jnp.where(reads_image(g, tap), y + products.reshape(y.shape), y)

        def tap_by_tap() -> Array:
            return repeat(g.taps, add, jnp.zeros(p.result_shape, p.accumulator)).astype(p.dtype)

        return lax.cond(jnp.isfinite(kernel).all(), lambda: compute(x, kernel), tap_by_tap)


class DropTaps(Rewrite):
    """Taps that read only padding are left out, as under a dilation wider than the image."""

    name = "live taps"
    copied = ("kernel",)

    @property
    def inner(self) -> Task:
        return self.outer.replace(
            geometry=self.outer.geometry.map(lambda a: a.with_taps(a.live_taps))
        )

    def run(self, compute: Compute, *operands: Array) -> Array:
        dead = [(a.live_taps.start, a.kernel - a.live_taps.stop) for a in self.outer.geometry.axes]
        if self.outer.op is Op.KERNEL_GRAD:
            return padding.pad_zeros(compute(*operands), dead, 0)
        return compute(operands[0], padding.crop(operands[1], dead, 0))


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

        def part(block: Block, a: Array) -> Array:
            return materialize(lambda: block.read(a), p.target)

        def summand(block: Block) -> Array:
            return compute(*(block.zero_repeats(part(block, a)) for a in operands))

        def box(block: Block) -> Array:
            return compute(part(block, operands[0]), *operands[1:])

        if p.op is Op.KERNEL_GRAD:
            return self.blocks.sum(summand, p.result_shape, p.accumulator)
        return self.blocks.map(box, p.result_shape[1:], p.dtype)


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
        """Which axis of each array is sliced. All the channels of one group share its `y`."""
        return (
            {"x": -1, "y": -1, "kernel": -1} if self.outer.groups > 1 else {"x": -1, "kernel": -2}
        )

    @property
    def copied(self) -> tuple[str, ...]:
        return tuple({*self.axes, self.outer.result_role})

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


class Mirror(Rewrite):
    """At stride 1, the forward pass and the input gradient are each other's mirror image."""

    name = "mirrored"
    copied = ("kernel",)

    @property
    def inner(self) -> Task:
        return self.outer.mirrored()

    def run(self, compute: Compute, *operands: Array) -> Array:
        return compute(operands[0], mirrored_kernel(operands[1], self.outer))


@dataclasses.dataclass(frozen=True)
class MirrorKernelGrad(Mirror):
    """From windows of `dy`. Every tap then meets every pixel, with a zero if it does not read it.

    That spreads a NaN or an infinity. So the rare call that has one starts again without them, and
    takes the taps that do read them from `direct`. The other taps keep their bits.
    """

    direct: Compute = dataclasses.field(compare=False)
    name = "mirrored if finite"

    @property
    def copies(self) -> int:
        return self.outer.nbytes("x") + 3 * self.outer.nbytes("kernel")

    def run(self, compute: Compute, *operands: Array) -> Array:
        x, dy = operands

        def mirrored(x: Array) -> Array:
            return mirrored_kernel(compute(dy, x), self.inner)

        def again() -> Array:
            direct = self.direct(x, dy)
            finite = jnp.where(jnp.isfinite(x), x, jnp.zeros((), x.dtype))
            return jnp.where(jnp.isfinite(direct), mirrored(finite), direct)

        grad = mirrored(x)
        return lax.cond(jnp.isfinite(grad).all(), lambda: grad, again)
