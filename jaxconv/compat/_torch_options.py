"""PyTorch's arguments, checked."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxconv._ops.options import per_axis
from jaxconv._spec.sizes import Shape

Ints = int | Sequence[int]


def ints(name: str, value: Any, rank: int, least: int) -> Shape:
    """PyTorch also repeats a sequence of one."""
    single = isinstance(value, Sequence) and len(value) == 1
    return per_axis(name, value[0] if single else value, rank, least)


def window_options(rank: int, stride: Ints, padding: Ints, dilation: Ints) -> dict[str, Any]:
    return {
        "stride": ints("stride", stride, rank, 1),
        "padding": ints("padding", padding, rank, 0),
        "dilation": ints("dilation", dilation, rank, 1),
    }


def check_ndim(name: str, a: Array, *allowed: int) -> None:
    if a.ndim not in allowed:
        raise ValueError(f"{name} must have {' or '.join(map(str, allowed))} axes, got {a.shape}.")


def named(function: Callable[..., Array], name: str) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`torch.nn.functional.{name}`. {function.__doc__}"
    return function
