"""A grouped pass as a loop of ungrouped ones.

A batched GEMM needs its columns, weights and result transposed, in every block. On CPU it is
cheaper to slice out one group's channels at a time.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxconv._blocks import Blocks, materialize, read, repeat, write
from jaxconv._lowerings._shared import Schedule
from jaxconv._problem import ROLES, Problem


def run(compute: Callable[[Problem, Array, Array], Array], p: Problem, a: Array, b: Array) -> Array:
    # Each of the three arrays has its groups side by side on its last axis.
    def corner(array: Array, group: Array) -> list:
        return [*[0] * (array.ndim - 1), group * (array.shape[-1] // p.groups)]

    def part(array: Array, group: Array) -> Array:
        size = (*array.shape[:-1], array.shape[-1] // p.groups)
        return materialize(lambda: read(array, corner(array, group), size), p.on_cpu)

    def step(group: Array, result: Array) -> Array:
        box = compute(_one_group(p), part(a, group), part(b, group))
        return write(result, corner(result, group), box)

    return repeat(p.groups, step, jnp.zeros(p.shape(ROLES[p.op][-1], (p.batch,)), p.dtype))


def schedule(schedule_of: Callable[[Problem], Schedule], p: Problem) -> Schedule:
    inner = schedule_of(_one_group(p))
    blocks = Blocks((p.groups, *inner.blocks.grid), (1, *inner.blocks.size))
    return dataclasses.replace(inner, blocks=blocks)


def _one_group(p: Problem) -> Problem:
    return p.replace(groups=1, channels=p.group_channels, features=p.group_features)
