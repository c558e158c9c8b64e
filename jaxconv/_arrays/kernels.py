"""Copies of a kernel in another form."""

import jax.numpy as jnp
from jax import Array

from jaxconv._spec import MIRRORED, USUAL, KernelForm, Problem, Task


def converted(kernel: Array, rank: int, source: KernelForm, target: KernelForm = USUAL) -> Array:
    """`kernel`, which may have leading axes, in the form `target`."""
    lead, stored = kernel.ndim - rank - 2, source.axes(rank)
    if source.flipped != target.flipped:
        kernel = jnp.flip(kernel, [lead + stored.index(axis) for axis in range(rank)])
    return kernel.transpose(*range(lead), *(lead + stored.index(i) for i in target.axes(rank)))


def moved_weights(p: Task, target: KernelForm = USUAL) -> int:
    """How many elements `converted` copies. It copies none to move an axis of size 1."""
    sizes = {"K": p.geometry.taps, "C": p.group_channels, "O": p.features}
    before, after = ([c for c in form.order if sizes[c] > 1] for form in (p.kernel_form, target))
    flips = p.kernel_form.flipped != target.flipped and sizes["K"] > 1
    return p.elements("kernel") * (flips or before != after)


def mirrored(kernel: Array, p: Problem) -> Array:
    """The kernel of `p.mirrored()`: taps reversed, channels and features exchanged."""
    g = p.geometry
    if p.groups == 1:
        return converted(kernel, g.rank, p.kernel_form, MIRRORED)
    kernel = converted(kernel, g.rank, p.kernel_form, KernelForm(flipped=True))
    taps = kernel.reshape(-1, p.group_channels, p.groups, p.group_features)
    return taps.transpose(0, 3, 2, 1).reshape(*g.kernel, p.group_features, p.channels)


def mirrored_weights(p: Task) -> int:
    """How many elements `mirrored` copies."""
    return moved_weights(p, MIRRORED) if p.groups == 1 else p.elements("kernel")
