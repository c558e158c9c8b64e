"""`explain`, and the plan that it returns."""

import dataclasses
import math

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxconv import _autotune, _lowerings, _plan
from jaxconv._describe import Compute, as_array, forward_problem
from jaxconv._dtypes import wider
from jaxconv._evaluate import zero_padded
from jaxconv._geometry import Shape
from jaxconv._options import Padding, PaddingMode, PerAxis
from jaxconv._problem import PASSES, Problem
from jaxconv._table import Table


@dataclasses.dataclass(frozen=True)
class Step:
    """How one pass is computed."""

    name: str
    lowering: str
    gemm: Shape | None = None  # (GEMMs, M, K, N) in one block
    blocks: int = 0
    workspace: int = 0
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # what autotune measured

    def cells(self) -> list[str]:
        gemm = "-"
        if self.gemm:
            count, *sizes = self.gemm
            gemm = (f"{count} of " if count > 1 else "") + "x".join(map(str, sizes))
        ranking = sorted(self.seconds, key=self.seconds.__getitem__)
        return [
            self.name,
            self.lowering,
            gemm,
            str(self.blocks),
            f"{self.workspace / 2**20:.2f} MiB",
            ", ".join(f"{name} {1e3 * self.seconds[name]:.3g}" for name in ranking),
        ]


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Table):
    """The three passes of one convolution. Prints as a table, in a terminal or a notebook."""

    steps: tuple[Step, ...]

    def _rows(self) -> list[list[str]]:
        header = ["pass", "lowering", "GEMM (MxKxN)", "blocks", "workspace"]
        table = [[*header, "measured, ms"], *(step.cells() for step in self.steps)]
        measured = any(step.seconds for step in self.steps)
        return table if measured else [row[:-1] for row in table]


def explain(
    x: ArrayLike | jax.ShapeDtypeStruct,
    kernel: ArrayLike | jax.ShapeDtypeStruct,
    *,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str = "channels_last",
    groups: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: str = "auto",
    workspace: int | None = None,
    exact: bool = True,
    custom_vjp: bool = True,
) -> Plan:
    """Shows how `conv` and its two gradients would run on the default device.

    >>> import jax, jaxconv
    >>> x = jax.ShapeDtypeStruct((8, 56, 56, 64), "float32")
    >>> kernel = jax.ShapeDtypeStruct((3, 3, 64, 64), "float32")
    >>> jaxconv.explain(x, kernel, padding="SAME", algorithm="im2col", workspace=2**22)
    pass             lowering  GEMM (MxKxN)  blocks  workspace
    forward          im2col    1568x576x64   16      3.45 MiB
    input gradient   im2col    1568x576x64   16      3.45 MiB
    kernel gradient  im2col    576x1568x64   16      3.45 MiB

    It takes the arguments of `conv`, with `jax.ShapeDtypeStruct` allowed in place of arrays. The
    plan is for reading: its fields, and what `"auto"` picks, may change between releases.
    """
    x, kernel = as_array("x", x), as_array("kernel", kernel)
    problem, axes = forward_problem(
        x,
        kernel,
        (stride, padding, dilation, padding_mode),
        layout,
        Compute(groups, precision, preferred_element_type, algorithm, workspace, exact),
    )
    return plan(problem, axes.split("x", x.shape)[0])


def plan(p: Problem, batch: Shape) -> Plan:
    """The pass `p`, then the two that compute its gradients."""
    p = p.replace(batch=math.prod(batch), platform=_autotune.default_device().platform)
    # A gradient has its operand's type, and takes a cotangent of the result's type.
    backward = p.replace(dtype=p.operand_dtype, operand_dtype=wider(p.operand_dtype, p.dtype))
    problems = [p, *(backward.replace(op=op) for op in PASSES if op is not p.op)]
    return Plan(tuple(_step(zero_padded(each)) for each in problems))


def _step(p: Problem) -> Step:
    if p.empty:
        return Step(p.op.value, "none")
    name = _plan.choose(p)
    schedule = _lowerings.schedule(name, p)
    return Step(
        p.op.value,
        name,
        schedule.gemm,
        schedule.blocks.count,
        schedule.workspace,
        _plan.measurements(p),
    )
