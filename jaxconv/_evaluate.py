"""Layer 1: a problem computed by ordinary JAX operations, around the lowerings."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxconv import _gather, _lowerings, _padding, _plan
from jaxconv._blocks import Block
from jaxconv._problem import PASSES, ROLES, Op, Problem


def evaluator(p: Problem) -> Callable[..., Array]:
    """Plans `p`, and returns the function that computes it on operands with one batch axis."""
    if p.empty:
        return lambda *operands: jnp.zeros(p.shape(ROLES[p.op][-1], (p.batch,)), p.dtype)
    g = p.geometry
    inner = p.replace(geometry=g.extended())
    folds = ROLES[p.op][-1] == "x" and inner.geometry.size != g.size
    if folds:
        inner = inner.replace(dtype=p.accumulator)
    name = _plan.choose(inner) if p.op in PASSES else None

    def evaluate(first: Array, *rest: Array) -> Array:
        if ROLES[p.op][0] == "x":
            first = _padding.extend(first, g)
        result = _lowerings.run(name, inner, first, *rest) if name else _patches(inner, first)
        return (_padding.extend_transpose(result, g) if folds else result).astype(p.dtype)

    return evaluate


def _patches(p: Problem, a: Array) -> Array:
    g = p.geometry
    if p.op is Op.IM2COL:
        return _gather.gather_windows(a, g, Block([0] * (g.rank + 1), (p.batch, *g.out)))
    columns = a.reshape(p.batch, *g.out, g.taps, p.channels)
    return _gather.overlap_add(columns, g, g.low, g.size, p.accumulator)
