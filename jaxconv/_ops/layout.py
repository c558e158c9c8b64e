"""The user's axis order to channels last, and back."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._ops.options import choice
from jaxconv._spec import KernelForm, Problem, Shape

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

    def planes_inward(self, a: Array) -> Array:
        """With channels first, each channel counts as an example, so that nothing is transposed."""
        return a[..., None] if self.channels_first else a

    def planes_outward(self, a: Array) -> Array:
        return a[..., 0] if self.channels_first else a
