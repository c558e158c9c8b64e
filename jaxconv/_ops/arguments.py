"""From the operands and options of a pass to its checked `Problem`."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._ops.layout import Layout
from jaxconv._ops.options import Window, choice, integer
from jaxconv._planner.choose import check_algorithm
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Op, Problem
from jaxconv._spec.sizes import Shape, is_symbolic

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


@dataclasses.dataclass(frozen=True)
class Planning:
    """The options that steer the planner. `swap` and `compat` add them to others' signatures."""

    algorithm: str
    workspace: int | None
    exact: bool

    @classmethod
    def parse(cls, algorithm: Any, workspace: Any, exact: Any) -> "Planning":
        if not isinstance(exact, bool | np.bool_):
            raise TypeError(f"exact must be True or False, and static, got {exact!r}.")
        workspace = None if workspace is None else integer("workspace", workspace, 1, 2**63)
        algorithm = choice("algorithm", algorithm, ("auto", "autotune", *LOWERINGS))
        return cls(algorithm, workspace, bool(exact))


@dataclasses.dataclass(frozen=True)
class Compute:
    """The options that only the passes take."""

    groups: int
    precision: Any
    preferred_element_type: Any  # Checked against the operands' types.
    planning: Planning
    eager: bool = dataclasses.field(default_factory=lambda: get_opaque_trace_state() == _UNTRACED)

    @classmethod
    def parse(
        cls, groups: Any, precision: Any, preferred: Any, algorithm: Any, workspace: Any, exact: Any
    ) -> "Compute":
        groups, precision = integer("groups", groups, 1), dtypes.precision(precision)
        return cls(groups, precision, preferred, Planning.parse(algorithm, workspace, exact))


def checked_fill(value: Any, dtype: np.dtype) -> Any:
    """`fill_value` checked against the result's type, or None for plain zeros."""
    if (
        not isinstance(value, numbers.Number | np.generic | np.ndarray | jax.Array)
        or getattr(value, "shape", ()) != ()
    ):
        raise TypeError(f"fill_value must be a scalar, got {value!r}.")
    if isinstance(value, jax.core.Tracer):
        return value
    value = np.asarray(jax.device_get(value))
    number = value.item()
    if dtypes.kind(dtype) <= dtypes.INTEGER:
        least, most = (0, 1) if dtype.kind == "b" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        fits = not isinstance(number, complex) and least <= number <= most and number % 1 == 0
    else:
        fits = dtypes.kind(dtype) == dtypes.COMPLEX or _rounds_to(number, dtype)
    if not fits:
        raise ValueError(
            f"fill_value={value} is not a value of {dtype}. Pass a dtype that holds it."
        )
    fill = value.astype(dtype)
    return fill if any(fill.tobytes()) else None


def _rounds_to(number: Any, dtype: np.dtype) -> bool:
    """Whether `dtype` holds `number` up to rounding. Some small floats have no infinity or NaN."""
    if isinstance(number, complex):
        return False
    with np.errstate(over="ignore"):
        stored = float(np.asarray(float(number)).astype(dtype))
    if math.isnan(number) or math.isnan(stored):
        return math.isnan(number) and math.isnan(stored)
    return math.isinf(stored) or abs(number) <= float(jnp.finfo(dtype).max)


def fill_for(name: str, value: Any, dtype: np.dtype) -> Any:
    """SciPy's value to pad with, as a scalar of `dtype`. A fraction is cut off, not refused."""
    traced = isinstance(value, jax.core.Tracer)
    fill = value if traced else np.asarray(jax.device_get(value))
    fits = fill.size == 1 and (jnp.issubdtype(fill.dtype, jnp.number) or fill.dtype == bool)
    fits = fits and (dtypes.kind(dtype) == dtypes.COMPLEX or not jnp.iscomplexobj(fill))
    if fits and not traced and dtypes.kind(dtype) == dtypes.INTEGER:
        fits = jnp.iinfo(dtype).min - 1 < fill.item() < jnp.iinfo(dtype).max + 1
    if not fits:
        raise ValueError(
            f"{name} must be one number that {dtype} can hold, got {value!r}. Pass one that it "
            "can, or convert the input to a wider type."
        )
    return fill.astype(dtype).reshape(())


class Operands(NamedTuple):
    """What an image, a kernel and the window options say once they are checked together."""

    axes: Layout
    window: Window
    size: Shape  # of the image
    channels: tuple[int, int]  # into and out of the forward convolution


def read_layer(
    name: str, image: Any, kernel: Any, window: Any, layout: Any, groups: Any
) -> Operands:
    """`name` is "x" for a layer's input, and "y" for a transposed layer's.

    `window` is `(stride, padding, dilation, padding_mode)`.
    """
    axes = Layout.parse(layout, kernel.ndim - 2)
    kernel_size, group_channels, features = axes.split_kernel(kernel.shape)
    _, size, found = axes.split(name, image.shape)
    channels = group_channels * integer("groups", groups, 1)
    operands = Operands(axes, Window.parse(kernel_size, *window), size, (channels, features))
    if name == "x" and found != channels:
        raise ValueError(
            f"x of shape {image.shape} has {found} channels, but a kernel of shape {kernel.shape} "
            f"with groups={groups} takes {channels}. Check groups and layout."
        )
    if name == "y" and found != features:
        raise ValueError(
            f"y has {found} channels, but a kernel of shape {kernel.shape} has {features} output "
            "channels. Pass the forward convolution's kernel."
        )
    return operands


def forward_problem(
    x: Any, kernel: Any, window: Any, layout: Any, compute: Compute
) -> tuple[Problem, Layout]:
    axes, windows, size, channels = read_layer("x", x, kernel, window, layout, compute.groups)
    return pass_problem(Op.FORWARD, windows.over(size), *channels, (x, kernel), compute), axes


def transposed_problem(
    y: Any, kernel: Any, size: Any, window: Any, layout: Any, compute: Compute
) -> tuple[Problem, Layout]:
    """`size` is `(output_shape, output_padding)`."""
    axes, windows, out, channels = read_layer("y", y, kernel, window, layout, compute.groups)
    geometry = windows.over(windows.source(out, *size))
    return pass_problem(Op.INPUT_GRAD, geometry, *channels, (y, kernel), compute), axes


def pass_problem(
    op: Op,
    geometry: Geometry,
    channels: int,
    features: int,
    operands: tuple[Any, ...],
    compute: Compute,
) -> Problem:
    groups = compute.groups
    if is_symbolic(channels) or is_symbolic(features):
        raise TypeError(
            f"only batch axes may be symbolic, but the channels are {channels} and {features}."
        )
    if channels % groups or features % groups:
        raise ValueError(
            f"groups={groups} must divide both the {channels} input channels and the {features} "
            "output channels."
        )
    operand_dtype, dtype = dtypes.pass_types(
        operands[0], operands[1], compute.preferred_element_type
    )
    given = max(map(dtypes.of, operands), key=dtypes.kind)
    problem = Problem(
        op,
        geometry,
        channels,
        dtype,
        operand_dtype,
        features,
        groups,
        dtypes.precision_for(compute.precision, given, dtypes.accumulator(operand_dtype, dtype)),
        **vars(compute.planning),
        eager=compute.eager,
    )
    check_algorithm(problem)
    return problem
