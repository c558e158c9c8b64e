"""What a lowering tells the planner about itself."""

import dataclasses
from collections.abc import Callable, Mapping

from jax import Array

from jaxconv._arrays.schedule import Counts, Schedule
from jaxconv._spec import Op, Problem, Task, dtypes


@dataclasses.dataclass(frozen=True, eq=False)
class Lowering:
    """One way to compute some of the operations.

    Each function in `computes` takes the operands, the task and its schedule's blocks. It sees one
    batch axis, channels last, zero padding and no sharding, and operands of one dtype unless both
    are 8-bit integers. It returns `p.dtype` or `p.accumulator`, in any shape that reshapes to the
    result's. The forward pass and the input gradient stand in for each other, as mirror images.
    """

    computes: Mapping[Op, Callable[..., Array]]
    schedule: Callable[[Task], Schedule]
    # The work that a pass gives a CPU. `make prices` finds the price of each name.
    counts: Callable[[Task, Schedule], Counts]
    reason: str  # What `explain` says where its estimate is the lowest.
    # Whether "auto" may pick it and "autotune" should time it. False where it is sure to lose.
    worth_trying: Callable[[Task], bool]
    obstacle: Callable[[Problem], str | None] = lambda p: None  # Its own part of `refusal`.
    # Whether it can compute the task on the task's target. If not, another lowering steps in.
    available: Callable[[Task], bool] = lambda p: not p.geometry.inflated
    exact: bool = True  # Whether each result is a sum over its own window, and nothing else.
    partitioned_by_xla: bool = False  # If not, it runs on each shard of the batch apart.
    # Which of `Target.onednn` it needs, if any: a convolution in some type, or the float32 matmul.
    onednn_call: Callable[[Task], str] | None = None

    # The rest choose among the planner's rewrites.
    # Whether it takes a kernel, or returns a gradient, in a form other than the usual one.
    reads_kernel: Callable[[Task], bool] = lambda p: False
    drops_taps: Callable[[Task], bool] = lambda p: True
    slices_channels: bool = False  # Whether its copies shrink with the channels, not the batch.
    one_group_at_a_time: Callable[[Task], bool] = lambda p: False
    mirrored: Callable[[Task], bool] = lambda p: False
    # Whether it takes a packed task as it is, with `changes` after the blocks.
    masks_segments: Callable[[Task], bool] = lambda p: False

    def refusal(self, p: Problem) -> str | None:
        """Why it cannot compute a layer on any target, if so. Naming it raises this as an error."""
        if not self.exact and dtypes.kind(p.operand_dtype) < dtypes.FLOAT:
            return f"its transforms round, so it cannot be exact in {p.operand_dtype}"
        return self.obstacle(p)
