"""The one sampler: values between pixels, and their gradients, for a block of samples.

An image is one row of channels per pixel. A sample is a weighted sum of the rows at its corners.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import padding
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import kept, take_rows
from jaxconv._arrays.loops import materialize, positions, write
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._ops.programs import either
from jaxconv._primitive import narrow
from jaxconv._spec import Axis, Target, dtypes

FAR = 2**30  # Outside any image, and within int32.

store = functools.partial(write, differentiable=True)


def in_blocks(blocks: Blocks, compute: Any, channels: int, dtype: np.dtype) -> Array:
    """`Blocks.map` in a form that JAX can differentiate, and that then saves no block's corners."""

    @jax.checkpoint
    def box(start: Sequence[Array]) -> Array:
        return compute(Block(start, blocks.size)).astype(dtype).reshape(*blocks.size, channels)

    def stored(view: Any) -> Array:
        y = view(jnp.zeros((*blocks.grid, channels), dtype))
        return from_bits(blocks.fold(lambda b, y: store(y, b.start, view(box(b.start))), y), dtype)

    # Bits have no derivative. But an old JAX would copy all of a bfloat16 result for each block.
    y = stored(lambda a: a)
    return either(stored(as_bits), y) if dtypes.is_narrow_float(dtype) else y


class Sampler(NamedTuple):
    """Along each of the `axes`, a sample lies at an integer base plus a shift.

    So a large image costs a small shift no precision. Any shift after those is a factor.
    """

    rows: Array  # A pixel has one for each of `groups`, and each example's pixels are in order.
    axes: Sequence[Axis]
    groups: int
    sides: int  # How many pixels a sample reads along each axis: 1, 2, or 4 for a cubic.
    dtype: np.dtype  # of the samples
    target: Target

    def corners(self, first: Array, bases: Sequence[Any], shifts: Sequence[Array]) -> Array:
        """The rows to read, as `(corners, samples)`, in images that start at the row `first`.

        A corner outside its image is -1. The rounded shifts are stored first, since a CPU converts
        one float at a time, and would then not vectorise the rest.
        """
        rank, shape = len(self.axes), shifts[0].shape

        def whole(base: Any, shift: Array) -> Array:
            return base + jnp.floor(jnp.clip(shift, -FAR, FAR)).astype(np.int32)

        def rows(*flat: Array) -> Array:
            *wholes, start = (a.reshape(*[1] * rank, -1) for a in flat)
            row, inside = jnp.zeros((), np.int32), jnp.ones((), bool)
            for axis, (a, at) in enumerate(zip(self.axes, wholes)):
                steps = positions((self.sides,) * (rank + 1), axis) - (self.sides - 1) // 2
                at, exists = padding.source(a, at + steps)
                row, inside = row * a.size + at, inside & exists
            return jnp.where(inside, start + row * self.groups, -1)

        pairs = zip(bases, lax.stop_gradient(shifts))
        wholes = (materialize(functools.partial(whole, b), self.target, a) for b, a in pairs)
        found = materialize(rows, self.target, *wholes, jnp.broadcast_to(first, shape))
        return found.reshape(self.sides**rank, -1)

    def read(self, corners: Array, shifts: Sequence[Array]) -> Array:
        def samples(corners: Array, *weights: Array) -> Array:
            return functools.reduce(lax.add, map(_scaled, map(self._pixels, corners), weights))

        return materialize(samples, self.target, corners, *self._weights(*shifts))

    def pull_back(self, block: Block, corners: Array, shifts: Any, dy: Array, dx: Array) -> Any:
        """`dx` plus the gradient from the samples of a block, and the gradient of each shift.

        All corners add into one image, where JAX would make one for each.
        """
        weights, to_shifts = jax.vjp(self._weights, *shifts)
        dy = dy.reshape(-1, dx.shape[1])
        products = [jnp.real(self._pixels(corner) * dy) for corner in corners]
        # As one reduction, the products are fused with their gathers. Apart, each would be stored.
        zeros = [np.zeros((), a.dtype) for a in products]
        sums = lax.reduce(products, zeros, lambda a, b: list(map(lax.add, a, b)), [1])
        counted = block.zero_repeats(jnp.ones(shifts[0].shape, bool)).ravel()
        for corner, weight in zip(corners, weights):
            at = dx.at[jnp.where(counted, corner, -1)]
            dx = at.add(_scaled(dy, weight), mode="drop", wrap_negative_indices=False)
        return dx, list(to_shifts([a.astype(weights[0].dtype) for a in sums]))

    def _weights(self, *shifts: Array) -> list[Array]:
        def shares(shift: Array) -> Sequence[Array]:
            shift = jnp.clip(shift, -FAR, FAR)
            t = shift - lax.stop_gradient(jnp.floor(shift))
            if self.sides < 4:
                return (1 - t, t)[: self.sides]
            near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]  # Keys's, with a = -0.75.
            return -0.75 * t * (1 - t) ** 2, *near, -0.75 * (1 - t) * t**2

        flat, rank = [a.ravel() for a in shifts], len(self.axes)
        factors = itertools.product(*map(shares, flat[:rank]), *zip(flat[rank:]))
        return [functools.reduce(operator.mul, each) for each in factors]

    def _pixels(self, corner: Array) -> Array:
        take = narrow.reader(lambda a: functools.partial(take_rows, a), self.rows, by_bits=True)
        return kept(take(jnp.maximum(corner, 0)).astype(self.dtype), corner >= 0)


def _scaled(pixels: Array, weight: Array) -> Array:
    return pixels * weight[:, None].astype(pixels.dtype)
