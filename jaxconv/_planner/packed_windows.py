"""The rewrite that lets any lowering compute a pass over packed sequences."""

import functools
import math

from jax import Array

from jaxconv._arrays import segments
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import gather_windows
from jaxconv._arrays.loops import materialize, positions
from jaxconv._arrays.overlap_add import overlap_add_blocks
from jaxconv._arrays.schedule import Counts, running_total_bytes, workspace
from jaxconv._planner.rewrites import Compute, Rewrite
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Op, Task


class PackedWindows(Rewrite):
    """Each step becomes an example that holds its own window in time, with other segments zeroed.

    This is im2col along time, a block of steps at a time, with the inner pass in place of the GEMM.
    No lowering mixes examples, so nothing crosses from one segment to the next.
    """

    name = "packed windows"

    @functools.cached_property
    def blocks(self) -> Blocks:
        p = self.outer
        window, result = (math.prod(p.shape(role, ())[1:]) for role in ("x", "y"))
        held = max(p.geometry.kernel[0] * window, result) * p.accumulator.itemsize
        steps = workspace(p, p.elements("kernel")) // held
        return Blocks.of_at_most(steps, (p.batch, p.geometry.out[0]))

    @property
    def repeats(self) -> int:
        return self.blocks.count

    @property
    def inner(self) -> Task:
        p, g = self.outer, self.outer.geometry
        p = p.replace(packed=False, geometry=g.on_one_window(g.kernel[0]))
        p = p.replace(batch=math.prod(self.blocks.size))
        return p if p.op is Op.FORWARD else p.as_summand()

    @property
    def copies(self) -> int:
        total = running_total_bytes(self.outer, self.outer.op is Op.INPUT_GRAD)
        return self.inner.nbytes("x") + self.inner.nbytes("y") + total

    @property
    def counts(self) -> Counts:
        return {
            "sliced_element": self.repeats * (self.inner.elements("x") + self.inner.elements("y"))
        }

    def run(self, compute: Compute, *operands: Array) -> Array:
        p, inner, blocks, (a, b, changes) = self.outer, self.inner, self.blocks, operands
        time = Geometry(p.geometry.axes[:1])
        frame = math.prod(p.shape("x", ())[1:])
        reach = segments.reach(changes, time)
        lags = segments.lag(positions((1, 1, time.taps), 2), time)

        def masked(windows: Array, block: Block) -> Array:
            return segments.within_segment(windows, lags <= block.read(reach)[..., None])

        def windows(block: Block) -> Array:
            rows = a.reshape(*a.shape[:2], frame)
            return materialize(lambda: masked(gather_windows(rows, time, block), block), p.target)

        def examples(role: str, steps: Array) -> Array:
            return steps.reshape(inner.shape(role, (inner.batch,)))

        def forward(block: Block) -> Array:
            return compute(examples("x", windows(block)), b)

        def input_grad(block: Block) -> Array:
            columns = compute(examples("y", block.read(a)), b)
            return masked(columns.reshape(*block.size, time.taps, frame), block)

        def kernel_grad(block: Block) -> Array:
            x, dy = map(block.zero_repeats, (windows(block), block.read(b)))
            return compute(examples("x", x), examples("y", dy))

        if p.op is Op.FORWARD:
            return blocks.map(forward, p.shape("y", ())[1:], p.dtype)
        if p.op is Op.INPUT_GRAD:
            return overlap_add_blocks(input_grad, blocks, p.replace(geometry=time, channels=frame))
        return blocks.sum(kernel_grad, p.result_shape, p.accumulator)
