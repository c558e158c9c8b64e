"""The rules for a TPU, and for any platform without rules of its own.

XLA generates a TPU's convolutions itself, skips the holes of a dilated input, and moves space into
the batch where that pays. No program of ours has been shown to be better.
"""

from jaxconv._planner import accelerator_rules
from jaxconv._planner.rule import Rule, Table
from jaxconv._spec import dtypes
from jaxconv._spec.problem import Task


def _xla_suits(p: Task) -> bool:
    """A TPU has no 64-bit arithmetic. XLA emulates it, but not in its convolution."""
    parts = 2 if dtypes.kind(p.accumulator) == dtypes.COMPLEX else 1
    return p.accumulator.itemsize == 4 * parts and accelerator_rules.xla_suits(p)


TABLE = Table(
    [
        *accelerator_rules.FIRST,
        Rule("xla", "nothing else is known to be faster", _xla_suits),
        *accelerator_rules.LAST,
    ],
    accelerator_rules.worth_timing,
    accelerator_rules.REPACKED,
)
