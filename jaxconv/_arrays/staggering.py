"""im2col and col2im from a few reshapes, for kernels with too many taps to slice one by one.

Copies of a row, laid end to end and cut into rows that are `d` longer, each start `d` further in.
Cutting rows `d` shorter undoes it. A fusing compiler turns both into arithmetic on indices.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.loops import interleave
from jaxconv._arrays.padding import crop, pad_zeros
from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.sizes import ceil_div


def is_compact(g: Geometry) -> bool:
    """Whether the rows stay near the size of the operands. XLA may store them after all."""
    rows = math.prod(r.count * r.length * r.cell for r in map(_Rows.of, g.axes))
    return rows <= 2**g.rank * max(g.windows * g.taps, g.pixels)


def windows(x: Array, g: Geometry) -> Array:
    """im2col: `(N, *size, C)` to `(N, *out, taps, C)`."""
    for axis, a in reversed(list(enumerate(g.axes, 1))):
        x = _Rows.of(a).cut(x, axis)
    last = x.ndim - 1
    x = x.transpose(0, *range(1, last, 2), *range(2, last, 2), last)
    return lax.collapse(x, g.rank + 1, last)


def add_windows(columns: Array, g: Geometry, dtype: np.dtype) -> Array:
    """The transpose of `windows`, summed in `dtype`."""
    a = _split(columns, g.rank + 1, *g.kernel)
    a = a.transpose(*interleave(range(g.rank + 1), range(g.rank + 1, a.ndim - 1)), a.ndim - 1)
    for number, axis in enumerate(g.axes):
        a = _Rows.of(axis).line_up(a, 2 * number + 1)
    last = a.ndim - 1
    a = a.transpose(0, *range(2, last, 2), *range(1, last, 2), last)
    return lax.collapse(a, g.rank + 1, last).astype(dtype).sum(-2, dtype)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """An axis in cells of pixels, with one row of them for each cell of the window.

    Without dilation a cell is as long as the stride, so no row holds pixels that it skips.
    """

    axis: Axis
    exchanged: bool  # Whether windows stand in for taps, which they do where that saves rows.

    @classmethod
    def of(cls, a: Axis) -> "_Rows":
        a = a.replace(stride=a.stride if a.out > 1 else 1, high=a.fitted().high)
        a = a.replace(dilation=a.dilation if a.kernel > 1 else 1)
        other = a.replace(kernel=a.out, stride=a.dilation, dilation=a.stride)
        return min(cls(a, False), cls(other, True), key=lambda rows: rows.count)

    @property
    def cell(self) -> int:
        return self.axis.stride if self.axis.dilation == 1 else 1

    @property
    def count(self) -> int:
        return ceil_div(self.axis.kernel, self.cell)

    @property
    def step(self) -> int:
        """Between windows, in cells."""
        return self.axis.stride // self.cell

    @property
    def used(self) -> int:
        """The cells of a row from its first window to its last."""
        return (self.axis.out - 1) * self.step + 1

    @property
    def length(self) -> int:
        return self.used + (self.count - 1) * self.axis.dilation

    @property
    def margins(self) -> list[tuple[int, int]]:
        a = self.axis
        return [(a.low, self.length * self.cell - a.size - a.low)]

    def cut(self, x: Array, axis: int) -> Array:
        """Replaces the pixels at `axis` with `(windows, taps)`."""
        longer = self.length + self.axis.dilation
        x = _split(pad_zeros(x, self.margins, axis), axis, 1, self.length, self.cell)
        copies = ceil_div(self.count * longer, self.length)
        x = jnp.broadcast_to(x, (*x.shape[:axis], copies, *x.shape[axis + 1 :]))
        x = lax.slice_in_dim(_recut(x, axis, self.count, longer), 0, self.used, self.step, axis + 1)
        x = lax.collapse(x.swapaxes(axis, axis + 1), axis + 1, axis + 3)
        x = lax.slice_in_dim(x, 0, self.axis.kernel, axis=axis + 1)
        return x.swapaxes(axis, axis + 1) if self.exchanged else x

    def line_up(self, a: Array, axis: int) -> Array:
        """Replaces `(windows, taps)` at `axis` with `(rows, pixels)`, whose rows add up."""
        a = a.swapaxes(axis, axis + 1) if self.exchanged else a
        a = pad_zeros(a, [(0, self.count * self.cell - self.axis.kernel)], axis + 1)
        a = _split(a, axis + 1, self.count, self.cell).swapaxes(axis, axis + 1)
        gaps = [(0, 0, 0)] * a.ndim
        gaps[axis + 1] = (0, self.length + self.axis.dilation - self.used, self.step - 1)
        a = _recut(lax.pad(a, jnp.zeros((), a.dtype), gaps), axis, self.count, self.length)
        return crop(lax.collapse(a, axis + 1, axis + 3), self.margins, axis + 1)


def _recut(a: Array, axis: int, count: int, length: int) -> Array:
    """The rows at `axis`, laid end to end and cut into `count` of another length."""
    flat = lax.slice_in_dim(lax.collapse(a, axis, axis + 2), 0, count * length, axis=axis)
    return _split(flat, axis, count, length)


def _split(a: Array, axis: int, *sizes: int) -> Array:
    return a.reshape(*a.shape[:axis], *sizes, *a.shape[axis + 1 :])
