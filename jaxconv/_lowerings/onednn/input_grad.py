"""The input gradient as forward calls on the reversed kernel.

Pixels that lie a stride apart are read by the same taps, and make up one phase. Neighbouring phases
often read the same windows too. Those form a run, which one call computes as extra features.
"""

import collections
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays import kernels
from jaxconv._arrays.blocks import Blocks
from jaxconv._arrays.gather import take_rows
from jaxconv._arrays.loops import interleave
from jaxconv._arrays.schedule import Counts, Schedule
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._lowerings.onednn import forward
from jaxconv._spec import USUAL, Axis, Geometry, KernelForm, Op, Phases, Shape, Task, ceil_div


class _Run(NamedTuple):
    """Neighbouring phases of one axis."""

    windows: Axis | None  # Over `dy`. None if no tap reads these phases.
    taps: list[list[int]]  # For each phase, the taps of the kernel in the order of `windows`.


def compute(dy: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    g, runs, counts = p.geometry, _runs_per_axis(p), _pixels_per_phase(p)

    def joined(*box: _Run) -> Array:
        """The phases in `box`, and all of the later axes: `(N, *counts, *phases, C)`."""
        if len(box) < g.rank:
            parts = [joined(*box, run) for run in runs[len(box)]]
            return jnp.concatenate(parts, 1 + g.rank + len(box))
        shape = (p.batch, *counts, *(len(run.taps) for run in box), p.channels)
        if not (call := _call(box, p)):
            return jnp.zeros(shape, p.dtype)
        part = forward.compute(dy, _weights(kernel, box, p), call)
        return part.astype(p.dtype).reshape(shape)

    order = interleave(range(g.rank + 1), range(g.rank + 1, 2 * g.rank + 1))
    dx = joined().transpose(*order, 2 * g.rank + 1)
    return dx.reshape(p.batch, *_covered(p), p.channels)[:, *map(slice, g.size)]


def _pixels_per_phase(p: Task) -> Shape:
    return tuple(ceil_div(a.size, a.stride) for a in p.geometry.axes)


def _covered(p: Task) -> Shape:
    """The size of the image, once all its phases are as long as the first."""
    return tuple(n * min(a.stride, a.size) for n, a in zip(_pixels_per_phase(p), p.geometry.axes))


def _runs_per_axis(p: Task) -> list[list[_Run]]:
    return [_runs(a, p.groups) for a in p.geometry.axes]


def _runs(a: Axis, groups: int) -> list[_Run]:
    phases, runs = Phases(a.mirrored()), list[_Run]()
    for phase in range(min(a.stride, a.size)):
        taps, windows = [a.kernel - 1 - tap for tap in phases.taps(phase)], None
        if taps:
            windows = Axis(a.out, len(taps), 1, phases.pixel_step, -phases.first(phase)[1])
            windows = windows.fitted(ceil_div(a.size, a.stride))
        # oneDNN wants each group's features together, so only one group's phases can share a call.
        if not (runs and runs[-1].windows == windows and (groups == 1 or not windows)):
            runs.append(_Run(windows, []))
        runs[-1].taps.append(taps)
    return runs


def _call(box: tuple[_Run, ...], p: Task) -> Task | None:
    """The forward pass that computes one run of each axis."""
    axes = tuple(run.windows for run in box if run.windows)
    if len(axes) < len(box):
        return None
    features = p.channels * math.prod(len(run.taps) for run in box)
    form = KernelForm(p.kernel_form.order).exchanged() if p.groups == 1 else USUAL
    p = p.replace(op=Op.FORWARD, geometry=Geometry(axes), kernel_form=form, channels=p.features)
    return p.replace(features=features)


def calls(p: Task) -> list[Task]:
    return [call for box in itertools.product(*_runs_per_axis(p)) if (call := _call(box, p))]


def parts(p: Task) -> int:
    """How many arrays the result is joined from."""
    return math.prod(map(len, _runs_per_axis(p)))


def _weights(kernel: Array, box: tuple[_Run, ...], p: Task) -> Array:
    """One call's kernel. With one group, oneDNN exchanges its channels and features as it packs."""
    g, form, index = p.geometry, p.kernel_form, np.zeros((), np.int32)
    if form.order[0] != "K":  # The stride is 1, so the call takes every tap.
        return kernels.converted(kernel, g.rank, form, form._replace(flipped=True))
    if p.groups > 1:
        kernel, form = kernels.mirrored(kernel, p), KernelForm(flipped=True)
    for axis, (run, taps) in enumerate(zip(box, g.kernel)):
        others = tuple(i for i in range(2 * g.rank) if i % g.rank != axis)
        index = index * taps + np.expand_dims(np.array(run.taps, np.int32).T, others)
    index = g.taps - 1 - index if form.flipped else index
    rows = take_rows(as_bits(kernel).reshape(g.taps, -1), jnp.asarray(index))
    rows = from_bits(rows, kernel.dtype).reshape(*index.shape[: g.rank], -1, *kernel.shape[-2:])
    if form.order == "KOC":  # In either order, the phases join the channels.
        return lax.collapse(rows.swapaxes(-3, -2), -2)
    return lax.collapse(rows, -3, -1)


def _moves(p: Task) -> int:
    """How often the result is copied after the calls: to interleave its phases, and to crop it."""
    g = p.geometry
    return (parts(p) > 1 or max(g.stride[:-1], default=1) > 1) + (_covered(p) != g.size)


def schedule(p: Task) -> Schedule:
    covered = p.known_batch * math.prod(_covered(p)) * p.channels * p.dtype.itemsize
    held = sum(forward.schedule(call).copies for call in calls(p))
    return Schedule.at_once(p, held + p.nbytes("kernel") + _moves(p) * covered, parts(p))


def counts(p: Task, schedule: Schedule) -> Counts:
    total = collections.Counter[str]()
    for call in calls(p):
        total.update(forward.counts(call, schedule))
    return dict(total) | {
        "mirrored_weight" if p.groups > 1 else "onednn_reversed_weight": p.elements("kernel"),
        "onednn_moved_element": _moves(p) * p.elements("x"),
    }
