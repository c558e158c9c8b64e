"""The rules for a CPU. Where none holds, the lowest estimate decides."""

from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner.common_rules import HOLES, PATCHES, SPLIT_IMAGES, Rule
from jaxconv._spec import Task


def _planar_patches(p: Task) -> bool:
    return p.taps_first and LOWERINGS["planar"].worth_trying(p)


def _resampled_signal(p: Task) -> bool:
    return p.geometry.inflated and LOWERINGS["banded"].worth_trying(p)


def _small_window(p: Task) -> bool:
    """A step of a stream, which runs far more often than a plan is priced for."""
    return p.geometry.windows == p.groups == 1 and p.known_batch * p.elements("kernel") <= 2**18


RULES = [
    Rule("planar", "channels-first columns are rows of positions", _planar_patches),
    PATCHES,
    Rule("banded", "the phases of few channels make one wide GEMM", _resampled_signal),
    HOLES,
    SPLIT_IMAGES,
    Rule("reshape", "one small window is one GEMM, with no call to a library", _small_window),
]
