"""From the operands and options of a pass to its checked `Problem`."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxconv import _dtypes, _plan
from jaxconv._geometry import Geometry
from jaxconv._layout import Layout
from jaxconv._options import Window, integer
from jaxconv._problem import Op, Problem


class Compute(NamedTuple):
    """The options that only the passes take, as the user gave them."""

    groups: Any
    precision: Any
    preferred_element_type: Any
    algorithm: Any
    workspace: Any


def as_array(name: str, value: Any) -> Any:
    """`value` if it has a shape and a dtype. Lists are refused, as in `jax.numpy`."""
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    raise TypeError(f"{name} must be an array, got {type(value).__name__}. Use jnp.asarray.")


def forward_problem(
    x: Any, kernel: Any, window: tuple[Any, ...], layout: Any, compute: Compute
) -> tuple[Problem, Layout]:
    """`window` is `(stride, padding, dilation, padding_mode)`."""
    axes = Layout.parse(layout, kernel.ndim - 2)
    kernel_size, group_channels, features = axes.split_kernel(kernel.shape)
    _, size, channels = axes.split("x", x.shape)
    groups = integer("groups", compute.groups, 1)
    if channels != group_channels * groups:
        raise ValueError(
            f"x of shape {x.shape} has {channels} channels, but a kernel of shape {kernel.shape} "
            f"with groups={groups} takes {group_channels * groups}. Check groups and layout."
        )
    geometry = Window.parse(kernel_size, *window).over(size)
    return pass_problem(Op.FORWARD, geometry, channels, features, (x, kernel), compute), axes


def pass_problem(
    op: Op,
    geometry: Geometry,
    channels: int,
    features: int,
    operands: tuple[Any, Any],
    compute: Compute,
) -> Problem:
    groups = integer("groups", compute.groups, 1)
    if channels % groups or features % groups:
        raise ValueError(
            f"groups={groups} must divide both the {channels} input channels and the {features} "
            "output channels."
        )
    operand_dtype, dtype = _dtypes.pass_types(*operands, compute.preferred_element_type)
    problem = Problem(
        op,
        geometry,
        channels,
        dtype,
        features,
        groups,
        _dtypes.precision(compute.precision),
        _plan.parse_algorithm(compute.algorithm),
        parse_workspace(compute.workspace),
        operand_dtype=operand_dtype,
    )
    _plan.check_algorithm(problem)
    return problem


def parse_workspace(workspace: Any) -> int | None:
    return None if workspace is None else integer("workspace", workspace, 1, 2**63)
