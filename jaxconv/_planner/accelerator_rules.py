"""What the tables of GPUs and TPUs share."""

from jaxconv._planner import common_rules
from jaxconv._planner.repacking import MergeGroups, SpaceToDepth
from jaxconv._planner.rule import Form, Rule
from jaxconv._spec import dtypes
from jaxconv._spec.problem import Op, Task

FIRST = [common_rules.PATCHES, common_rules.SPLIT_IMAGES]

# For what XLA's convolution refuses, or does not suit.
LAST = [
    common_rules.HOLES,
    Rule("depthwise", "one channel per group leaves no GEMM", lambda p: p.groups > 1),
    Rule("reshape", "disjoint windows need no gather"),
    Rule("im2col", "the general case"),
]

REPACKED = [Form("xla", SpaceToDepth), Form("xla", MergeGroups)]


def xla_suits(p: Task) -> bool:
    """Its convolution ignores a dot algorithm, which a GEMM follows.

    It also all-gathers a sharded batch, in a pass that sums over several channels of each group.
    """
    summed = {Op.FORWARD: p.group_channels, Op.INPUT_GRAD: p.group_features}.get(p.op, 1)
    gathers = min(p.target.devices, p.groups, summed) > 1
    return not gathers and not dtypes.is_dot_algorithm(p.precision)


def worth_timing(name: str, p: Task) -> bool:
    if name == "xla":
        return xla_suits(p)
    if name == "fft":
        return common_rules.fft_suits(p)
    if name == "polyphase":
        return (not p.geometry.unit_stride and p.result_role == "x") or p.geometry.inflated
    if name == "depthwise":
        return p.groups > 1
    # Winograd is too inaccurate on matrix units. The others serve a CPU's vector registers.
    return name in ("im2col", "reshape")
