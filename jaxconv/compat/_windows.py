"""lax's window options, checked."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array, lax

from jaxconv._ops.options import padding_pairs, per_axis, require_static
from jaxconv._spec.axis import spans
from jaxconv._spec.sizes import Shape


@dataclasses.dataclass(frozen=True)
class Windows:
    """lax's window options. Padding applies to the input after `lhs_dilation`."""

    stride: Shape
    padding: tuple[Shape, ...]
    lhs_dilation: Shape
    rhs_dilation: Shape

    @classmethod
    def parse(
        cls,
        size: Shape,
        kernel: Shape,
        stride: Any,
        padding: Any,
        lhs_dilation: Any,
        rhs_dilation: Any,
    ) -> "Windows":
        require_static(size)
        rank = len(kernel)
        stride, padding, lhs_dilation, rhs_dilation = map(
            listed, (stride, padding, lhs_dilation, rhs_dilation)
        )
        stride = per_axis("window_strides", stride, rank, 1)
        inflation = per_axis("lhs_dilation", 1 if lhs_dilation is None else lhs_dilation, rank, 1)
        dilation = per_axis("rhs_dilation", 1 if rhs_dilation is None else rhs_dilation, rank, 1)
        if isinstance(padding, str):
            if max(inflation, default=1) > 1:
                raise ValueError(
                    f"padding={padding!r} cannot be combined with lhs_dilation={inflation}. Give "
                    "(low, high) pairs, or use conv_transpose."
                )
            padding = lax.padtype_to_pads(size, spans(kernel, dilation), stride, padding)
        return cls(stride, padding_pairs(padding, rank), inflation, dilation)

    @property
    def inflates(self) -> bool:
        return any(d > 1 for d in self.lhs_dilation)

    def out(self, size: Shape, kernel: Shape) -> Shape:
        """The result's spatial shape: 0 where no window fits."""
        padded = [max(n, 0) + sum(p) for n, p in zip(spans(size, self.lhs_dilation), self.padding)]
        if min(padded, default=0) < 0:
            raise ValueError(f"padding={self.padding} crops more than an input of size {size} has.")
        axes = zip(padded, spans(kernel, self.rhs_dilation), self.stride)
        return tuple(max((n - span) // s + 1, 0) for n, span, s in axes)


def listed(option: Any) -> Any:
    """lax takes any iterable for an option, such as `zip(low, high)`."""
    if isinstance(option, Iterable) and not isinstance(option, str | np.ndarray | Array):
        return tuple(map(listed, option))
    return option
