"""A pool as a chain of smaller pools, one for each axis, so that it costs the sum of its sides.

Values can take the axes in any order. They take the first axis first, so that the stage with the
longest rows shrinks the image for the others. Winners must take the last axis first: the first
maximum of a window is the first maximum of the first row that holds one.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.loops import CHUNK, UNROLL, VECTOR, positions, read, write
from jaxconv._arrays.means import divided
from jaxconv._arrays.padding import extend, extend_transpose
from jaxconv._arrays.workarounds import as_bits, from_bits, library_is_right
from jaxconv._ops.pool import taps
from jaxconv._primitive.leading_axes import Mapped, in_slices
from jaxconv._spec import dtypes
from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import MIB
from jaxconv._spec.target import Target

# In units of one tap on a long row: storing an element of a stage's result, and a tap whose stride
# breaks up a short row.
_STORED, _SCATTERED = 6, 4


@dataclasses.dataclass(frozen=True)
class Pool:
    """The programs of a pool over images `(N, *size, C)`.

    The derivative of a maximum is a sum in which only each window's winning tap counts. So
    `collect` and `spread` serve both kinds of pool.
    """

    windows: Geometry
    divisor: int = 1
    # If given, a sum is also divided by how many taps of these windows do not read zero padding.
    counted: Geometry | None = None
    keeps_batch_axes: ClassVar[bool] = False  # As in `Windowed`.

    def maximum(self, target: Target, _: Array, x: Array) -> list[Array]:
        """The values of `collect(x, x)`, without the search for winners."""
        stages = self._stages(target, x, lax.max)

        def compute(x: Array) -> Array:
            x = extend(x, self.windows)
            for stage in stages:
                x = _on_long_rows(taps.maximum, stage, target, x)
            return x

        return self._in_slices(compute, stages, target, x)

    def collect(self, target: Target, *arrays: Array) -> list[Array]:
        """From `(dx,)`, each window's sum, divided. From `(x, dx)`, `dx` at each maximum of `x`."""
        stages = self._stages(target, arrays[0], lax.add, for_winners=len(arrays) > 1)

        def compute(*arrays: Array) -> Array:
            dtype = dtypes.floating(arrays[-1].dtype)
            dx = extend(arrays[-1].astype(dtype), self.windows)
            for stage, won in self._winners(stages, target, *arrays[:-1]):
                dx = _on_long_rows(taps.collect, stage, target, dx, won)
            return self._divided(dx).astype(dtype)

        return self._in_slices(compute, stages, target, *arrays)

    def spread(self, target: Target, *arrays: Array) -> list[Array]:
        """The transpose of `collect`. It takes `(dy,)` or `(x, dy)`."""
        stages = self._stages(target, arrays[0], lax.add, for_winners=len(arrays) > 1)

        def compute(*arrays: Array) -> Array:
            dy = self._divided(arrays[-1].astype(dtypes.widened(arrays[-1].dtype)))
            for stage, won in reversed(self._winners(stages, target, *arrays[:-1])):
                dy = _on_long_rows(taps.spread, stage, target, dy, won)
            return extend_transpose(dy, self.windows).astype(arrays[-1].dtype)

        return self._in_slices(compute, stages, target, *arrays)

    def locate(self, target: Target, x: Array) -> list[Array]:
        """The row-major number of the pixel that holds each maximum. Padding must be zeros."""
        stages = self._stages(target, x, lax.add, for_winners=True)

        def compute(x: Array) -> Array:
            pixel = lax.iota(np.int32, self.windows.pixels).reshape(1, *self.windows.size, 1)
            found = jnp.broadcast_to(pixel, x.shape)
            for stage, won in self._winners(stages, target, x):
                found = _on_long_rows(taps.collect, stage, target, found, won)
            return found

        return self._in_slices(compute, stages, target, x)

    def _stages(
        self, target: Target, images: Array, op: Any, for_winners: bool = False
    ) -> list[Geometry]:
        """The pools to run in turn, after any padding mode. A small window needs only one."""
        g = self.windows.extended().map(lambda a: a.with_taps(a.live_taps or range(1)))
        if not target.is_cpu and all(a.out == 1 or a.stride >= a.span for a in g.axes):
            # Windows that share no pixel save no work in stages, which would only add kernels.
            return [g.map(lambda a: a.fitted().replace(stride=a.span) if a.out == 1 else a)]
        stages, size = [], list(g.size)
        for axis, a in list(enumerate(g.axes))[:: -1 if for_winners else 1]:
            if not a.plain:
                axes = (a if i == axis else Axis(n, 1) for i, n in enumerate(size))
                stages.append(Geometry(tuple(axes)))
                size[axis] = a.out

        def cost(stage: Geometry) -> int:
            scattered = images.shape[-1] < VECTOR and stage.stride[-1] > 1 and stage.taps > CHUNK
            return stage.windows * (stage.taps * (_SCATTERED if scattered else 1) + _STORED)

        if not stages or (g.windows == 1 and not for_winners and library_is_right(op)):
            return [g]  # XLA's library is fastest on a global pool.
        return stages if g.taps > UNROLL or sum(map(cost, stages)) < cost(g) else [g]

    def _winners(self, stages: list[Geometry], target: Target, x: Any = None) -> list[Any]:
        """Each stage, paired with its winning taps, or with None if there is no `x`."""
        if x is None:
            return [(stage, None) for stage in stages]
        inputs = [extend(x, self.windows)]
        for stage in stages[:-1]:
            inputs.append(_on_long_rows(taps.maximum, stage, target, inputs[-1]))
        return [(g, _on_long_rows(taps.winners, g, target, a)) for g, a in zip(stages, inputs)]

    def _divided(self, sums: Array) -> Array:
        if self.counted is None:
            return sums if self.divisor == 1 else divided(sums, self.divisor)
        counts = []
        for axis, a in enumerate(self.counted.extended().axes, 1):
            start = positions(sums.shape, axis) * a.stride - a.low
            first, stop = (jnp.clip(-((start - i) // a.dilation), 0, a.kernel) for i in (0, a.size))
            counts.append(stop - first)
        return divided(sums, jnp.maximum(functools.reduce(operator.mul, counts), 1))

    def _in_slices(self, f: Any, stages: list[Geometry], target: Target, *arrays: Array) -> Any:
        """`f` on a few examples at a time, or on a few channels, if its temporaries are large."""
        g, channels, dtype = self.windows, arrays[0].shape[-1], arrays[0].dtype
        copies = dtype.itemsize < 4 or g.extended() != g or (channels < VECTOR and 1 in g.stride)
        # One channel's largest temporary: a stage's result, or a widened or padded image.
        sizes = [*(s.windows for s in stages[:-1]), *(s.reach * copies for s in stages)]
        held = max(sizes) * max(dtype.itemsize, 4)
        room = max(12 * MIB, g.pixels * channels * dtype.itemsize // 8)
        most = room // held if held and target.runs_in_turn else channels

        def by_channels(*arrays: Array) -> list[Array]:
            def step(block: Block, result: Array) -> Array:
                start = [*[0] * (g.rank + 1), *block.start]
                parts = (read(as_bits(a), start, (*a.shape[:-1], *block.size)) for a in arrays)
                return write(result, start, f(*(from_bits(a, dtype) for a in parts)))

            if most >= channels:
                return [f(*arrays)]
            zeros = jnp.zeros_like(jax.eval_shape(f, *arrays))
            return [Blocks.of_at_most(most, (channels,)).fold(step, zeros)]

        mapped = Mapped((True,) * len(arrays), (True,))
        return in_slices(by_channels, mapped, held * channels, target)(*arrays)


def _on_long_rows(f: Callable[..., Array], g: Geometry, target: Target, *arrays: Any) -> Array:
    """`f(*arrays, g, target)`, reshaped so that a CPU's innermost loop is as long as it can be.

    Axes without a window at the end join the channels. At stride 1, a few channels then join the
    last axis, on which the taps lie that many elements apart.
    """
    axes, (n, *_, channels) = list(g.axes), arrays[0].shape
    row = channels
    while target.runs_in_turn and len(axes) > 1 and axes[-1].plain:
        row *= axes.pop().size
    if target.runs_in_turn and row < VECTOR and (a := axes[-1]).stride == 1:
        axes[-1] = Axis(a.size * row, a.kernel, 1, a.dilation * row, a.low * row, a.high * row)
        row = 1
    inner = Geometry(tuple(axes))
    given, result = (inner.out, g.size) if f is taps.spread else (inner.size, g.out)
    first, *won = arrays
    won = [None if a is None else a.reshape(n, *inner.out, row) for a in won]
    return f(first.reshape(n, *given, row), *won, inner, target).reshape(n, *result, channels)
