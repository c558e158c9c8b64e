"""The user's axis order to channels last, and back."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._geometry import Geometry, Shape
from jaxconv._options import choice


@dataclasses.dataclass(frozen=True)
class Layout:
    channels_first: bool
    rank: int

    @classmethod
    def parse(cls, layout: Any, rank: int) -> "Layout":
        name = choice("layout", layout, ("channels_last", "channels_first"))
        return cls(name == "channels_first", rank)

    def split(self, name: str, shape: Shape) -> tuple[Shape, Shape, int]:
        """The batch shape, spatial shape and channel count of an image."""
        n = len(shape) - self.rank - 1
        if n < 0:
            raise ValueError(
                f"{name} needs {self.rank} spatial axes and a channel axis, after any batch axes, "
                f"but has shape {shape}."
            )
        if self.channels_first:
            return shape[:n], shape[n + 1 :], shape[n]
        return shape[:n], shape[n:-1], shape[-1]

    def split_kernel(self, shape: Shape) -> tuple[Shape, int, int]:
        """The spatial shape, channels per group and features of a kernel."""
        if len(shape) < 3 or 0 in (shape[2:] if self.channels_first else shape[:-2]):
            axes = "(O, C/groups, *K)" if self.channels_first else "(*K, C/groups, O)"
            raise ValueError(
                f"kernel must have shape {axes} with at least one spatial axis, none of them "
                f"empty, got {shape}."
            )
        if self.channels_first:
            return shape[2:], shape[1], shape[0]
        return shape[:-2], shape[-2], shape[-1]

    def inward(self, role: str, a: Array) -> Array:
        if not self.channels_first:
            return a
        if role == "kernel":
            return jnp.moveaxis(a, (0, 1), (-1, -2))
        return jnp.moveaxis(a, -self.rank - 1, -1)

    def outward(self, role: str, a: Array) -> Array:
        if not self.channels_first:
            return a
        if role == "kernel":
            return jnp.moveaxis(a, (-1, -2), (0, 1))
        return jnp.moveaxis(a, -1, -self.rank - 1)

    def column_channels(self, shape: Shape, g: Geometry, flatten: bool) -> int:
        """The channel count of columns of `shape`, checked against the windows of `g`."""
        taps = () if flatten else g.kernel
        n = len(shape) - self.rank - len(taps) - 1
        if n < 0:
            raise ValueError(
                f"cols needs at least {len(shape) - n} axes for kernel_size={g.kernel} and "
                f"flatten={flatten}, but has shape {shape}."
            )
        if self.channels_first:
            depth, kernel, out = shape[n], shape[n + 1 : -self.rank], shape[-self.rank :]
        else:
            depth, kernel, out = shape[-1], shape[n + self.rank : -1], shape[n : n + self.rank]
        if out != g.out:
            raise ValueError(
                f"cols has a {'x'.join(map(str, out))} grid of windows, but "
                f"{'x'.join(map(str, g.out))} were expected for output_shape={g.size}."
            )
        if kernel != taps:
            raise ValueError(f"cols has tap axes {kernel}, but kernel_size={g.kernel}.")
        if flatten and depth % g.taps:
            raise ValueError(
                f"cols has columns of length {depth}, which must be a multiple of the {g.taps} "
                f"taps of kernel_size={g.kernel}."
            )
        return depth // g.taps if flatten else depth

    def columns_outward(self, columns: Array, flatten: bool) -> Array:
        """From `(*batch, *out, *K, C)` to the user's form."""
        n = columns.ndim - 2 * self.rank - 1
        start = n if self.channels_first else n + self.rank
        if self.channels_first:
            columns = jnp.moveaxis(columns, self._column_axes, range(n, start + self.rank + 1))
        if not flatten:
            return columns
        shape, stop = columns.shape, start + self.rank + 1
        return columns.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])

    def columns_inward(self, columns: Array, kernel: Shape, flatten: bool) -> Array:
        """The inverse of `columns_outward`."""
        if flatten:
            axis = columns.ndim - 1 - (self.rank if self.channels_first else 0)
            channels = columns.shape[axis] // math.prod(kernel)
            parts = (channels, *kernel) if self.channels_first else (*kernel, channels)
            columns = columns.reshape(*columns.shape[:axis], *parts, *columns.shape[axis + 1 :])
        if not self.channels_first:
            return columns
        return jnp.moveaxis(columns, range(-2 * self.rank - 1, -self.rank), self._column_axes)

    @property
    def _column_axes(self) -> Shape:
        """The channel axis and then the tap axes of channels-last columns."""
        return (-1, *range(-self.rank - 1, -1))
