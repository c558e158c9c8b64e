"""The three passes over packed sequences, as one blockwise function that is its own transpose.

Taps are dropped by selection, never by multiplying with zero, so that no NaN crosses a segment.
"""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxconv._arrays import segments
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import gather_windows
from jaxconv._arrays.loops import materialize, positions
from jaxconv._arrays.schedule import workspace
from jaxconv._primitive import autodiff
from jaxconv._primitive.leading_axes import Mapped
from jaxconv._primitive.operation import bind
from jaxconv._primitive.over_batch import Blockwise, Cell, over_batch
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Op, Problem, Task
from jaxconv._spec.target import Target


def packed_conv(p: Problem, changes: Array, x: Array, kernel: Array) -> Array:
    """`p` on a channels-last `x`, whose segments start where `changes` is true."""
    # A wide kernel has a wide gradient, to be summed over devices and lanes.
    operands = (
        changes,
        x.astype(p.operand_dtype),
        kernel.astype(p.operand_dtype).astype(p.accumulator),
    )
    batched, result = Mapped((True, True, False), (True,)), Cell(p.shape("y", ()), p.dtype)
    f = Blockwise(
        "causal_conv_step", _Pass(p), batched, (result,), p.geometry.pixels, bilinear=True
    )
    varied = map(autodiff.vary, operands, autodiff.replicated_axes(*operands))
    return over_batch(f, changes.ndim - 1, *varied)[0]


@dataclasses.dataclass(frozen=True)
class _Pass:
    """Computes the last of `roles` from `changes` and the other two, and is linear in each.

    JAX's own transpose of the forward pass would store a masked copy of `x` for every tap.
    """

    problem: Problem
    roles: tuple[str, ...] = ("x", "kernel", "y")

    def transposed(self, place: int) -> "_Pass":
        """The transpose in operand number `place`. It takes the cotangent last."""
        wanted = self.roles[place - 1]
        return _Pass(self.problem, (*(role for role in self.roles if role != wanted), wanted))

    def __call__(self, target: Target, changes: Array, *operands: Array) -> list[Array]:
        p, role = self.problem.on(changes.shape[0], target), self.roles[-1]
        dtype = {"x": p.operand_dtype, "kernel": p.accumulator, "y": p.dtype}[role]
        if p.empty:
            return [jnp.zeros(p.shape(role, (p.batch,)), dtype)]
        depthwise = p.geometry.rank == 1 and p.channels == p.groups == p.features
        passes = segments.DEPTHWISE if depthwise and p.algorithm == "auto" else _BY_WINDOWS
        arrays = dict(zip(self.roles, operands))
        return [materialize(lambda: passes[role](p, changes, **arrays).astype(dtype), target)]


# In any other layer each step becomes an example that holds its own window, a block at a time. No
# lowering mixes examples, so any may run.


def _forward(p: Task, changes: Array, x: Array, kernel: Array) -> Array:
    inner, kernel = _on_windows(p, Op.FORWARD), kernel.astype(p.operand_dtype)
    blocks, read = _past(p, changes, x)
    return blocks.map(lambda b: bind(inner, read(b), kernel), p.shape("y", ())[1:], p.dtype)


def _kernel_grad(p: Task, changes: Array, x: Array, y: Array) -> Array:
    inner = _on_windows(p, Op.KERNEL_GRAD).replace(dtype=p.accumulator)
    blocks, read = _past(p, changes, x)

    def part(block: Block) -> Array:
        operands = read(block), block.read(y)[:, :, None]
        return bind(inner, *(block.zero_repeats(a).astype(inner.operand_dtype) for a in operands))

    return blocks.sum(part, p.shape("kernel", ()), p.accumulator)


def _input_grad(p: Task, changes: Array, y: Array, kernel: Array) -> Array:
    """The steps that read an input form its window, whose taps join their group's features."""
    time, inner = _time(p), _on_windows(p, Op.INPUT_GRAD)
    geometry = inner.geometry.on_one_window(1)
    inner = inner.replace(geometry=geometry, features=time.taps * p.features, dtype=p.operand_dtype)

    def merged(a: Array, axis: int) -> Array:
        a = jnp.moveaxis(a.reshape(*a.shape[:-1], p.groups, p.group_features), axis, -2)
        a = a.reshape(*a.shape[:-3], inner.features)
        return jnp.expand_dims(a, axis).astype(inner.operand_dtype)

    lags = positions((1, 1, time.taps), 2) * time.dilation[0]
    blocks, read = _windows(p, y, time.mirrored(), lags, segments.steps_until_change(changes))
    weights, cell = merged(kernel[::-1], 0), p.shape("x", ())[1:]
    return blocks.map(lambda b: bind(inner, merged(read(b), 2), weights), cell, p.operand_dtype)


_BY_WINDOWS: dict[str, Callable[..., Array]] = {
    "y": _forward,
    "x": _input_grad,
    "kernel": _kernel_grad,
}


def _time(p: Task) -> Geometry:
    return Geometry(p.geometry.axes[:1])


def _on_windows(p: Task, op: Op) -> Problem:
    operand = p.operand_dtype if op is Op.FORWARD else dtypes.wider(p.operand_dtype, p.dtype)
    fields = {field.name: getattr(p, field.name) for field in dataclasses.fields(Problem)}
    geometry = p.geometry.on_one_window(p.geometry.kernel[0])
    return Problem(**fields).replace(op=op, geometry=geometry, operand_dtype=operand)


def _past(p: Task, changes: Array, x: Array) -> tuple[Blocks, Callable[[Block], Array]]:
    time = _time(p)
    lags = segments.lag(positions((1, 1, time.taps), 2), time)
    return _windows(p, x, time, lags, segments.behind_outputs(changes, time))


def _windows(
    p: Task, a: Array, time: Geometry, lags: Array, reach: Array
) -> tuple[Blocks, Callable[[Block], Array]]:
    """Blocks of steps, and their windows of `a`, zeroed where a tap's lag is beyond its reach."""
    frame = a.shape[2:]
    rows = a.reshape(*a.shape[:2], math.prod(frame))
    held = max(time.taps * math.prod(frame), *(math.prod(p.shape(r, ())[1:]) for r in "xy"))
    steps = workspace(p, p.elements("kernel")) // (held * p.accumulator.itemsize)

    def copy(block: Block) -> Array:
        keep = lags <= block.read(reach)[..., None]
        return segments.within_segment(gather_windows(rows, time, block), keep)

    def read(block: Block) -> Array:
        return materialize(lambda: copy(block), p.target).reshape(*block.size, time.taps, *frame)

    return Blocks.of_at_most(steps, (p.batch, *time.out)), read
