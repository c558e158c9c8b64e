"""The loop over tiles in Python, for arrays that need not fit in memory."""

import itertools
import math
from typing import Any

import jax
import numpy as np

from jaxconv._ops.operands import type_of
from jaxconv._ops.tiles.batches import Tiles
from jaxconv._ops.tiles.job import Job, Result
from jaxconv._spec import Shape, dtypes


def run(fn: Any, tiles: Tiles, scale: Any, blend: str, x: Any, out: Any) -> Any:
    """`map_tiles` into `out`. The device holds one batch of tiles, and the host one slab."""
    if isinstance(x, jax.core.Tracer):
        raise TypeError(_UNTRACED)
    x, (batch, _, channels) = np.asarray(jax.device_get(x)), tiles.axes.split("x", x.shape)
    like = type_of("x", x)
    job = Job.of(fn, tiles, scale, blend, like, math.prod(batch))
    slabs = [_Slab(*pair) for pair in zip(job.results, _checked(out, job, x, batch))]
    step, n = jax.jit(job.shares), tiles.batch_size
    places: Any = itertools.product(np.ndindex(batch), *map(range, job.source.counts))
    for first in range(0, job.count, n):
        chosen = list(itertools.islice(places, n))
        inputs = np.zeros(tiles.axes.join((n,), tiles.tile, channels), like.dtype)
        for tile, (example, *numbers) in zip(inputs, chosen):
            tile[_box(tiles, [0] * len(numbers))] = x[example][_box(job.source, numbers)]
        inputs[len(chosen) :] = inputs[len(chosen) - 1]
        for slab, shares in zip(slabs, step(inputs, np.int32(first))):
            if isinstance(shares, jax.core.Tracer):
                raise TypeError(_UNTRACED)
            for share, (example, *numbers) in zip(np.asarray(shares), chosen):
                slab.add(share, example, numbers)
    return out


_UNTRACED = "out is written on the host, so call map_tiles(..., out=) outside jit, grad and vmap."


def _box(tiles: Tiles, numbers: list[int]) -> tuple[slice, ...]:
    """The index of a tile within one example."""
    starts = (min(i * t.step, t.last_start) for i, t in zip(numbers, tiles.tilings))
    spans = (slice(start, start + t.inside) for start, t in zip(starts, tiles.tilings))
    return (*[slice(None)] * tiles.axes.channels_first, *spans)


class _Slab:
    """The sums under the tiles that share their place along the first spatial axis."""

    def __init__(self, result: Result, out: np.ndarray) -> None:
        self.result, self.out, self.axis = result, out, int(result.tiles.axes.channels_first)
        shape = list(result.shape(()))
        shape[self.axis] = result.tiles.tilings[0].inside
        self.sums = np.zeros(shape, result.summed)

    def add(self, share: np.ndarray, example: Shape, numbers: list[int]) -> None:
        """Adds a tile. After a slab's last, the rows that no later tile reaches go to `out`."""
        tiles, (row, *rest) = self.result.tiles, numbers
        self.sums[_box(tiles, [0, *rest])] += share
        if any(i < count - 1 for i, count in zip(rest, tiles.counts[1:])):
            return
        t = tiles.tilings[0]
        start = min(row * t.step, t.last_start)
        done = (t.size if row == t.count - 1 else min(start + t.step, t.last_start)) - start
        sums, out = (np.moveaxis(a, self.axis, 0) for a in (self.sums, self.out[example]))
        out[start : start + done] = sums[:done].astype(self.result.dtype, copy=False)
        kept = len(sums) - done
        for i in range(0, kept, max(done, 1)):  # NumPy would copy all of an overlapping move.
            stop = min(i + done, kept)
            sums[i:stop] = sums[i + done : stop + done]
        sums[kept:] = 0


def _checked(out: Any, job: Job, x: np.ndarray, batch: Shape) -> list[np.ndarray]:
    arrays, tree = jax.tree.flatten(out)
    if tree != job.tree or not all(isinstance(a, np.ndarray) and a.flags.writeable for a in arrays):
        raise TypeError(
            f"out must hold a writeable NumPy array for each that fn returns, as in {job.tree}, "
            f"got {jax.tree.map(lambda a: type(a).__name__, out)}."
        )
    for i, (a, result) in enumerate(zip(arrays, job.results)):
        rounds = dtypes.kind(a.dtype) == dtypes.kind(result.dtype) >= dtypes.FLOAT
        if a.shape != result.shape(batch) or not (rounds or np.can_cast(result.dtype, a.dtype)):
            raise ValueError(
                f"out must have shape {result.shape(batch)} and hold {result.dtype}, but has shape "
                f"{a.shape} and dtype {a.dtype}."
            )
        if any(np.may_share_memory(a, other) for other in (x, *arrays[:i])):
            raise ValueError("out must not share memory with x or with itself. Pass a new array.")
    return arrays
