"""An array with no batch or channel axes, as padded images of one channel."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import padding
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.loops import materialize, read
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._primitive import windowed
from jaxconv._primitive.leading_axes import Mapped
from jaxconv._primitive.operation import gathered
from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.target import Target
from jaxconv.compat._slices import by_examples


def on_images(f: Callable[..., Array], x: Array, g: Geometry, fill: Any, *shared: Array) -> Array:
    """`f(images, windows, *shared)`, where `g` covers all axes of `x` and the images are padded.

    Axes before the first wide one are the batch. Those after the last join it, so that the
    innermost loop is long. Its taps then lie that many elements apart.
    """
    if x.size == 0:
        return x
    if x.ndim == 0:
        return on_images(f, x[None], Geometry((Axis(1, 1),)), fill, *shared)[0]
    wide = [i for i, a in enumerate(g.axes) if a.kernel > 1] or [x.ndim - 1]
    first, last, row = wide[0], wide[-1], math.prod(x.shape[wide[-1] + 1 :])
    a, outer = g.axes[last], g.axes[first:last]
    merged = Axis(a.size * row, a.kernel, 1, row, a.low * row, a.high * row, a.mode)
    windows = Geometry((*outer, merged)).check()

    def compute(x: Array, fill: Array, *shared: Array) -> Array:
        images = padding.padded(x, Geometry((*outer, a)), fill, x.ndim - g.rank + first)
        images = lax.collapse(images, last - g.rank)[..., None]
        return f(images, windows, *shared)[..., 0].reshape(x.shape)

    x = gathered(x, range(first, x.ndim))
    return by_examples(compute, first, x, jnp.asarray(fill, x.dtype), *shared)


def without_padding(g: Geometry) -> Geometry:
    """The same windows over images that hold their padding."""
    return g.map(lambda a: Axis(a.padded, a.kernel, 1, a.dilation))


def in_blocks(compute: Any, images: Array, g: Geometry, dtype: Any, *shared: Array) -> Array:
    """`compute(box, windows, block, target, *shared)` for each block, with no derivative.

    `box` is the part of the images under the block, and `windows` lie in it with no padding.
    Whatever `compute` holds then stays in cache, though its type may be wider than the image's.
    """
    mapped = Mapped((True, *[False] * len(shared)), (True,))
    cell = windowed.Cell((*g.out, 1), dtype)
    f = windowed.Windowed("filtering", _Blockwise(compute, g, dtype), mapped, (cell,), g.reach)
    return windowed.run(f, images.ndim - g.rank - 1, *lax.stop_gradient((images, *shared)))[0]


@dataclasses.dataclass(frozen=True)
class _Blockwise:
    compute: Any
    g: Geometry
    dtype: np.dtype

    def __call__(self, target: Target, images: Array, *shared: Array) -> list[Array]:
        g, most = self.g, target.workspace[0] // 16 // target.copies_per_device
        blocks = Blocks.of_at_most(most, (images.shape[0], *g.out))
        *outer, row = blocks.size
        # A row that the cores cannot share equally would not be vectorised.
        blocks = Blocks(blocks.grid, (*outer, min(row + -row % 960, g.out[-1])))
        size = g.footprint(blocks.size[1:])
        inner = Geometry(tuple(Axis(n, a.kernel, 1, a.dilation) for n, a in zip(size, g.axes)))

        def result(block: Block) -> Array:
            box = from_bits(read(as_bits(images), block.start, (outer[0], *size)), images.dtype)
            return materialize(lambda: self.compute(box, inner, block, target, *shared), target)

        with jax.enable_x64(True):
            return [blocks.map(result, (1,), self.dtype)]
