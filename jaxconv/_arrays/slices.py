"""The one way to bound a CPU's memory: a budget, and a loop over slices of any axis.

Along an axis with windows, a slice is a shorter image with the same padding, so an operation needs
no other code for it. Its results are wrong within a halo of each false edge. Slices overlap by that
much, and only their true results are kept.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays.blocks import Blocks
from jaxconv._arrays.loops import Index, materialize, positions, read, repeat, write
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._spec import Axis, Shape, Target, ceil_div

Function = Callable[..., Sequence[Array]]


def budget(target: Target, largest: int = 0) -> int:
    """The bytes of temporaries that an operation may hold, if its largest array has `largest`.

    The rest of the memory bound is left for blocks, a change of layout and the next operation.
    """
    return largest * 9 // 8 + 3 * target.workspace[1] // target.copies_per_device


class Along(NamedTuple):
    """Which axis of an array is cut, and whether it runs over pixels or over windows."""

    axis: int
    of_pixels: bool = False


@dataclasses.dataclass(frozen=True)
class Cut:
    """Slices of `size` units along an axis with these `windows`. A unit is a whole stride.

    An operand with no `Along` goes whole into each slice, and such a result is summed over them.
    Without windows, an array may have several elements to a unit, as a group has channels.
    """

    windows: Axis
    operands: tuple[Along | None, ...]
    results: tuple[Along | None, ...]
    skipped: int = 0  # The units that a slice lacks.

    def _step(self, of_pixels: bool) -> int:
        a = self.windows
        return (a.stride if of_pixels else a.inflation) // math.gcd(a.stride, a.inflation)

    @property
    def size(self) -> int:
        a = self.windows
        return min(a.size // self._step(True), a.out // self._step(False)) - self.skipped

    @property
    def piece(self) -> Axis:
        """The windows of one slice."""
        return self.windows.replace(size=self.windows.size - self.skipped * self._step(True))

    @property
    def _margin(self) -> int:
        """How far an edge reaches: into the windows on its padding, and the pixels under those."""
        a, spreads = self.windows, any(not each or each.of_pixels for each in self.results)
        reach = max(abs(a.low), abs(a.high)) + a.span * spreads
        return 0 if a.plain and a.inflation == 1 else ceil_div(reach, a.stride * self._step(False))

    @property
    def _ends(self) -> int:
        """How many units at each end of a slice are replaced by those of the whole image.

        Circular padding reads the far end. And in a sum, padding that copied a false edge could
        bring in a NaN that no true window reads.
        """
        mode, sums = self.windows.mode, not all(self.results)
        replaced = self._margin and (mode == "circular" or (mode != "zeros" and sums))
        return self._margin + 1 if replaced else 0

    @property
    def halo(self) -> int:
        return self._margin + self._ends

    @property
    def count(self) -> int:
        return ceil_div(self.skipped, self.size - 2 * self.halo) + 1

    def of_at_most(self, size: int) -> "Cut":
        length, overlap = self.size + self.skipped, 2 * self.halo
        if max(size, overlap + 1) >= self.size:
            return self
        (kept,) = Blocks.of_at_most(size - overlap, (length - overlap,)).size
        return dataclasses.replace(self, skipped=length - overlap - kept)

    def around(self, f: Function, target: Target) -> Function:
        """The function of whole arrays that runs `f` on each slice."""
        return lambda *arrays: self._run(jax.jit(f), target, arrays) if self.skipped else f(*arrays)

    def _run(self, f: Any, target: Target, arrays: Sequence[Array]) -> list[Array]:
        def checked(i: int, a: Array) -> Array:
            def mended() -> Array:  # Under a zeroed window, an infinite pixel gives NaN.
                again = self._loop(f, target, arrays, by_pixels=True)[i]
                return jnp.where(jnp.isnan(a) & jnp.isinf(again), again, a)

            sums_windows = self.halo and not self.results[i]
            return lax.cond(jnp.isnan(a).any(), mended, lambda: a) if sums_windows else a

        return [checked(i, a) for i, a in enumerate(self._loop(f, target, arrays, by_pixels=False))]

    def _loop(
        self, f: Any, target: Target, arrays: Sequence[Array], by_pixels: bool
    ) -> list[Array]:
        advance, halo, windowed = self.size - 2 * self.halo, self.halo, not self.windows.plain

        def view(shape: Shape, along: Along, units: int) -> _Sliced:
            step = self._step(along.of_pixels) if windowed else shape[along.axis] // units
            return _Sliced(shape, along.axis % len(shape), step, target)

        length = self.size + self.skipped
        views = [each and view(a.shape, each, length) for a, each in zip(arrays, self.operands)]
        rows = [a.reshape(v.folded()) if v else a for a, v in zip(arrays, views)]

        def parts(start: Index) -> list[Array]:
            pairs = zip(rows, views)
            return [v.read(a, start, self.skipped, self._ends) if v else a for a, v in pairs]

        like = f.eval_shape(*jax.eval_shape(parts, 0))
        stores = [each and view(a.shape, each, self.size) for a, each in zip(like, self.results)]

        def step(i: Array, totals: list[Array]) -> list[Array]:
            start, after = (jnp.minimum(n * advance, self.skipped) for n in (i, i + 1))
            given = counted = parts(start)
            if not all(stores) and (halo or self.skipped % advance):
                # A sum must count each window once, or each pixel, so the others are zeroed.
                first = jnp.where(i == 0, 0, halo)
                stop = jnp.where(start == self.skipped, -1, after - start + halo)
                counted = list(given)
                for j, (v, each) in enumerate(zip(views, self.operands)):
                    if v and each and (not windowed or each.of_pixels == by_pixels):
                        counted[j] = v.zeroed(given[j], first, stop)
            sums = f(*counted)
            boxes = f(*given) if windowed and counted is not given and any(stores) else sums
            return [
                v.write(total, box, start, halo) if v else total + part
                for total, part, box, v in zip(totals, sums, boxes, stores)
            ]

        shapes = [v.resized(self.skipped) if v else a.shape for a, v in zip(like, stores)]
        folded = [v.folded(self.skipped) if v else a.shape for a, v in zip(like, stores)]
        totals = repeat(self.count, step, [jnp.zeros(s, a.dtype) for s, a in zip(folded, like)])
        return list(map(jnp.reshape, totals, shapes))


def fitted(cuts: Sequence[Cut], held: Callable[[list[Axis]], int], target: Target) -> list[Cut]:
    """The cuts, shortened in order until the bytes `held` for their pieces meet the budget."""
    cuts = list(cuts)
    for halos in (16, 3):  # A slice of few halos repeats much work, so other axes are tried first.
        for i, cut in enumerate(cuts):
            size = cut.size * budget(target) // max(held([each.piece for each in cuts]), 1)
            cuts[i] = cut.of_at_most(max(size, halos * cut.halo, 1))
    return cuts


class _Sliced(NamedTuple):
    """An array of `shape` that is cut along `axis`, with `step` elements to a unit."""

    shape: Shape
    axis: int
    step: int
    target: Target

    def resized(self, units: int) -> Shape:
        """The shape with that many more units."""
        n = self.shape[self.axis] + units * self.step
        return (*self.shape[: self.axis], n, *self.shape[self.axis + 1 :])

    def folded(self, units: int = 0) -> Shape:
        """That shape with the axes on either side merged. XLA would copy to move an axis of 1."""
        shape, axis = self.resized(units), self.axis
        if not self.target.runs_in_turn:  # Merging a split axis would gather it.
            return shape
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        return (*[before] * (before != 1), shape[axis], *[after] * (after != 1))

    def _at(self, index: Index) -> list[Index]:
        outer = math.prod(self.shape[: self.axis]) != 1 if self.target.runs_in_turn else self.axis
        return [*[0] * outer, index]

    def read(self, rows: Array, start: Index, skipped: int, ends: int) -> Array:
        """A slice, whose first and last `ends` units are those of the whole array."""
        size, axis, n = self.folded(-skipped), len(self._at(0)) - 1, ends * self.step

        def copy() -> Array:
            bits = as_bits(rows)
            box = read(bits, self._at(start * self.step), size)
            for i in (0, -n) if n else ():
                end = lax.slice_in_dim(bits, i, i + n or None, axis=axis)
                box = write(box, self._at(i % size[axis]), end)
            return box

        return from_bits(materialize(copy, self.target), rows.dtype).reshape(self.resized(-skipped))

    def zeroed(self, a: Array, first: Array, stop: Array) -> Array:
        """`a` with zeros before the unit `first`, and from `stop` on unless that is negative."""
        unit = positions(a.shape, self.axis) // self.step
        return jnp.where((unit >= first) & ((unit < stop) | (stop < 0)), a, jnp.zeros((), a.dtype))

    def write(self, total: Array, box: Array, start: Array, halo: int) -> Array:
        """Stores a slice but for its first halo. The next slice overwrites its last one."""
        box, at, n = box.reshape(self.folded()), (start + halo) * self.step, halo * self.step
        if n:  # The first slice's halo is true. Any other goes where the rest then covers it.
            head, box = jnp.split(as_bits(box), [n], len(self._at(0)) - 1)
            total = write(total, self._at(jnp.where(start == 0, 0, at)), head)
        return write(total, self._at(at), box)
