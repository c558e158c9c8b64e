"""Small groups (ResNeXt, image filters): each channel is broadcast over its group and added.

GEMMs this narrow spend their time on copying columns; this reads shifted slices in place.
"""

from jax import Array, lax

from jaxconv._blocks import Index, materialize, read, sum_terms, unravel
from jaxconv._lowerings import _partial_sums, _shared, im2col
from jaxconv._padding import pad_zeros
from jaxconv._problem import Op, Problem

_UNROLL = 8


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    g = p.geometry
    padded = materialize(lambda: _by_group(pad_zeros(x, list(zip(g.low, g.high))), p), p.on_cpu)
    weights = _by_group(kernel.reshape(-1, p.features), p).astype(p.accumulator)
    reach = [(n - 1) * s + 1 for n, s in zip(g.out, g.stride)]
    every_stride = (slice(None), *(slice(None, None, s) for s in g.stride))

    def term(number: Index) -> Array:
        *tap, channel = unravel(number, (*g.kernel, p.group_channels))
        start = [0, *(t * d for t, d in zip(tap, g.dilation)), 0, channel]
        pixels = read(padded, start, (p.batch, *reach, p.groups, 1))[every_stride]
        weight = lax.broadcast_to_rank(read(weights, [number], (1,)), pixels.ndim)
        return pixels.astype(p.accumulator) * weight

    return materialize(lambda: sum_terms(len(weights), term).astype(p.dtype), p.on_cpu)


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    if p.geometry.unit_stride:
        return forward(dy, _shared.mirrored_kernel(kernel, p), p.mirrored())
    return im2col.input_grad(dy, kernel, p)


def kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    def multiply(columns: Array, rows: Array) -> Array:
        return _by_group(columns, p)[..., None] * _by_group(rows, p)[..., None, :]

    total = _partial_sums.kernel_grad(x, dy, multiply, p)
    return total.reshape(-1, p.groups, p.group_channels, p.group_features).swapaxes(1, 2)


def _by_group(a: Array, p: Problem) -> Array:
    return a.reshape(*a.shape[:-1], p.groups, -1)


def schedule(p: Problem) -> _shared.Schedule:
    if p.op is Op.INPUT_GRAD and not p.geometry.unit_stride:
        return im2col.schedule(p)
    return _partial_sums.schedule(p)


def obstacle(p: Problem) -> str | None:
    if max(p.group_channels, p.group_features) > _UNROLL:
        return (
            f"it takes at most {_UNROLL} channels per group, but each group maps "
            f"{p.group_channels} to {p.group_features}"
        )
    return None
