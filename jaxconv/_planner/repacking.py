"""Rewrites that give a narrow layer the channels to fill a matrix unit, by adding zero weights.

A zero weight carries a NaN into a sum that does not cover it, so they are not always exact. The
kernel gradient is: there the added entries are results, which are dropped.
"""

import abc
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.loops import interleave
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._planner.rewrites import Compute, Rewrite
from jaxconv._spec.axis import Axis
from jaxconv._spec.problem import Op, Task
from jaxconv._spec.sizes import ceil_div

_CHANNELS = 32  # As many as a matrix unit needs.


class Repack(Rewrite):
    """Each array changes its form, by a linear map whose transpose takes a result back."""

    @property
    @abc.abstractmethod
    def applies(self) -> bool: ...

    @abc.abstractmethod
    def pack(self, role: str, a: Array) -> Array: ...

    @abc.abstractmethod
    def unpack(self, role: str, a: Array) -> Array: ...

    @property
    def exact(self) -> bool:
        return self.outer.op is Op.KERNEL_GRAD

    def run(self, compute: Compute, *operands: Array) -> Array:
        p = self.outer
        packed = (a if r == "y" else self.pack(r, a) for r, a in zip(p.operand_roles, operands))
        result = compute(*packed)
        return result if p.result_role == "y" else self.unpack(p.result_role, result)


class SpaceToDepth(Repack):
    """A stem at stride 1: the pixels within one stride become channels, in `x` and the kernel."""

    name = "space to depth"
    copied = ("x", "kernel")

    @property
    def applies(self) -> bool:
        p, g = self.outer, self.outer.geometry
        plain = p.groups == max(g.dilation + g.inflation) == 1 and not g.unit_stride
        overlap = g.kernel != g.stride and all(a.kernel >= a.stride for a in g.axes)
        return plain and overlap and p.channels < 8

    @property
    def exact(self) -> bool:
        return super().exact or not any(a.kernel % a.stride for a in self.outer.geometry.axes)

    @property
    def inner(self) -> Task:
        def in_cells(a: Axis) -> Axis:
            kernel = ceil_div(a.kernel, a.stride)
            return Axis(a.out + kernel - 1, kernel)

        p, g = self.outer, self.outer.geometry
        return p.replace(geometry=g.map(in_cells), channels=p.channels * math.prod(g.stride))

    def pack(self, role: str, a: Array) -> Array:
        g, packed = self.outer.geometry, self.inner.shape(role, (self.outer.batch,))
        a = pad_zeros(a if role == "x" else a[None], self._margins(role))
        a = a.reshape(*interleave((a.shape[0], *self._cells(role)), g.stride), -1)
        last = a.ndim - 1
        return a.transpose(0, *range(1, last, 2), *range(2, last, 2), last).reshape(packed)

    def unpack(self, role: str, a: Array) -> Array:
        g, cells = self.outer.geometry, self._cells(role)
        a = a.reshape(self.outer.batch if role == "x" else 1, *cells, *g.stride, -1)
        a = a.transpose(*interleave(range(g.rank + 1), range(g.rank + 1, a.ndim - 1)), a.ndim - 1)
        a = a.reshape(a.shape[0], *np.multiply(cells, g.stride), -1)
        return crop(a, self._margins(role))

    def _cells(self, role: str) -> tuple[int, ...]:
        return self.inner.geometry.size if role == "x" else self.inner.geometry.kernel

    def _margins(self, role: str) -> list[tuple[int, int]]:
        """The padding that makes whole cells."""
        axes = zip(self.outer.geometry.axes, self._cells(role))
        if role == "x":
            return [(a.low, n * a.stride - a.size - a.low) for a, n in axes]
        return [(0, n * a.stride - a.kernel) for a, n in axes]


class MergeGroups(Repack):
    """Neighbouring small groups as one, whose kernel is block-diagonal."""

    name = "merged groups"
    copied = ("kernel",)

    @property
    def count(self) -> int:
        """How many groups become one."""
        p = self.outer
        most = _CHANNELS // max(p.group_channels, p.group_features)
        return max((n for n in range(1, most + 1) if p.groups % n == 0), default=1)

    @property
    def applies(self) -> bool:
        return self.outer.group_channels > 1 and self.count > 1

    @property
    def inner(self) -> Task:
        return self.outer.replace(groups=self.outer.groups // self.count)

    def pack(self, role: str, a: Array) -> Array:
        if role == "x":
            return a
        p = self.outer
        blocks = a.reshape(p.geometry.taps, 1, p.group_channels, -1, self.count, p.group_features)
        return self._diagonal(blocks).reshape(self.inner.shape(role, ()))

    def unpack(self, role: str, a: Array) -> Array:
        if role == "x":
            return a
        p, n = self.outer, self.count
        blocks = a.reshape(p.geometry.taps, n, p.group_channels, -1, n, p.group_features)
        return self._diagonal(blocks).sum(1, a.dtype)

    def _diagonal(self, blocks: Array) -> Array:
        """Keeps the blocks whose channels and features are of one group."""
        own = lax.expand_dims(jnp.eye(self.count, dtype=bool), (0, 2, 3, 5))
        return jnp.where(own, blocks, jnp.zeros((), blocks.dtype))
