"""PyTorch's arguments, checked."""

from collections.abc import Sequence
from typing import Any

from jaxconv._ops.names import Operand
from jaxconv._ops.options import per_axis
from jaxconv._spec import Shape, is_symbolic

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


def check_ndim(name: str, a: Operand, *allowed: int) -> None:
    if a.ndim not in allowed:
        raise ValueError(f"{name} must have {' or '.join(map(str, allowed))} axes, got {a.shape}.")


def spatial_size(input: Operand, rank: int) -> Shape:
    size = input.shape[-rank:]
    if any(map(is_symbolic, size)):
        raise TypeError(f"only batch and channel axes may be symbolic, got {input.shape}.")
    if 0 in size:
        raise ValueError(f"input must have no empty spatial axis, got {input.shape}.")
    return size
