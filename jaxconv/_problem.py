"""A frozen description of one operation: what to compute, in which types, and on what."""

import dataclasses
import enum
from typing import Any

import numpy as np

from jaxconv import _dtypes
from jaxconv._geometry import Geometry, Shape, is_symbolic


class Op(enum.Enum):
    """The five operations. Operands are in the order of the public functions."""

    FORWARD = "forward"  # (x, kernel) -> y
    INPUT_GRAD = "input gradient"  # (y, kernel) -> x
    KERNEL_GRAD = "kernel gradient"  # (x, y) -> kernel
    IM2COL = "im2col"  # (x,) -> columns
    COL2IM = "col2im"  # (columns,) -> x


PASSES = (Op.FORWARD, Op.INPUT_GRAD, Op.KERNEL_GRAD)

# The arrays that each operation takes, then the one that it returns.
ROLES = {
    Op.FORWARD: ("x", "kernel", "y"),
    Op.INPUT_GRAD: ("y", "kernel", "x"),
    Op.KERNEL_GRAD: ("x", "y", "kernel"),
    Op.IM2COL: ("x", "columns"),
    Op.COL2IM: ("columns", "x"),
}


@dataclasses.dataclass(frozen=True)
class Problem:
    """One operation on channels-last arrays, with `channels` in `x` and `features` in `y`."""

    op: Op
    geometry: Geometry
    channels: int
    dtype: np.dtype  # of the result
    features: int = 0
    groups: int = 1
    precision: Any = None
    algorithm: str = "auto"
    workspace: int | None = None
    exact: bool = True
    taps_first: bool = False  # Whether columns are `(*K, *out, 1)`, not `(*out, *K, C)`.
    # Leading axes that all arrays share, the kernel too: independent problems made by `vmap`.
    lanes: int = 0
    # Roles that may arrive as float32 but hold values of a narrower type. See `_widening`.
    widened: frozenset[tuple[str, np.dtype]] = frozenset()
    summed_across_devices: frozenset[str] = frozenset()  # Those of them whose gradient is partial.
    # The rest is known only when the program is lowered.
    batch: int = 1
    operand_dtype: np.dtype = _dtypes.FLOAT32
    platform: str = "cpu"

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    def shape(self, role: str, batch: Shape) -> Shape:
        """The shape of an array in `ROLES`, without lanes."""
        g = self.geometry
        grid = (*g.kernel, *g.out) if self.taps_first else (*g.out, *g.kernel)
        return {
            "x": (*batch, *g.size, self.channels),
            "y": (*batch, *g.out, self.features),
            "columns": (*batch, *grid, self.channels),
            "kernel": (*g.kernel, self.group_channels, self.features),
        }[role]

    def batch_shape(self, first_operand: Shape) -> Shape:
        """The batch axes of the first operand, which is never the kernel."""
        return first_operand[self.lanes : -len(self.shape(ROLES[self.op][0], ()))]

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_features(self) -> int:
        return self.features // self.groups

    @property
    def accumulator(self) -> np.dtype:
        return _dtypes.accumulator(self.operand_dtype, self.dtype)

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def known_batch(self) -> int:
        """The batch to plan for: one example stands for a symbolic batch."""
        return 1 if is_symbolic(self.batch) else self.batch

    @property
    def empty(self) -> bool:
        return any(0 in self.shape(role, (self.batch,)) for role in ROLES[self.op])

    def mirrored(self) -> "Problem":
        """At stride 1, the same pass with `x` and `y` exchanged and the taps reversed."""
        op = {Op.FORWARD: Op.INPUT_GRAD, Op.INPUT_GRAD: Op.FORWARD}.get(self.op, self.op)
        geometry = self.geometry.reversed()
        return self.replace(
            op=op, geometry=geometry, channels=self.features, features=self.channels
        )
