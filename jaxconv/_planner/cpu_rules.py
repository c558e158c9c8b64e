"""The rules for a CPU."""

from jaxconv._lowerings import winograd
from jaxconv._planner import common_rules
from jaxconv._planner.rule import Rule, Table
from jaxconv._spec import dtypes
from jaxconv._spec.problem import Op, Task

_RGB = 3


def _filter(p):
    read = p.channels if p.op is Op.FORWARD else p.features
    return p.op is not Op.KERNEL_GRAD and p.geometry.unit_stride and read <= _RGB


def _col2im_within(channels, p):
    if (
        p.op is Op.FORWARD
        and 4 * p.features <= p.channels
        and p.geometry.pixels <= 2 * p.geometry.windows
    ):
        return p.group_features <= channels
    return p.op is Op.INPUT_GRAD and p.group_channels <= channels


def _worth_timing(name: str, p: Task) -> bool:
    if name == "xla":
        if (
            dtypes.kind(p.operand_dtype) == dtypes.INTEGER
            or p.geometry.rank > 3
            or common_rules.xla_gathers(p)
        ):
            return False
        strided_transpose = p.op is Op.INPUT_GRAD and not p.geometry.unit_stride
        return not (p.groups > 1 or strided_transpose)
    if name == "polyphase":
        return p.op is Op.INPUT_GRAD and not p.geometry.unit_stride and p.group_channels > 1
    if name == "winograd":
        return common_rules.winograd_is_accurate(p)
    if name in ("depthwise", "grouped"):
        return p.groups > 1 or (name == "grouped" and p.op is not Op.KERNEL_GRAD)
    wide_depthwise = p.group_channels == 1 and p.groups >= 16
    return not wide_depthwise and (name != "planar" or _col2im_within(32, p))


TABLE = Table(
    [
        *common_rules.FIRST,
        Rule("depthwise", "", lambda p: p.groups > 1 and p.features >= 16),
        Rule(
            "grouped", "", lambda p: p.groups > 1 and (p.op is not Op.KERNEL_GRAD or p.groups >= 8)
        ),
        Rule("grouped", "", _filter),
        Rule("reshape", "disjoint windows need no gather"),
        Rule(
            "winograd",
            "",
            lambda p: common_rules.winograd_is_accurate(p) and winograd.saving(p) > 1.1,
        ),
        Rule("planar", "", lambda p: _col2im_within(min(_RGB + 1, 2 * p.geometry.out[-1]), p)),
        Rule("im2col", "the general case"),
    ],
    _worth_timing,
)
