"""`vmap` over one operand of a pass, as more channels, so that the other is never repeated.

Each operand shares one channel axis with the result. The mapped axis joins that axis inside each
group, and is taken out of the result again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import kernels
from jaxconv._spec import USUAL, Problem


def into_channels(
    bind: Callable[..., Array], p: Problem, operands: Sequence[Array], dims: Sequence[Any]
) -> tuple[Array, int]:
    """The result, and where its mapped axis is."""
    index = 0 if dims[1] is None else 1
    role, mapped = p.operand_roles[index], operands[index]
    count = mapped.shape[dims[index]]
    side = "channels" if "x" in (role, p.result_role) else "features"
    width = getattr(p, side) // p.groups

    def place(role: str) -> tuple[int, int]:
        """The axis that grows, and the number of groups along it."""
        return (-2, 1) if (role, side) == ("kernel", "channels") else (-1, p.groups)

    def split(a: Array, axis: int, sizes: Sequence[int]) -> Array:
        return a.reshape(*a.shape[:axis], *sizes, *a.shape[a.ndim + axis + 1 :])

    axis, groups = place(role)
    a, rank, form = jnp.moveaxis(mapped, dims[index], 0), p.geometry.rank, p.kernel_form
    a = split(kernels.converted(a, rank, form) if role == "kernel" else a, axis, (groups, width))
    a = jnp.moveaxis(a, 0, axis - 1)
    a = lax.collapse(a, a.ndim + axis - 2, a.ndim + axis + 1)
    wider = p.replace(kernel_form=USUAL, **{side: count * getattr(p, side)})
    result = bind(wider, *operands[:index], a, *operands[index + 1 :])
    axis, groups = place(p.result_role)
    result = split(result, axis, (groups, count, width))
    # The mapped axis stays next to the channels, so that with one group nothing is transposed.
    result = result.swapaxes(axis - 2, axis - 1)
    result = lax.collapse(result, result.ndim + axis - 1, result.ndim + axis + 1)
    place_of_mapped = result.ndim + axis - 1
    if p.result_role == "kernel" and form != USUAL:
        return kernels.converted(jnp.moveaxis(result, place_of_mapped, 0), rank, USUAL, form), 0
    return result, place_of_mapped
