"""The rules for GPUs, TPUs and any other platform: no tricks for caches or vector width."""

from jaxconv._planner import common_rules
from jaxconv._planner.rule import Rule, Table
from jaxconv._spec import dtypes
from jaxconv._spec.problem import Op, Task


def _worth_timing(name: str, p: Task) -> bool:
    if name == "xla":  # cuDNN refuses the others.
        takes = dtypes.kind(p.operand_dtype) != dtypes.INTEGER and p.geometry.rank <= 3
        return takes and not common_rules.xla_gathers(p)
    if name == "winograd":
        return common_rules.winograd_is_accurate(p)
    if name in ("depthwise", "grouped"):
        return p.groups > 1 or (name == "grouped" and p.op is not Op.KERNEL_GRAD)
    return name not in ("planar", "polyphase")


TABLE = Table(
    [
        *common_rules.FIRST,
        Rule("depthwise", "one channel per group leaves no GEMM", lambda p: p.groups > 1),
        Rule("reshape", "disjoint windows need no gather"),
        Rule("im2col", "the general case"),
    ],
    _worth_timing,
)
