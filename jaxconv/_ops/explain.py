"""`explain`, and the plan that it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxconv._ops.arguments import Compute, layer_problem
from jaxconv._ops.chunks import Chunk
from jaxconv._ops.layout import Layout
from jaxconv._ops.names import Algorithm, LayoutName, Padding, PaddingMode, PerAxis, Sizes
from jaxconv._ops.operands import type_of
from jaxconv._ops.options import choice
from jaxconv._ops.table import Table
from jaxconv._planner.autotune import default_device
from jaxconv._planner.choose import plan
from jaxconv._planner.plan import Plan
from jaxconv._primitive.operation import parts_per_axis
from jaxconv._spec import MIB, PASSES, PLATFORMS, Problem, Shape, Target, Task
from jaxconv._spec.dtypes import are_mixed_bytes, wider

_PLATFORMS = {name: name for name in PLATFORMS} | {"cuda": "gpu", "rocm": "gpu"}


@dataclasses.dataclass(frozen=True)
class Step:
    """How one pass is computed."""

    name: str
    lowering: str
    rewrites: tuple[str, ...]
    gemm: Shape | None  # (GEMMs, M, K, N) in one block
    blocks: int
    workspace: int  # bytes of one block
    copies: int  # bytes of padded, converted or transposed whole arrays
    reason: str
    seconds: Mapping[str, float]  # what autotune measured

    @classmethod
    def of(cls, plan: Plan, channels_first: bool) -> "Step":
        names, s = tuple(rewrite.name for rewrite in plan.rewrites), plan.schedule
        transposed = channels_first * _transposed_bytes(plan.task)
        names = ("images transposed",) * bool(transposed) + names
        blocks = plan.repeats * s.blocks.count * (not plan.task.empty)
        costs = (s.gemm, blocks, s.workspace, plan.copies + transposed)
        return cls(plan.task.op.value, plan.lowering, names, *costs, plan.reason, plan.seconds)

    def cells(self) -> dict[str, str]:
        gemm = "-"
        if self.gemm:
            count, *sizes = self.gemm
            gemm = (f"{count} of " if count > 1 else "") + "x".join(map(str, sizes))
        ranking = sorted(self.seconds, key=self.seconds.__getitem__)
        return {
            "pass": self.name,
            "lowering": self.lowering,
            "rewrites": ", ".join(self.rewrites) or "-",
            "GEMM (MxKxN)": gemm,
            "blocks": str(self.blocks),
            "workspace": f"{self.workspace / MIB:.2f} MiB",
            "copies": f"{self.copies / MIB:.2f} MiB",
            "reason": self.reason,
            "measured, ms": ", ".join(f"{name} {1e3 * self.seconds[name]:.3g}" for name in ranking),
        }


def _transposed_bytes(p: Task) -> int:
    """The size of the images whose channels must be moved last. An axis of size 1 moves nothing."""
    sides = {"x": (p.channels, p.geometry.pixels), "y": (p.features, p.geometry.windows)}
    return sum(p.nbytes(role) for role, sizes in sides.items() if min(sizes) > 1)


def _annotated(p: Problem, batch: Shape, target: Target) -> Plan:
    """The plan. Where `exact=False` should be faster, its reason says so."""
    chosen = plan(p, batch, target)
    if p.exact and p.algorithm == "auto":
        inexact = plan(p.replace(exact=False), batch, target)
        if not inexact.exact:
            hint = f"{inexact.lowering!r} should be faster, with exact=False"
            return chosen.replace(reason=f"{chosen.reason}; {hint}")
    return chosen


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Table):
    """The three passes of one convolution. Prints as a table, in a terminal or a notebook."""

    steps: tuple[Step, ...]

    @classmethod
    def of(
        cls, p: Problem, batch: Shape, target: Target, channels_first: bool = False
    ) -> "Explanation":
        """The pass `p`, then the two that compute its gradients."""
        # A gradient has its operand's type, and takes a cotangent of the result's type.
        backward = p.replace(dtype=p.operand_dtype, operand_dtype=wider(p.operand_dtype, p.dtype))
        backward = backward.replace(mixed_bytes=False)
        problems = [p, *(backward.replace(op=op) for op in PASSES if op is not p.op)]
        plans = (_annotated(each, batch, target) for each in problems)
        return cls(tuple(Step.of(each, channels_first) for each in plans))

    def _records(self) -> list[dict[str, str]]:
        return [step.cells() for step in self.steps]


def explain(
    x: ArrayLike | jax.ShapeDtypeStruct,
    kernel: ArrayLike | jax.ShapeDtypeStruct,
    *,
    transposed: bool = False,
    output_shape: Sizes | None = None,
    output_padding: PerAxis = 0,
    segment_ids: ArrayLike | jax.ShapeDtypeStruct | None = None,
    platform: Literal["cpu", "gpu", "tpu", "cuda", "rocm"] | None = None,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
    groups: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Explanation:
    """Shows how a convolution and its two gradients would run, and why.

    >>> import jax, jaxconv
    >>> x = jax.ShapeDtypeStruct((8, 56, 56, 64), "float32")
    >>> kernel = jax.ShapeDtypeStruct((3, 3, 64, 64), "float32")
    >>> jaxconv.explain(x, kernel, padding="SAME", algorithm="im2col", platform="cpu")
    pass             lowering  rewrites  GEMM (MxKxN)  blocks  workspace  copies    reason
    forward          im2col    -         1568x576x64   16      3.45 MiB   0.00 MiB  it was named
    input gradient   im2col    mirrored  1568x576x64   16      3.45 MiB   0.14 MiB  it was named
    kernel gradient  im2col    -         576x1568x64   16      3.45 MiB   0.00 MiB  it was named

    The table is for reading: its fields, and what `"auto"` picks, may change between releases.

    Args:
        x: As in `conv`, or a `jax.ShapeDtypeStruct`. If it has a sharding, the plan is for one
            shard of a program on those devices.
        kernel: Likewise.
        transposed: Whether to explain `conv_transpose`, with `x` as its `y`. The first row is then
            the input gradient, which is what that function computes.
        output_shape: As in `conv_transpose`.
        output_padding: As in `conv_transpose`.
        segment_ids: If given, the layer is `causal_conv_step` on packed sequences, with no state.
            `stride`, `padding` and `dilation` then mean what they mean there.
        platform: `"cpu"`, `"gpu"` (or `"cuda"`, `"rocm"`) or `"tpu"`, which need not be present.
            By default that of the default device.

    The other options are those of `conv`.
    """
    if callable(x):
        raise TypeError(
            f"explain takes one layer's input and kernel, got a {type(x).__name__}. For a model "
            "or a function, call jaxconv.swap(model).explain(x)."
        )
    x, kernel = type_of("x", x), type_of("kernel", kernel)
    window: tuple[Any, ...] = (stride, padding, dilation, padding_mode)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    if segment_ids is not None:
        if transposed or padding_mode != "zeros":
            raise ValueError("segment_ids take neither transposed=True nor a padding_mode.")
        chunk = Chunk.parse("x", x, kernel, window[:3], layout)
        chunk.checked_ids(segment_ids)
        window = chunk.window(chunk.span - 1, 0)
    if not transposed and (output_shape is not None or np.any(output_padding)):
        raise ValueError("output_shape and output_padding are for transposed=True.")
    size = (output_shape, output_padding) if transposed else None
    problem, axes = layer_problem(x, kernel, window, layout, compute, size)
    problem = axes.with_kernel_form(problem).replace(
        packed=segment_ids is not None, mixed_bytes=are_mixed_bytes(x.dtype, kernel.dtype)
    )
    named = None if platform is None else _PLATFORMS[choice("platform", platform, _PLATFORMS)]
    batch, target = axes.split("x", x.shape)[0], _target(x, kernel, axes, named)
    return Explanation.of(problem, batch, target, axes.channels_first)


def _target(x: Any, kernel: Any, axes: Layout, platform: str | None) -> Target:
    """The target that a program would have, if it took these operands."""
    shardings = [
        None if isinstance(a, jax.core.Tracer) else getattr(a, "sharding", None)
        for a in (x, kernel)
    ]
    devices = max((s.num_devices for s in shardings if s is not None), default=1)
    _, spatial, _ = axes.split("x", tuple(parts_per_axis(jax.typeof(x))))
    return Target(platform or default_device().platform, max(devices, 1), max(spatial) > 1)
