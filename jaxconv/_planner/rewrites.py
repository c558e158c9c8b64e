"""Each rewrite turns a task into another, and computes the first by means of the second."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import kernels, padding
from jaxconv._arrays.blocks import Block
from jaxconv._arrays.gather import gather_windows
from jaxconv._arrays.loops import branch, materialize
from jaxconv._arrays.schedule import Counts, fit, wide_bytes, workspace
from jaxconv._spec.kernel_form import USUAL
from jaxconv._spec.problem import ROLES, Op, Task

Compute = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class Rewrite(abc.ABC):
    """Computes the task `outer` by means of the task `inner`."""

    outer: Task
    name: ClassVar[str]  # What `explain` calls it.

    @property
    @abc.abstractmethod
    def inner(self) -> Task: ...

    @abc.abstractmethod
    def run(self, compute: Compute, *operands: Array) -> Array:
        """The result of `outer`, given the function that computes `inner`."""

    @property
    def counts(self) -> Counts:
        """The work that it adds. A rewrite that every lowering needs changes no choice."""
        return {}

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


class ReorderKernel(Rewrite):
    """The kernel is copied into the usual form, or its gradient out of it."""

    name = "kernel reordered"

    @property
    def inner(self) -> Task:
        return self.outer.replace(kernel_form=USUAL)

    @property
    def counts(self) -> Counts:
        return {"mirrored_weight": kernels.moved_weights(self.outer)}

    @property
    def copied(self) -> tuple[str, ...]:
        return ("kernel",) if kernels.moved_weights(self.outer) else ()

    def run(self, compute: Compute, *operands: Array) -> Array:
        rank, form = self.outer.geometry.rank, self.outer.kernel_form
        if self.outer.op is Op.KERNEL_GRAD:
            return kernels.converted(compute(*operands), rank, USUAL, form)
        return compute(operands[0], kernels.converted(operands[1], rank, form), *operands[2:])


class Extend(Rewrite):
    """Padding other than zeros is added before the lowering, or summed back after it."""

    name = "padding mode"

    @property
    def copies(self) -> int:
        """Each axis makes a copy, of which two live at once. XLA joins 16-bit floats as float32."""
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
    """Keeps an infinite weight from meeting zero padding, with which it would make a NaN.

    The rare kernel that is not finite takes a slow loop, which leaves those products out.
    """

    name = "padding skipped"
    copied = ()

    @property
    def inner(self) -> Task:
        return self.outer.replace(skips_padding=False)

    def run(self, compute: Compute, *operands: Array) -> Array:
        p, g = self.outer, self.outer.geometry

        def slowly(x: Array, kernel: Array) -> Array:
            weights = kernel.reshape(g.taps, -1, p.groups, p.group_features).swapaxes(1, 2)
            ones = jnp.ones((p.batch, *g.size, 1), bool)

            def sums(block: Block) -> Array:
                columns = materialize(lambda: gather_windows(x, g, block), p.target)
                columns = columns.reshape(-1, g.taps, p.groups, p.group_channels, 1)
                inside = gather_windows(ones, g, block).reshape(-1, g.taps, 1, 1, 1)
                products = columns.astype(p.accumulator) * weights[None].astype(p.accumulator)
                return jnp.where(inside, products, 0).sum((1, 3))

            return fit(p, g.out, wide_bytes(p, "kernel"), workspace(p)).blocks.map(
                sums, (p.features,), p.dtype
            )

        return branch(jnp.isfinite(operands[1]).all(), compute, slowly, p.target, *operands)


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
        return compute(operands[0], padding.crop(operands[1], dead, 0), *operands[2:])


class Mirror(Rewrite):
    """At stride 1, the forward pass and the input gradient are each other's mirror image."""

    name = "mirrored"

    @property
    def inner(self) -> Task:
        return self.outer.mirrored()

    @property
    def counts(self) -> Counts:
        return {"mirrored_weight": kernels.mirrored_weights(self.outer)}

    @property
    def copied(self) -> tuple[str, ...]:
        return ("kernel",) if kernels.mirrored_weights(self.outer) else ()

    def run(self, compute: Compute, *operands: Array) -> Array:
        return compute(operands[0], kernels.mirrored(operands[1], self.outer))


@dataclasses.dataclass(frozen=True)
class MirrorKernelGrad(Mirror):
    """The kernel gradient from windows of `dy`, where it usually comes from windows of `x`.

    Each tap then meets every pixel of `x`, and multiplies by zero those that it does not read. That
    would spread a NaN or an infinity. So if the result is not finite, it is computed again with
    such pixels zeroed, and the taps that really read one come from `direct`, the unmirrored pass.
    """

    direct: Compute = dataclasses.field(compare=False)
    name = "mirrored if finite"

    @property
    def copies(self) -> int:
        return wide_bytes(self.outer, "x") + 3 * self.outer.nbytes("kernel")

    def run(self, compute: Compute, *operands: Array) -> Array:
        x, dy = operands

        def mirrored(x: Array) -> Array:
            return kernels.mirrored(compute(dy, x), self.inner)

        def again() -> Array:
            direct = self.direct(x, dy)
            finite = jnp.where(jnp.isfinite(x), x, jnp.zeros((), x.dtype))
            return jnp.where(jnp.isfinite(direct), mirrored(finite), direct)

        grad = mirrored(x)
        return lax.cond(jnp.isfinite(grad).all(), lambda: grad, again)
