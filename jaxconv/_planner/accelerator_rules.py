"""The rules for GPUs and TPUs, where a pass goes to XLA's convolution unless ours should be better.

No rule here rests on a timing. A GPU's rule takes a pass from cuDNN only if the pass is bound by
memory, and if its program for an H100 has fewer bytes and no more kernels than lax's. `make h100`
shows both. For a TPU, XLA generates the convolutions itself, and no program of ours is known to
beat them. Any other platform follows the TPU's rules.
"""

import math

from jaxconv._arrays import walk
from jaxconv._arrays.schedule import column_schedule
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner.common_rules import HOLES, PATCHES, SPLIT_IMAGES, Rule
from jaxconv._spec.problem import ROLES, Op, Task


def _per_example(p: Task) -> bool:
    return p.op is Op.KERNEL_GRAD and p.target.lanes > 1 and p.batch == 1


def _light_depthwise(p: Task) -> bool:
    """Past 32 taps arithmetic takes over: an H100 does 10 multiply-adds per byte that it moves."""
    g = p.geometry
    if p.groups == 1 or not 1 < g.taps <= 32:
        return False
    # For 3-D and causal layers, XLA transposes or pads an image before it calls cuDNN.
    copies = g.rank > 2 or any(a.low != a.high and a.stride == 1 for a in g.axes)
    if p.op is Op.KERNEL_GRAD:
        return copies or max(g.dilation) > 1 or _per_example(p)
    if p.op is Op.INPUT_GRAD and not g.unit_stride:
        return walk.worth_placing(g)
    # Elsewhere we save only a copy of the kernel, and cuDNN is at its best on a plain 2-D layer.
    plain = g.rank == 2 and max(g.dilation) == p.group_features == 1
    return copies or not plain or g.taps <= 9


def _per_example_gemm(p: Task) -> bool:
    """Whether the columns are smaller than XLA's copies: three transposes, and `y` with holes."""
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


_FIRST = [
    PATCHES,
    SPLIT_IMAGES,
    Rule("depthwise", "one fusion masks each tap", lambda p: p.packed and p.groups > 1),
]
_LAST = [
    Rule("xla", "nothing else is known to be faster", LOWERINGS["xla"].worth_trying),
    HOLES,
    Rule("depthwise", "one channel per group leaves no GEMM", lambda p: p.groups > 1),
    Rule("reshape", "disjoint windows need no gather"),
    Rule("im2col", "the general case"),
]

GPU = [
    *_FIRST,
    Rule("polyphase", "cuDNN would read mostly holes", _mostly_holes),
    Rule("depthwise", "one fusion reads each array once", _light_depthwise),
    Rule("reshape", "per-example gradients are one batched GEMM", _per_example_gemm),
    Rule("im2col", "per-example gradients are one batched GEMM", _per_example_gemm),
    Rule("reshape", "few patches are one GEMM, with fewer copies", _gradient_of_few_patches),
    *_LAST,
]
TPU = [*_FIRST, *_LAST]
