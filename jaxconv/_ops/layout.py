"""The user's axis order to channels last, and back."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._ops.options import choice
from jaxconv._spec import Geometry, KernelForm, Op, Problem, Shape

_NO_CHANNELS = (
    " For arrays with no channel axes, call jaxconv.compat.signal.correlate(x, kernel, 'valid')."
)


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

    def join(self, batch: Shape, size: Shape, channels: int) -> Shape:
        """The inverse of `split`."""
        return (*batch, channels, *size) if self.channels_first else (*batch, *size, channels)

    def first_spatial_axis(self, ndim: int) -> int:
        return ndim - self.rank - (not self.channels_first)

    def split_kernel(self, shape: Shape) -> tuple[Shape, int, int]:
        """The spatial shape, channels per group and features of a kernel."""
        if len(shape) < 3 or 0 in (shape[2:] if self.channels_first else shape[:-2]):
            axes = "(O, C/groups, *K)" if self.channels_first else "(*K, C/groups, O)"
            raise ValueError(
                f"kernel must have shape {axes} with at least one spatial axis, none of them "
                f"empty, got {shape}." + (_NO_CHANNELS if len(shape) < 3 else "")
            )
        if self.channels_first:
            return shape[2:], shape[1], shape[0]
        return shape[:-2], shape[-2], shape[-1]

    def with_kernel_form(self, p: Problem) -> Problem:
        """`p` for a kernel that is passed on as the user stores it."""
        return p.replace(kernel_form=KernelForm("OCK")) if self.channels_first else p

    def inward(self, role: str, a: Array) -> Array:
        if not self.channels_first:
            return a
        if role == "kernel":
            return jnp.moveaxis(a, (0, 1), (-1, -2))
        return jnp.moveaxis(a, -self.rank - 1, -1)

    def outward(self, a: Array) -> Array:
        return jnp.moveaxis(a, -1, -self.rank - 1) if self.channels_first else a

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

    def patch_problem(self, op: Op, g: Geometry, channels: int, dtype: np.dtype) -> Problem:
        """With channels first, each channel counts as an example, so that nothing is transposed."""
        channels = 1 if self.channels_first else channels
        return Problem(op, g, channels, dtype, dtype, taps_first=self.channels_first)

    def planes_inward(self, a: Array) -> Array:
        return a[..., None] if self.channels_first else a

    def planes_outward(self, a: Array) -> Array:
        return a[..., 0] if self.channels_first else a

    def flatten_columns(self, columns: Array) -> Array:
        """Merges the tap and channel axes."""
        stop = columns.ndim - (self.rank if self.channels_first else 0)
        return lax.collapse(columns, stop - self.rank - 1, stop)

    def unflatten_columns(self, columns: Array, kernel: Shape) -> Array:
        axis = columns.ndim - 1 - (self.rank if self.channels_first else 0)
        channels = columns.shape[axis] // math.prod(kernel)
        parts = (channels, *kernel) if self.channels_first else (*kernel, channels)
        return columns.reshape(*columns.shape[:axis], *parts, *columns.shape[axis + 1 :])
