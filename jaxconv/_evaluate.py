"""Layer 1: a problem computed by ordinary JAX operations, around the lowerings."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxconv import _gather, _lowerings, _padding, _plan, _planar
from jaxconv._blocks import Blocks, materialize
from jaxconv._problem import PASSES, ROLES, Op, Problem


def uses_xla(p: Problem) -> bool:
    return p.op in PASSES and not p.empty and _plan.choose(zero_padded(p)) == "xla"


def zero_padded(p: Problem) -> Problem:
    """What a lowering sees. Other padding is added before it, or summed back after it."""
    g = p.geometry.extended()
    summed_after = ROLES[p.op][-1] == "x" and g.size != p.geometry.size
    return p.replace(geometry=g, dtype=p.accumulator if summed_after else p.dtype)


def evaluator(p: Problem) -> Callable[..., Array]:
    """Plans `p`, and returns the function that computes it on operands with one batch axis."""
    if p.empty:
        return lambda *operands: jnp.zeros(p.shape(ROLES[p.op][-1], (p.batch,)), p.dtype)
    g, inner = p.geometry, zero_padded(p)
    if p.op in PASSES:
        compute = functools.partial(_lowerings.run, _plan.choose(inner), inner)
    else:
        compute = functools.partial(_im2col if p.op is Op.IM2COL else _col2im, inner)

    def evaluate(first: Array, *rest: Array) -> Array:
        if ROLES[p.op][0] == "x":
            first = _padding.extend(first, g)
        result = compute(first, *rest).reshape(inner.shape(ROLES[p.op][-1], (p.batch,)))
        return (_padding.extend_transpose(result, g) if ROLES[p.op][-1] == "x" else result).astype(
            p.dtype
        )

    return evaluate


def _im2col(p: Problem, x: Array) -> Array:
    g = p.geometry
    if p.taps_first and not _planar.obstacle(g):
        planes = _padding.pad_zeros(x[..., 0], _planar.margins(g))
        return _planar.unfold(planes, g, p.on_cpu)
    gather = _gather.window_reader(x, g, p.on_cpu)
    columns = materialize(lambda: gather(Blocks.whole((p.batch, *g.out))[0]), p.on_cpu)
    return columns.reshape(p.batch, -1, g.taps).swapaxes(1, 2) if p.taps_first else columns


def _col2im(p: Problem, columns: Array) -> Array:
    g = p.geometry
    if p.taps_first and not _planar.obstacle(g):
        columns = columns.reshape(p.batch, *g.kernel, 1, *g.out)
        planes = _planar.fold(columns, g, p.accumulator, p.on_cpu)
        return _padding.crop(planes, _planar.margins(g), 2)
    if p.taps_first:
        columns = columns.reshape(p.batch, g.taps, -1).swapaxes(1, 2)
    rows = columns.reshape(p.batch, *g.out, g.taps, p.channels)
    return materialize(lambda: _gather.overlap_add(rows, g, g.low, g.size, p.accumulator), p.on_cpu)
