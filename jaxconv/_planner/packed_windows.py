"""The rewrite that lets any lowering compute a pass over packed sequences."""

import math

from jax import Array

from jaxconv._arrays import segments
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import gather_windows, kept
from jaxconv._arrays.loops import materialize, positions
from jaxconv._arrays.overlap_add import overlap_add_blocks
from jaxconv._arrays.schedule import Counts, running_total_bytes, workspace
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._planner.rewrites import Compute, Rewrite
from jaxconv._spec import Geometry, Op, Task


def packed_windows(p: Task) -> Rewrite:
    """Each step becomes an example that holds its own window in time, with other segments zeroed.

    This is im2col along time, a block of steps at a time, with the inner pass in place of the GEMM.
    No lowering mixes examples, so nothing crosses from one segment to the next.
    """
    g, time = p.geometry, Geometry(p.geometry.axes[:1])
    frame, result = (math.prod(p.shape(role, ())[1:]) for role in ("x", "y"))
    held = max(time.taps * frame, result) * p.accumulator.itemsize
    blocks = Blocks.of_at_most(workspace(p, p.elements("kernel")) // held, (p.batch, g.out[0]))
    inner = p.replace(packed=False, geometry=g.on_one_window(time.taps))
    inner = inner.replace(batch=math.prod(blocks.size))
    inner = inner if p.op is Op.FORWARD else inner.as_summand()

    def run(compute: Compute, a: Array, b: Array, changes: Array) -> Array:
        reach = segments.reach(changes, time)
        lags = segments.lag(positions((1, 1, time.taps), 2), time)

        def masked(windows: Array, block: Block) -> Array:
            return kept(windows, lags <= block.read(reach)[..., None])

        def windows(block: Block) -> Array:
            rows = a.reshape(*a.shape[:2], frame)
            return materialize(lambda: masked(gather_windows(rows, time, block), block), p.target)

        def steps_of(y: Array, block: Block) -> Array:
            return from_bits(materialize(lambda: block.read(as_bits(y)), p.target), y.dtype)

        def examples(role: str, steps: Array) -> Array:
            return steps.reshape(inner.shape(role, (inner.batch,)))

        def forward(block: Block) -> Array:
            return compute(examples("x", windows(block)), b)

        def input_grad(block: Block) -> Array:
            columns = compute(examples("y", steps_of(a, block)), b)
            return masked(columns.reshape(*block.size, time.taps, frame), block)

        def kernel_grad(block: Block) -> Array:
            x, dy = map(block.zero_repeats, (windows(block), steps_of(b, block)))
            return compute(examples("x", x), examples("y", dy))

        if p.op is Op.FORWARD:
            return blocks.map(forward, p.shape("y", ())[1:], p.dtype)
        if p.op is Op.INPUT_GRAD:
            return overlap_add_blocks(input_grad, blocks, p.replace(geometry=time, channels=frame))
        return blocks.sum(kernel_grad, p.result_shape, p.accumulator)

    copies = inner.nbytes("x") + inner.nbytes("y") + running_total_bytes(p, p.op is Op.INPUT_GRAD)
    counts: Counts = {"sliced_element": blocks.count * (inner.elements("x") + inner.elements("y"))}
    return Rewrite("packed windows", p, inner, run, copies, counts, blocks.count)
