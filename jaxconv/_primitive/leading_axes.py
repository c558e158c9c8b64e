"""Runs a function of one batch axis on arrays that have several, or that `vmap` has mapped."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxconv._arrays.slices import Along, Cut, Function
from jaxconv._planner.shards import rest
from jaxconv._spec import Axis, Shape, Target, is_symbolic


class Mapped(NamedTuple):
    """Which arrays have a leading axis. Other operands are shared, and other results are summed."""

    operands: tuple[Any, ...]
    results: tuple[Any, ...]


def over_axis(f: Function, mapped: Mapped, target: Target) -> Function:
    """`f` over one more leading axis: in a loop where possible, since `vmap` slows its gathers."""

    def one(*arrays: Array) -> list[Array]:
        results = f(*(a[0] if m else a for a, m in zip(arrays, mapped.operands)))
        return [a[None] if m else a for a, m in zip(results, mapped.results)]

    def compute(*arrays: Array) -> Sequence[Array]:
        length = next(a.shape[0] for a, m in zip(arrays, mapped.operands) if m)
        if target.runs_in_turn and not is_symbolic(length) and length:
            operands, results = (tuple(Along(0) if m else None for m in each) for each in mapped)
            cut = Cut(Axis(length, 1), operands, results, skipped=length - 1)
            return cut.around(one, target)(*arrays)
        stacked = jax.vmap(f, [0 if m else None for m in mapped.operands])(*arrays)
        return [a if m else a.sum(0, a.dtype) for a, m in zip(stacked, mapped.results)]

    return compute


def over_shards(
    f: Function, mapped: Mapped, batch: Shape, shards: Shape, target: Target
) -> Function:
    """`f`, which takes one batch axis, on arrays with the axes `batch`, split into `shards`."""
    n, local = len(shards), rest(batch, shards)

    def split(a: Array) -> Array:
        cell = a.shape[len(batch) :]
        if shards:
            a = a.reshape(*(size for pair in zip(shards, local) for size in pair), *cell)
            a = jnp.moveaxis(a, range(0, 2 * n, 2), range(n))
        return a.reshape(*shards, math.prod(local), *cell)

    def join(a: Array) -> Array:
        cell = a.shape[n + 1 :]
        a = jnp.moveaxis(a.reshape((*shards, *local, *cell)), range(n), range(0, 2 * n, 2))
        return a.reshape((*batch, *cell))

    for _ in shards:
        f = over_axis(f, mapped, target)

    def compute(*arrays: Array) -> list[Array]:
        results = f(*(split(a) if m else a for a, m in zip(arrays, mapped.operands)))
        return [join(a) if m else a for a, m in zip(results, mapped.results)]

    return compute
