"""One input channel per group: a sum over taps of shifted products, with no GEMM."""

import jax.numpy as jnp
from jax import Array

from jaxconv._blocks import Block, Index, positions, read, sum_terms, unravel
from jaxconv._gather import (
    gather_windows,
    sum_over_windows,
    take_pixels,
    take_rows,
    tap_coordinates,
)
from jaxconv._lowerings import _shared
from jaxconv._problem import Op, Problem


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    g = p.geometry
    weights = kernel.reshape(g.taps, p.features).astype(p.accumulator)

    def compute(block: Block) -> Array:
        example, *windows = (positions(block.size, axis) + i for axis, i in enumerate(block.start))

        def term(tap: Index) -> Array:
            coordinates, inside = tap_coordinates(g, windows, unravel(tap, g.kernel))
            pixels = take_pixels(x, [example, *coordinates], inside).astype(p.accumulator)
            weight = read(weights, [tap], (1,)).reshape(*[1] * (g.rank + 1), -1)
            return jnp.repeat(pixels, p.group_features, -1) * weight

        return sum_terms(g.taps, term)

    return schedule(p).blocks.map(compute, (p.features,), p.dtype)


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    g = p.geometry
    weights = kernel.reshape(g.taps, p.features).astype(p.accumulator)

    def compute(block: Block) -> Array:
        example, *pixels = (positions(block.size, axis) + i for axis, i in enumerate(block.start))

        def term(window: list[Array], tap: Index, covered: Array) -> Array:
            values = take_pixels(dy, [example, *window], covered).astype(p.accumulator)
            return values * take_rows(weights, jnp.where(covered, tap, 0))

        total = sum_over_windows(g, g.out, [at + lo for at, lo in zip(pixels, g.low)], term)
        return total.reshape(*block.size, p.channels, -1).sum(-1, dtype=p.accumulator)

    return schedule(p).blocks.map(compute, (p.channels,), p.dtype)


def kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    g = p.geometry

    def part(block: Block) -> Array:
        columns = block.fresh(gather_windows(x, g, block)).reshape(-1, g.taps, p.channels, 1)
        rows = block.fresh(block.read(dy)).reshape(-1, 1, p.channels, p.group_features)
        return (columns.astype(p.accumulator) * rows.astype(p.accumulator)).sum(0, p.accumulator)

    shape = (g.taps, p.channels, p.group_features)
    return schedule(p).blocks.sum(part, shape, p.accumulator).reshape(p.shape("kernel", ()))


def schedule(p: Problem) -> _shared.Schedule:
    g, row = p.geometry, p.features * p.accumulator.itemsize
    if p.op is Op.KERNEL_GRAD:
        return _shared.fit(p, g.out, row * g.taps)
    return _shared.fit(p, g.size if p.op is Op.INPUT_GRAD else g.out, row)


def obstacle(p: Problem) -> str | None:
    if p.group_channels != 1:
        return f"it needs one channel per group, but {p.channels} channels are in {p.groups} groups"
    return None
