"""The rules for a GPU, where a pass goes to cuDNN unless there is a reason to be better.

No rule here rests on a timing. The reason is always that the pass is bound by memory, and that its
program for an H100 has fewer bytes and no more kernels than lax's. `make h100` shows both.
"""

import math

from jaxconv._planner import accelerator_rules
from jaxconv._planner.rule import Rule, Table
from jaxconv._spec.problem import Op, Task

# With more, arithmetic takes over: an H100 does 10 multiply-adds per byte that it moves.
_MOST_TAPS = 32


def _light_depthwise(p: Task) -> bool:
    """cuDNN's kernel gradient is already one pass over both images."""
    return p.groups > 1 and p.op is not Op.KERNEL_GRAD and p.geometry.taps <= _MOST_TAPS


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
        Rule("xla", "nothing else is known to be faster", accelerator_rules.xla_suits),
        *accelerator_rules.LAST,
    ],
    accelerator_rules.worth_timing,
    accelerator_rules.REPACKED,
)
