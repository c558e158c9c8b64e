"""Each rewrite turns a task into another, and computes the first by means of the second."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import padding
from jaxconv._arrays.blocks import Block, Blocks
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
    copied = ("x",)

    @property
    def inner(self) -> Task:
        p = self.outer
        dtype = p.accumulator if p.result_role == "x" else p.dtype
        return p.replace(geometry=p.geometry.extended(), dtype=dtype)

    def run(self, compute: Compute, *operands: Array) -> Array:
        g = self.outer.geometry
        if self.outer.result_role == "x":
            return padding.extend_transpose(compute(*operands), g)
        return compute(padding.extend(operands[0], g), *operands[1:])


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

        def summand(block: Block) -> Array:
            return compute(*(block.zero_repeats(block.read(a)) for a in operands))

        def box(block: Block) -> Array:
            return compute(block.read(operands[0]), *operands[1:])

        if p.op is Op.KERNEL_GRAD:
            return self.blocks.sum(summand, p.result_shape, p.accumulator)
        return self.blocks.map(box, p.result_shape[1:], p.dtype)


class LoopOverGroups(Rewrite):
    """A grouped pass as a loop of ungrouped ones."""

    name = "group by group"

    @property
    def repeats(self) -> int:
        return self.outer.groups

    @property
    def inner(self) -> Task:
        p = self.outer
        return p.replace(groups=1, channels=p.group_channels, features=p.group_features)

    def run(self, compute: Compute, *operands: Array) -> Array:
        p = self.outer

        # Each of the three arrays has its groups side by side on its last axis.
        def corner(a: Array, group: Array) -> list:
            return [*[0] * (a.ndim - 1), group * (a.shape[-1] // p.groups)]

        def part(a: Array, group: Array) -> Array:
            size = (*a.shape[:-1], a.shape[-1] // p.groups)
            return materialize(lambda: read(a, corner(a, group), size), p.target)

        def step(group: Array, result: Array) -> Array:
            box = compute(*(part(a, group) for a in operands))
            return write(result, corner(result, group), box)

        return repeat(p.groups, step, jnp.zeros(p.result_shape, p.dtype))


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
