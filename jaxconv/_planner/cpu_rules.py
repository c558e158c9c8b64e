"""The rules for a CPU. Where none holds, the lowest estimate decides."""

import json
import math
from importlib import resources

from jaxconv._arrays.schedule import Counts, Schedule
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._lowerings.xla import on_cpu
from jaxconv._planner.common_rules import HOLES, PATCHES, SPLIT_IMAGES, Rule
from jaxconv._planner.plan import Plan
from jaxconv._spec.problem import Op, Task

# Nanoseconds for each thing that lowerings and rewrites count. `make prices` writes the file.
PRICES_FILE = resources.files(__package__) / "cpu_prices.json"
PRICES: dict[str, float] = json.loads(PRICES_FILE.read_text())["nanoseconds"]

# On any CPU, XLA's convolution is level with lax and oneDNN with PyTorch, but the prices come from
# one CPU. So their estimates are multiplied by a margin, and other lowerings must promise more.
MARGINS = {"xla": 0.9, "onednn": 0.9, "onednn_winograd": 0.9}

_WORTH_COMPILING = 5e6  # The nanoseconds at stake, below which an eager call should compile fast.


def estimate(plan: Plan) -> float:
    """A plan's nanoseconds, times its margin. They are infinite if a count has no price yet."""
    return _nanoseconds(plan.counts) * MARGINS.get(plan.lowering, 1)


def _nanoseconds(counts: Counts) -> float:
    return sum(count * PRICES.get(name, math.inf) for name, count in counts.items() if count)


def estimate_beside_onednn(plan: Plan) -> float:
    """The estimate by which a plan with oneDNN is compared with the best one without."""
    if plan.onednn_call:  # It wakes its threads even for a pass that XLA would run on one.
        return estimate(plan) + (_WORTH_COMPILING if plan.task.eager else 100_000)
    # On some versions of JAX, XLA's 2-D kernel gradient takes three times its estimate.
    erratic = plan.lowering == "xla" and plan.task.op is Op.KERNEL_GRAD
    return estimate(plan) * (3 if erratic and plan.task.geometry.rank == 2 else 1)


def _planar_patches(p: Task) -> bool:
    return p.taps_first and LOWERINGS["planar"].worth_trying(p)


def _resampled_signal(p: Task) -> bool:
    return p.geometry.inflated and LOWERINGS["banded"].worth_trying(p)


def _wide_pointwise(p: Task) -> bool:
    g = p.geometry
    return g.rank == 2 and g.taps == p.groups == 1 and min(p.channels, p.features) >= 16


def _small_window(p: Task) -> bool:
    return p.geometry.windows == p.groups == 1 and p.known_batch * p.elements("kernel") <= 2**18


def _lone_window(p: Task) -> bool:
    return p.op is Op.FORWARD and p.geometry.windows == p.groups == p.known_batch == 1


def _many_small_groups(p: Task) -> bool:
    """For a short window on a large image, partial sums are faster than their prices say."""
    small = p.geometry.taps <= 16 and p.group_features in (4, 8)
    return p.op is Op.KERNEL_GRAD and small and p.groups >= 8 and p.elements("x") > 2**19


def _brief_eager_call(p: Task) -> bool:
    """XLA compiles its convolution in about 15 ms, and any other lowering in 100 to 700."""
    if not (p.eager and on_cpu.has_fast_form(p)):
        return False
    return _nanoseconds(on_cpu.counts(p, Schedule.at_once(p))) < _WORTH_COMPILING


RULES = [
    Rule("planar", "channels-first columns are rows of positions", _planar_patches),
    PATCHES,
    Rule("banded", "the phases of few channels make one wide GEMM", _resampled_signal),
    HOLES,
    SPLIT_IMAGES,
    Rule("xla", "a brief eager call would spend its time compiling", _brief_eager_call),
    Rule("grouped", "a GEMM for each group would read the whole image again", _many_small_groups),
    # These win inside a model or a stream, by more than the timing of one pass shows.
    Rule("reshape", "a 1x1 layer is one GEMM", _wide_pointwise),
    Rule("reshape", "one small window is one GEMM, with no call to a library", _small_window),
    Rule("reshape", "a matrix times a vector needs no packed copy of the kernel", _lone_window),
]
