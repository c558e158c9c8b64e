"""A frozen description of one operation: as JAX traces it, and as JAX compiles it."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.kernel_form import USUAL, KernelForm
from jaxconv._spec.sizes import Shape, known
from jaxconv._spec.target import Target


class Op(enum.Enum):
    """The three passes and the two patch operations. Operands are in the public order."""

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
    """One operation on channels-last images, with `channels` in `x` and `features` in `y`."""

    op: Op
    geometry: Geometry
    channels: int
    dtype: np.dtype  # of the result
    operand_dtype: np.dtype  # which holds the values of all operands
    features: int = 0
    groups: int = 1
    precision: Any = None
    algorithm: str = "auto"
    workspace: int | None = None
    exact: bool = True
    kernel_form: KernelForm = USUAL
    # Whether time, the first spatial axis, holds packed sequences. A last operand, "changes", then
    # marks the steps at which a segment starts. It is boolean, and has no gradient.
    packed: bool = False
    # Whether the forward pass must not multiply a weight by zero padding, which matters for a NaN.
    skips_padding: bool = False
    # Whether one factor is int8 and the other uint8. Then `operand_dtype` is int16.
    mixed_bytes: bool = False
    taps_first: bool = False  # Whether columns are `(*K, *out, 1)`, not `(*out, *K, C)`.
    # How many leading axes all arrays share, the kernel too. `vmap` makes these lanes.
    lanes: int = 0
    # The roles that may arrive as float32, each with its true, narrower type. See `widening`.
    widened: frozenset[tuple[str, np.dtype]] = frozenset()
    # Which of those operands the devices of a mesh share, as they do a replicated kernel. Each
    # device then returns its part of that gradient in float32, for JAX to add up.
    summed_across_devices: frozenset[str] = frozenset()
    # The type that the result ends in, where `dtype` is wider only for a sum that follows.
    final_dtype: np.dtype | None = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def on(self, batch: int, target: Target) -> "Task":
        fields: dict[str, Any] = vars(self) | {"batch": batch, "target": target}
        return Task(**fields).replace(lanes=0)

    @property
    def operand_roles(self) -> tuple[str, ...]:
        return ROLES[self.op][:-1] + ("changes",) * self.packed

    def split_operands(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The operands in which the result is linear, and then "changes" if there is one."""
        count = len(ROLES[self.op]) - 1
        return operands[:count], operands[count:]

    @property
    def result_role(self) -> str:
        return ROLES[self.op][-1]

    def shape(self, role: str, batch: Shape) -> Shape:
        """The shape of an operand or a result, without lanes."""
        g = self.geometry
        grid = (*g.kernel, *g.out) if self.taps_first else (*g.out, *g.kernel)
        kernel = (*g.kernel, self.group_channels, self.features)
        return {
            "x": (*batch, *g.size, self.channels),
            "y": (*batch, *g.out, self.features),
            "columns": (*batch, *grid, self.channels),
            "kernel": tuple(kernel[axis] for axis in self.kernel_form.axes(g.rank)),
            "changes": (*batch, g.size[0]),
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
        return dtypes.accumulator(self.operand_dtype, self.dtype)

    def as_summand(self) -> Self:
        """The same operation, with a result that stays wide for a sum that follows."""
        return self.replace(dtype=self.accumulator, final_dtype=self.final_dtype or self.dtype)

    def mirrored(self) -> Self:
        """The same pass with `x` and `y` exchanged and the taps reversed."""
        op = {Op.FORWARD: Op.INPUT_GRAD, Op.INPUT_GRAD: Op.FORWARD}.get(self.op, self.op)
        p = self.replace(op=op, geometry=self.geometry.mirrored(), kernel_form=USUAL)
        return p.replace(channels=self.features, features=self.channels)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(Problem):
    """A problem as it is compiled: with its batch axes merged into one, and with its target."""

    batch: int
    target: Target

    @property
    def result_shape(self) -> Shape:
        return self.shape(self.result_role, (self.batch,))

    @property
    def known_batch(self) -> int:
        return known(self.batch)

    @property
    def windows(self) -> int:
        """The number of windows in the whole batch."""
        return self.known_batch * self.geometry.windows

    def elements(self, role: str) -> int:
        return math.prod(self.shape(role, (self.known_batch,)))

    def nbytes(self, role: str) -> int:
        dtype = self.dtype if role == self.result_role else self.operand_dtype
        return self.elements(role) * dtype.itemsize

    @property
    def empty(self) -> bool:
        return not all(map(self.elements, ROLES[self.op]))
