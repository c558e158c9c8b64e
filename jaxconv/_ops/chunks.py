"""The arguments of a streaming step, checked and turned into those of a convolution."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._ops.arguments import as_array
from jaxconv._ops.layout import Layout
from jaxconv._ops.options import axis_paddings, is_sequence, per_axis, require_static
from jaxconv._spec import dtypes
from jaxconv._spec.axis import spans
from jaxconv._spec.sizes import Shape


@dataclasses.dataclass(frozen=True)
class Chunk:
    """`steps`, `stride` and `span` are along time, the first spatial axis."""

    name: str
    array: Any
    axes: Layout
    steps: int
    span: int
    strides: Shape
    dilations: Shape
    padding: tuple[Any, ...]  # of the other axes

    @classmethod
    def parse(cls, name: str, array: Any, kernel: Any, window: Any, layout: Any) -> "Chunk":
        """`window` is `(stride, padding, dilation)`."""
        (stride, padding, dilation), rank = window, kernel.ndim - 2
        axes = Layout.parse(layout, rank)
        taps, _, _ = axes.split_kernel(kernel.shape)
        _, size, _ = axes.split(name, array.shape)
        require_static(size)
        strides = _time_first("stride", stride, rank)
        dilations = _time_first("dilation", dilation, rank)
        span, *other_spans = spans(taps, dilations)
        if span < strides[0]:
            raise ValueError(
                f"stride={strides[0]} would skip steps, since a window spans only {span}. Use a "
                f"stride of at most {span}, or a kernel of at least {strides[0]} steps."
            )
        if is_sequence(padding) and len(padding) != rank - 1:
            raise ValueError(
                f"padding is for the {rank - 1} spatial axes after time, which is padded causally, "
                f"got {padding!r}. Write {[(1, 1)] * (rank - 1) or 'SAME'!r}, for example."
            )
        if isinstance(padding, str):
            axis_paddings(
                padding, (span,)
            )  # A misspelt name is refused where no axis takes it too.
        others = axis_paddings(padding, tuple(other_spans))
        return cls(name, array, axes, size[0], span, strides, dilations, others)

    @property
    def stride(self) -> int:
        return self.strides[0]

    def window(self, low: int, high: int) -> tuple[Any, ...]:
        """The options of a convolution that pads time by `(low, high)`."""
        return self.strides, ((low, high), *self.padding), self.dilations, "zeros"

    def require_whole_strides(self) -> None:
        if extra := self.steps % self.stride:
            fewer = self.steps - extra
            raise ValueError(
                f"{self.name} has {self.steps} steps, but a chunk must hold a multiple of "
                f"stride={self.stride}, such as {f'{fewer} or ' if fewer else ''}"
                f"{fewer + self.stride}. Keep the rest for the next chunk, or pad the last one."
            )

    def checked_state(self, state: Any, history: int, formula: str) -> Any:
        if state is None:
            return None
        state = as_array("state", state)
        if state.shape != self._shape(history):
            raise ValueError(
                f"state must hold the last {formula} = {history} inputs, in shape "
                f"{self._shape(history)}, got {state.shape}. Start with state=None."
            )
        return state

    def checked_ids(self, segment_ids: Any) -> Any:
        ids = as_array("segment_ids", segment_ids)
        expected = (*self.axes.split(self.name, self.array.shape)[0], self.steps)
        if self.stride != 1:
            raise ValueError(f"segment_ids need stride=1 on time, got {self.stride}.")
        if dtypes.kind(ids.dtype) > dtypes.INTEGER:
            raise TypeError(f"segment_ids must be integers, such as int32, got {ids.dtype}.")
        if ids.shape != expected:
            raise ValueError(
                f"segment_ids must have one id per step, in shape {expected}, got {ids.shape}."
            )
        return ids

    def joined(self, state: Any, least: int) -> tuple[jax.ShapeDtypeStruct, int]:
        """What the convolution reads, and how many of its steps come from the state.

        An empty chunk has no room for a window, so it stands for `least` steps and no state.
        """
        dtype = self.array.dtype if state is None else jnp.result_type(self.array, state)
        has_state = state is not None and self.steps > 0
        known = self.axes.split("state", state.shape)[1][0] if has_state else 0
        return jax.ShapeDtypeStruct(self._shape(known + (self.steps or least)), dtype), known

    def _shape(self, steps: int) -> Shape:
        batch, (_, *size), channels = self.axes.split(self.name, self.array.shape)
        return self.axes.join(batch, (steps, *size), channels)


def _time_first(name: str, value: Any, rank: int) -> Shape:
    return per_axis(name, value if is_sequence(value) else (value, *[1] * (rank - 1)), rank, 1)
