"""The form of a rule, and the rules that every platform has."""

from collections.abc import Callable
from typing import NamedTuple

from jaxconv._spec import PASSES, Task


class Rule(NamedTuple):
    """Picks `lowering` where `when` holds, if it can compute the task within the memory bound.

    `when` sees the task of one shard, after the rewrites that simplify it.
    """

    lowering: str
    reason: str
    when: Callable[[Task], bool] = lambda p: True


PATCHES = Rule("im2col", "a copy of windows", lambda p: p.op not in PASSES)
HOLES = Rule("polyphase", "it skips the holes in a dilated input", lambda p: p.geometry.inflated)
SPLIT_IMAGES = Rule(
    "xla", "XLA exchanges the halos of a split image", lambda p: p.target.split_images
)
