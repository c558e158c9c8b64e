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

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.loops import CHUNK, UNROLL, VECTOR, positions
from jaxconv._arrays.means import divided
from jaxconv._arrays.padding import extend, extend_transpose
from jaxconv._arrays.walk import long_rows
from jaxconv._arrays.workarounds import library_is_right
from jaxconv._primitive import windowed
from jaxconv._spec import Axis, Geometry, Shape, Target, dtypes
from jaxconv._windows import reductions

# In units of one tap on a long row: storing an element of a stage's result, and a tap whose stride
# breaks up a short row. They are set by hand, not fitted.
_STORED, _SCATTERED = 6, 4


@dataclasses.dataclass(frozen=True)
class Pool:
    """The programs of a pool over images `(N, *size, C)`. Their `g` has `C` as its last axis.

    The derivative of a maximum is a sum in which only each window's winning tap counts. So
    `collect` and `spread` serve both kinds of pool.
    """

    divisor: int = 1
    # If given, a sum is divided by how many of its taps read the image or this much of its padding.
    counted: tuple[tuple[int, int], ...] | None = None
    keeps_batch_axes: ClassVar[bool] = False  # As in `Windowed`.

    def run(self, program: Any, g: Geometry, dtype: np.dtype, *arrays: Array) -> Array:
        """One of the programs over the windows `g`, on arrays with any batch axes."""
        spreads, x = program == self.spread, arrays[0]
        cell = windowed.Cell((*(g.size if spreads else g.out), x.shape[-1]), dtype)
        if 0 in x.shape:
            fill = reductions.lowest(dtype) if program == self.maximum else 0
            return jnp.full((*x.shape[: -g.rank - 1], *cell.shape), fill, dtype)
        return windowed.run(
            "pooling",
            program,
            Geometry((*g.axes, Axis(x.shape[-1], 1))),
            "x" * (len(arrays) - 1) + ("yx" if spreads else "xy"),
            cell,
            *arrays,
            held=functools.partial(_held, x.dtype),
            linear=(self.spread, self.collect) if spreads else (self.collect, self.spread),
            reorder=_channels_last,
            keeps_batch_axes=self.keeps_batch_axes,
        )

    def maximum(self, target: Target, g: Geometry, _: Array, x: Array) -> list[Array]:
        """The values of `collect(x, x)`, without the search for winners."""
        x = extend(x, g)
        for stage in _stages(g, target, lax.max):
            x = _on_long_rows(reductions.maximum, stage, target, x)
        return [x]

    def collect(self, target: Target, g: Geometry, *arrays: Array) -> list[Array]:
        """From `(dx,)`, each window's sum, divided. From `(x, dx)`, `dx` at each maximum of `x`."""
        dx = extend(arrays[-1].astype(dtypes.floating(arrays[-1].dtype)), g)
        for stage, won in _winners(g, target, *arrays[:-1]):
            dx = _on_long_rows(reductions.collect, stage, target, dx, won)
        return [self._divided(dx, g)]

    def spread(self, target: Target, g: Geometry, *arrays: Array) -> list[Array]:
        """The transpose of `collect`. It takes `(dy,)` or `(x, dy)`."""
        dy = self._divided(arrays[-1].astype(dtypes.widened(arrays[-1].dtype)), g)
        for stage, won in reversed(_winners(g, target, *arrays[:-1])):
            dy = _on_long_rows(reductions.spread, stage, target, dy, won)
        return [extend_transpose(dy, g)]

    def locate(self, target: Target, g: Geometry, x: Array) -> list[Array]:
        """The row-major number of each window's winning tap among the `live` ones."""
        (first, won), *rest = _winners(g, target, x)
        found, taps = won.astype(np.int32), first.taps
        for stage, won in rest:
            found = _on_long_rows(reductions.collect, stage, target, found, won)
            found, taps = found + taps * won.astype(np.int32), taps * stage.taps
        return [found]

    def _divided(self, sums: Array, g: Geometry) -> Array:
        if self.counted is None:
            return sums if self.divisor == 1 else divided(sums, self.divisor)
        counts = []
        for axis, (a, (low, high)) in enumerate(zip(g.axes, self.counted), 1):
            start, ends = positions(sums.shape, axis) * a.stride - a.low, (-low, a.size + high)
            first, stop = (jnp.clip(-((start - i) // a.dilation), 0, a.kernel) for i in ends)
            counts.append(stop - first)
        return divided(sums, jnp.maximum(functools.reduce(operator.mul, counts), 1))


def live(g: Geometry) -> Geometry:
    """The windows after any padding mode, without the taps that read only zero padding."""
    return g.extended().map(lambda a: a.with_taps(a.live_taps or range(1)))


def _stages(g: Geometry, target: Target, op: Any, for_winners: bool = False) -> list[Geometry]:
    """The pools to run in turn, after any padding mode. A small window needs only one."""
    g, channels = live(Geometry(g.axes[:-1])), g.size[-1]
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
        scattered = channels < VECTOR and stage.stride[-1] > 1 and stage.taps > CHUNK
        return stage.windows * (stage.taps * (_SCATTERED if scattered else 1) + _STORED)

    if not stages or (g.windows == 1 and not for_winners and library_is_right(op)):
        return [g]  # XLA's library is fastest on a global pool.
    return stages if g.taps > UNROLL or sum(map(cost, stages)) < cost(g) else [g]


def _winners(g: Geometry, target: Target, x: Any = None) -> list[Any]:
    """Each stage, paired with its winning taps, or with None if there is no `x`."""
    stages = _stages(g, target, lax.add, for_winners=x is not None)
    if x is None:
        return [(stage, None) for stage in stages]
    inputs = [extend(x, g)]
    for stage in stages[:-1]:
        inputs.append(_on_long_rows(reductions.maximum, stage, target, inputs[-1]))
    return [(s, _on_long_rows(reductions.winners, s, target, a)) for s, a in zip(stages, inputs)]


def _held(dtype: np.dtype, target: Target, g: Geometry) -> int:
    """Three of a CPU's largest temporaries: a stage's result, or a widened or padded image."""
    channels = g.size[-1]
    copies = dtype.itemsize < 4 or g.extended() != g or (channels < VECTOR and 1 in g.stride[:-1])
    chains = [_stages(g, target, lax.add, for_winners) for for_winners in (False, True)]
    sizes = [stage.windows for chain in chains for stage in chain[:-1]]
    sizes += [min(stage.reach, 4 * g.extended().pixels) * copies for stage in chains[0]]
    return 3 * max(sizes) * channels * max(dtype.itemsize, 4) * target.is_cpu


def _channels_last(f: windowed.Windowed, order: Shape, shape: Shape) -> Any:
    """A channels-first pool sees `(..., C, *size, 1)`. It runs as well on `(..., 1, *size, C)`."""
    n, last, cell = len(f.axes), len(order) - 1, f.results[0]
    if not (n and shape[-1] == 1 and order[n - 1] == last):
        return None
    g = Geometry((*f.windows.axes[:-1], Axis(shape[n - 1], 1)))
    f = f.replace(windows=g, results=(cell._replace(shape=(*cell.shape[:-1], shape[n - 1])),))
    return f, (*range(n - 1), last, *range(n, last), n - 1)


def _on_long_rows(f: Callable[..., Array], g: Geometry, target: Target, *arrays: Any) -> Array:
    """`f(*arrays, g, target)`, on a CPU in the shape that `long_rows` gives."""
    (n, *_, channels), (first, *won) = arrays[0].shape, arrays
    inner, row = long_rows(g, channels) if target.runs_in_turn else (g, channels)
    given, result = (inner.out, g.size) if f is reductions.spread else (inner.size, g.out)
    won = [None if a is None else a.reshape(n, *inner.out, row) for a in won]
    return f(first.reshape(n, *given, row), *won, inner, target).reshape(n, *result, channels)
