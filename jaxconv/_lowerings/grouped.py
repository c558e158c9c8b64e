"""Small groups (ResNeXt, image filters): each channel is broadcast over its group and added.

GEMMs this narrow spend their time on copying columns; this reads shifted slices in place.
"""

from jax import Array, lax

from jaxconv._arrays import partial_sums
from jaxconv._arrays.blocks import Blocks
from jaxconv._arrays.loops import (
    UNROLL,
    Index,
    materialize,
    read,
    sum_terms,
    unravel,
)
from jaxconv._arrays.padding import pad_zeros
from jaxconv._arrays.schedule import Schedule, padded_bytes, running_total_bytes
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec.problem import Op, Problem, Task

_WIDEST = 8


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g = p.geometry
    padded = materialize(lambda: _by_group(pad_zeros(x, g.padding), p), p.target)
    weights = _by_group(kernel.reshape(-1, p.features), p).astype(p.accumulator)
    reach = [(n - 1) * s + 1 for n, s in zip(g.out, g.stride)]

    def term(number: Index) -> Array:
        *tap, channel = unravel(number, (*g.kernel, p.group_channels))
        start = [0, *(t * d for t, d in zip(tap, g.dilation)), 0, channel]
        pixels = read(padded, start, (p.batch, *reach, p.groups, 1))
        pixels = lax.slice(pixels, (0,) * pixels.ndim, pixels.shape, (1, *g.stride, 1, 1))
        weight = lax.broadcast_to_rank(read(weights, [number], (1,)), pixels.ndim)
        return pixels.astype(p.accumulator) * weight

    return materialize(lambda: sum_terms(len(weights), term).astype(p.dtype), p.target)


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    def multiply(columns: Array, rows: Array) -> Array:
        return _by_group(columns, p)[..., None] * _by_group(rows, p)[..., None, :]

    total = partial_sums.kernel_grad(x, dy, multiply, p, blocks)
    return total.reshape(-1, p.groups, p.group_channels, p.group_features).swapaxes(1, 2)


def _by_group(a: Array, p: Problem) -> Array:
    return a.reshape(*a.shape[:-1], p.groups, -1)


def _schedule(p: Task) -> Schedule:
    if p.op is Op.KERNEL_GRAD:
        return partial_sums.schedule(p)
    total = running_total_bytes(p, p.geometry.taps * p.group_channels > UNROLL)
    return Schedule.at_once(p, (padded_bytes(p) or p.nbytes("x")) + total)


def _obstacle(p: Problem) -> str | None:
    if max(p.group_channels, p.group_features) > _WIDEST:
        return (
            f"it takes at most {_WIDEST} channels per group, but each group maps "
            f"{p.group_channels} to {p.group_features}"
        )
    return None


LOWERING = Lowering({Op.FORWARD: forward, Op.KERNEL_GRAD: kernel_grad}, _schedule, _obstacle)
