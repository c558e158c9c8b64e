"""col2im onto few channels (stems, RGB outputs), from columns stored tap by tap.

Columns are `(channels * taps, positions)`, so every sum runs over a long row of positions. A pass
with no col2im gains nothing by that, and runs as in `im2col`.
"""

import jax.numpy as jnp
from jax import Array

from jaxconv import _planar
from jaxconv._blocks import Block, Blocks, read, write
from jaxconv._lowerings import _shared, im2col
from jaxconv._padding import crop
from jaxconv._problem import Op, Problem

Margins = list[tuple[int, int]]

kernel_grad = im2col.kernel_grad


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    if _shared.mirrors(p):
        return input_grad(x, _shared.mirrored_kernel(kernel, p), p.mirrored())
    return im2col.forward(x, kernel, p)


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    g, blocks = p.geometry, schedule(p).blocks
    weights = kernel.reshape(-1, p.channels, p.features).swapaxes(0, 1).reshape(-1, p.features)
    once, per_block = _margins(p, blocks)

    def add(block: Block, image: Array) -> Array:
        columns = _shared.einsum("ko,mo->km", weights, block.read(dy).reshape(-1, p.features), p)
        columns = block.fresh(columns.reshape(p.channels, *g.kernel, *block.size), g.rank + 1)
        part = crop(_planar.fold(columns, g, p.accumulator, p.on_cpu), per_block, 2)
        start = [0, *(i * s for i, s in zip(block.start, (1, *g.stride)))]
        return write(image, start, read(image, start, part.shape) + part)

    size = [n + lo + hi for n, (lo, hi) in zip(g.size, once)]
    # Transposed once, after the loop. Inside it, XLA would transpose the whole image per block.
    planes = blocks.fold(add, jnp.zeros((p.channels, p.batch, *size), p.accumulator))
    return jnp.moveaxis(crop(planes, once, 2), 0, -1)


def _margins(p: Problem, blocks: Blocks) -> tuple[Margins, Margins]:
    """The padding of the axes that blocks split, cropped once, and of the rest, per block."""
    axes = list(zip(_planar.margins(p.geometry), blocks.counts[1:]))
    return [m if n > 1 else (0, 0) for m, n in axes], [(0, 0) if n > 1 else m for m, n in axes]


def as_input_grad(p: Problem) -> Problem | None:
    """The input gradient that computes `p`, if one does. Only that has a col2im."""
    if p.op is Op.FORWARD and _shared.mirrors(p):
        return p.mirrored()
    return p if p.op is Op.INPUT_GRAD else None


def schedule(p: Problem) -> _shared.Schedule:
    gradient = as_input_grad(p)
    return _shared.column_schedule(gradient) if gradient else im2col.schedule(p)


def obstacle(p: Problem) -> str | None:
    return _planar.obstacle(p.geometry)
