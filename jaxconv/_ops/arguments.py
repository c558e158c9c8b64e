"""From the operands and options of a pass to its checked `Problem`."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._ops.layout import Layout
from jaxconv._ops.options import Window, choice, integer
from jaxconv._planner.choose import check_algorithm
from jaxconv._spec import Geometry, Op, Problem, dtypes, is_symbolic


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
    value, kind = np.asarray(jax.device_get(value)), dtypes.kind(dtype)
    with np.errstate(all="ignore"):
        fill = (value if kind == dtypes.COMPLEX else value.real).astype(dtype)
    given, stored = complex(value), complex(fill)
    # A float may round, also to infinity. But some small floats have no infinity or NaN.
    rounds = kind == dtypes.FLOAT and not given.imag and np.isnan(given) == np.isnan(stored)
    rounds = rounds and (not np.isfinite(stored) or abs(given) <= float(jnp.finfo(dtype).max))
    if not (kind == dtypes.COMPLEX or rounds or value.item() == fill.item()):
        raise ValueError(
            f"fill_value={value} is not a value of {dtype}. Pass a dtype that holds it."
        )
    return fill if any(fill.tobytes()) else None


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


def read_image(x: Any, kernel_size: Any, window: Any, layout: Any) -> tuple[Geometry, Layout]:
    """The windows over `x`. `window` is `(stride, padding, dilation, padding_mode)`."""
    windows = Window.parse(kernel_size, *window)
    axes = Layout.parse(layout, windows.rank)
    return windows.over(axes.split("x", x.shape)[1]), axes


def layer_problem(
    image: Any, kernel: Any, window: Any, layout: Any, compute: Compute, size: Any = None
) -> tuple[Problem, Layout]:
    """A layer's forward pass, or its transpose if `size` is `(output_shape, output_padding)`."""
    op, g, channels, axes = read_layer(image, kernel, window, layout, compute.groups, size)
    return pass_problem(op, g.check(), *channels, (image, kernel), compute), axes


def read_layer(
    image: Any, kernel: Any, window: Any, layout: Any, groups: int, size: Any
) -> tuple[Op, Geometry, tuple[int, int], Layout]:
    """The pass, its unchecked windows, and the channels into and out of the forward layer."""
    axes = Layout.parse(layout, kernel.ndim - 2)
    kernel_size, group_channels, features = axes.split_kernel(kernel.shape)
    _, given, found = axes.split("y" if size else "x", image.shape)
    windows, channels = Window.parse(kernel_size, *window), group_channels * groups
    if not size and found != channels:
        raise ValueError(
            f"x of shape {image.shape} has {found} channels, but a kernel of shape {kernel.shape} "
            f"with groups={groups} takes {channels}. Check groups and layout."
        )
    if size and found != features:
        raise ValueError(
            f"y has {found} channels, but a kernel of shape {kernel.shape} has {features} output "
            "channels. Pass the forward convolution's kernel."
        )
    op, source = (Op.INPUT_GRAD, windows.source(given, *size)) if size else (Op.FORWARD, given)
    return op, windows.place(source), (channels, features), axes


def pass_problem(
    op: Op, g: Geometry, channels: int, features: int, operands: tuple[Any, Any], compute: Compute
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
    operand_dtype, dtype = dtypes.pass_types(*operands, compute.preferred_element_type)
    given = max(map(dtypes.of, operands), key=dtypes.kind)
    summed, planning = dtypes.accumulator(operand_dtype, dtype), vars(compute.planning)
    precision = dtypes.precision_for(compute.precision, given, summed)
    problem = Problem(
        op, g, channels, dtype, operand_dtype, features, groups, precision, **planning
    )
    check_algorithm(problem)
    return problem
