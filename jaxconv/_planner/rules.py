"""The rules of each platform. The first that holds picks the lowering.

On a CPU, the lowest estimate decides where none holds. Elsewhere a pass goes to XLA's convolution
unless ours should be better. Each of a GPU's rules rests on timings of single passes on an H100,
beside lax. For a TPU, XLA generates the convolutions itself, and no program of ours is known to
beat them. Any other platform follows the TPU's rules.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jaxconv._arrays import walk
from jaxconv._arrays.loops import UNROLL
from jaxconv._arrays.schedule import column_schedule
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._spec import PASSES, Op, Task


class Rule(NamedTuple):
    """Picks `lowering` where `when` holds, if it can compute the task within the memory bound.

    `when` sees the task of one shard, after the rewrites that simplify it.
    """

    lowering: str
    reason: str
    when: Callable[[Task], bool] = lambda p: True


def _planar_patches(p: Task) -> bool:
    return p.taps_first and LOWERINGS["planar"].worth_trying(p)


def _resampled_signal(p: Task) -> bool:
    return p.geometry.inflated and LOWERINGS["banded"].worth_trying(p)


def _small_window(p: Task) -> bool:
    """A step of a stream, which runs far more often than a plan is priced for."""
    return p.geometry.windows == p.groups == 1 and p.known_batch * p.elements("kernel") <= 2**18


def _unusual_depthwise(p: Task) -> bool:
    """Whether cuDNN would run a depthwise pass by its general code, which one fusion outruns."""
    g = p.geometry
    plain = max(g.dilation) == p.group_features == 1
    tuned = plain and g.kernel in ((3, 3), (5, 5), (7, 7))  # cuDNN has code for just these.
    if p.groups == 1 or tuned or not 1 < g.taps <= UNROLL:
        return False
    if p.op is Op.KERNEL_GRAD:  # Our one reduction is slow for many taps, or few channels.
        return g.taps <= 32 and g.rank < 3 and p.group_features == 1 and p.channels >= 32
    return p.op is Op.FORWARD or g.unit_stride or walk.worth_placing(g)


def _unusual_kernel_grad(p: Task) -> bool:
    """Whether a dense layer's kernel gradient is dilated or per example, and fits in one GEMM."""
    unusual = max(p.geometry.dilation) > 1 or (p.target.lanes > 1 and p.batch == 1)
    dense = p.op is Op.KERNEL_GRAD and p.groups == 1
    return dense and unusual and column_schedule(p).blocks.count == 1


def _gradient_of_few_patches(p: Task) -> bool:
    """With more taps than windows, XLA exchanges the operands, which transposes the images."""
    g = p.geometry
    return p.op is not Op.FORWARD and p.groups == 1 and g.kernel == g.stride and g.taps > g.windows


def _mostly_holes(p: Task) -> bool:
    """For cuDNN, XLA stores a dilated input with its holes, which can dwarf the columns."""
    g = p.geometry
    holes = math.prod(g.inflation)
    return g.inflated and p.elements("x") * holes > 4 * p.elements("columns") // holes


_PATCHES = Rule("im2col", "a copy of windows", lambda p: p.op not in PASSES)
_HOLES = Rule("polyphase", "it skips the holes in a dilated input", lambda p: p.geometry.inflated)
_SPLIT_IMAGES = Rule(
    "xla", "XLA exchanges the halos of a split image", lambda p: p.target.split_images
)
_FIRST = [
    _PATCHES,
    _SPLIT_IMAGES,
    Rule("depthwise", "one fusion masks each tap", lambda p: p.packed and p.groups > 1),
]
_LAST = [
    Rule("xla", "nothing else is known to be faster", LOWERINGS["xla"].worth_trying),
    _HOLES,
    Rule("depthwise", "one channel per group leaves no GEMM", lambda p: p.groups > 1),
    Rule("reshape", "disjoint windows need no gather"),
    Rule("im2col", "the general case"),
]

CPU = [
    Rule("planar", "channels-first columns are rows of positions", _planar_patches),
    _PATCHES,
    Rule("banded", "the phases of few channels make one wide GEMM", _resampled_signal),
    _HOLES,
    _SPLIT_IMAGES,
    Rule("reshape", "one small window is one GEMM, with no call to a library", _small_window),
]
GPU = [
    *_FIRST,
    Rule("polyphase", "cuDNN would read mostly holes", _mostly_holes),
    Rule("depthwise", "cuDNN has no fast code for this kernel", _unusual_depthwise),
    Rule("reshape", "cuDNN has no fast code for this gradient", _unusual_kernel_grad),
    Rule("im2col", "cuDNN has no fast code for this gradient", _unusual_kernel_grad),
    Rule("reshape", "few patches are one GEMM, with fewer copies", _gradient_of_few_patches),
    *_LAST,
]
TPU = [*_FIRST, *_LAST]
