"""The arguments of a streaming step, checked and turned into those of a convolution."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._ops.layout import Layout
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import axis_paddings, is_sequence, per_axis, require_static
from jaxconv._spec import Axis, Shape, dtypes


class PackedState(NamedTuple):
    """The state of a packed stream: its last inputs, and the id of its last step.

    `ids` has the batch's shape. Where it is None, the next step continues the same segment.
    """

    inputs: Any
    ids: Any


# Pickles and exported programs store this name.
PackedState.__module__ = "jaxconv"
jax.export.register_namedtuple_serialization(PackedState, serialized_name="jaxconv.PackedState")


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A chunk and its options. `steps`, `stride` and `span` are along time, the first axis."""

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
        span, *other_spans = (Axis(0, k, 1, d).span for k, d in zip(taps, dilations))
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
            axis_paddings(padding, (span,))  # Refuses a misspelt name, even in 1-D.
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

    def checked_state(self, state: Any, history: int, formula: str) -> PackedState:
        """Any form of state as a pair, with None for what it does not give."""
        inputs, ids = state if is_pair(state) else (state, None)
        inputs = None if inputs is None else as_array("state", inputs)
        if inputs is not None and inputs.shape != self._shape(history):
            raise ValueError(
                f"state must hold the last {formula} = {history} inputs, in shape "
                f"{self._shape(history)}, got {inputs.shape}. Start with state=None."
            )
        return PackedState(inputs, self._ids("state.ids", ids, "example", ()))

    def checked_ids(self, segment_ids: Any) -> Any:
        if segment_ids is not None and self.stride != 1:
            raise ValueError(f"segment_ids need stride=1 on time, got {self.stride}.")
        return self._ids("segment_ids", segment_ids, "step", (self.steps,))

    def _ids(self, name: str, value: Any, each: str, time: Shape) -> Any:
        if value is None:
            return None
        ids = as_array(name, value)
        expected = (*self.axes.split(self.name, self.array.shape)[0], *time)
        if dtypes.kind(ids.dtype) > dtypes.INTEGER:
            raise TypeError(f"{name} must be integers, such as int32, got {ids.dtype}.")
        if ids.shape != expected:
            raise ValueError(
                f"{name} must have one id per {each}, in shape {expected}, got {ids.shape}."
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


def is_pair(state: Any) -> bool:
    return isinstance(state, tuple) and len(state) == 2


def _time_first(name: str, value: Any, rank: int) -> Shape:
    return per_axis(name, value if is_sequence(value) else (value, *[1] * (rank - 1)), rank, 1)
