"""The rules for a GPU, where a pass goes to cuDNN unless there is a reason to be better.

No rule here rests on a timing. The reason is always that the pass is bound by memory, and that its
program for an H100 has fewer bytes and no more kernels than lax's. `make h100` shows both.
"""

import math

from jaxconv._arrays import shifts
from jaxconv._arrays.schedule import column_schedule
from jaxconv._planner import accelerator_rules
from jaxconv._planner.rule import Rule, Table
from jaxconv._spec.problem import ROLES, Op, Task


def _per_example(p: Task) -> bool:
    return p.op is Op.KERNEL_GRAD and p.target.lanes > 1 and p.batch == 1


def _light_depthwise(p: Task) -> bool:
    """Past 32 taps arithmetic takes over: an H100 does 10 multiply-adds per byte that it moves."""
    g = p.geometry
    if p.groups == 1 or not 1 < g.taps <= 32:
        return False
    # For these, XLA transposes or pads an image before it calls cuDNN.
    copies = g.rank > 2 or any(a.low != a.high and a.stride == 1 for a in g.axes)
    if p.op is Op.KERNEL_GRAD:
        return copies or max(g.dilation) > 1 or _per_example(p)
    if p.op is Op.INPUT_GRAD and not g.unit_stride:
        return shifts.worth_placing(g)
    # Otherwise only the kernel's copy is saved. cuDNN has its best forms for the plain 2-D layer.
    plain = g.rank == 2 and max(g.dilation) == p.group_features == 1
    return copies or not plain or g.taps <= 9


def _per_example_gemm(p: Task) -> bool:
    """In 1-D and 2-D, XLA transposes all three arrays, and stores `y` with a stride's holes."""
    g = p.geometry
    if not _per_example(p) or p.groups > 1 or g.rank > 2 or column_schedule(p).blocks.count > 1:
        return False
    holes = 0 if g.unit_stride else math.prod(g.stride)
    return p.elements("columns") < sum(map(p.elements, ROLES[p.op])) + holes * p.elements("y")


def _gradient_of_few_patches(p: Task) -> bool:
    """With more taps than windows, XLA exchanges the operands, which transposes the images."""
    g = p.geometry
    return p.op is not Op.FORWARD and p.groups == 1 and g.kernel == g.stride and g.taps > g.windows


def _mostly_holes(p: Task) -> bool:
    """For cuDNN, XLA stores a dilated input with its holes, which can dwarf the columns."""
    g = p.geometry
    holes = math.prod(g.inflation)
    return g.inflated and p.elements("x") * holes > 4 * p.elements("columns") // holes


TABLE = Table(
    [
        *accelerator_rules.FIRST,
        Rule("polyphase", "cuDNN would read mostly holes", _mostly_holes),
        Rule("depthwise", "one fusion reads each array once", _light_depthwise),
        Rule("reshape", "per-example gradients are one batched GEMM", _per_example_gemm),
        Rule("im2col", "per-example gradients are one batched GEMM", _per_example_gemm),
        Rule("reshape", "few patches are one GEMM, with fewer copies", _gradient_of_few_patches),
        Rule("xla", "nothing else is known to be faster", accelerator_rules.xla_suits),
        *accelerator_rules.LAST,
    ],
    accelerator_rules.worth_timing,
    accelerator_rules.REPACKED,
)
