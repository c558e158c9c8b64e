"""Runs a function of one batch axis on arrays that have several, or that `vmap` has mapped."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays.slices import Function
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._planner.shards import rest
from jaxconv._spec.sizes import Shape
from jaxconv._spec.target import Target


class Mapped(NamedTuple):
    """Which arrays have a leading axis. Other operands are shared, and other results are summed."""

    operands: tuple[Any, ...]
    results: tuple[Any, ...]


def over_axis(f: Function, mapped: Mapped, target: Target) -> Function:
    """`f` over one more leading axis: in a loop where possible, since `vmap` slows its gathers."""

    def side_by_side(*arrays: Array) -> list[Array]:
        results = jax.vmap(f, [0 if m else None for m in mapped.operands])(*arrays)
        return [a if m else a.sum(0, a.dtype) for a, m in zip(results, mapped.results)]

    def in_turn(*arrays: Array) -> list[Array]:
        types: dict[int, Any] = {}

        def compute(slices: list[Any]) -> Sequence[Array]:
            return f(*(a if s is None else from_bits(s, a.dtype) for a, s in zip(arrays, slices)))

        def step(totals: dict[int, Array], slices: list[Any]) -> Any:
            parts = dict(enumerate(compute(slices)))
            totals = {i: total + parts.pop(i) for i, total in totals.items()}
            types.update((i, part.dtype) for i, part in parts.items())
            return totals, jax.tree.map(as_bits, parts)

        stacks = [as_bits(a) if m else None for a, m in zip(arrays, mapped.operands)]
        totals = {}
        if not all(mapped.results):
            like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), stacks)
            results = zip(jax.eval_shape(compute, like), mapped.results)
            totals = {i: jnp.zeros_like(a) for i, (a, m) in enumerate(results) if not m}
        totals, stacked = lax.scan(step, totals, stacks)
        stacked = jax.tree.map(from_bits, stacked, types)
        return [(totals | stacked)[i] for i in range(len(mapped.results))]

    return in_turn if target.runs_in_turn else side_by_side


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
