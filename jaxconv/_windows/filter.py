"""The engine of the filters: arrays with no channel axes, whose result has their shape.

A filter brings only its step. The engine adds the padding, long rows, slices that keep the memory
bound, and JAX's derivative of the step.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxconv._arrays.loops import materialize
from jaxconv._arrays.padding import extend, padded
from jaxconv._arrays.walk import long_rows
from jaxconv._primitive import windowed
from jaxconv._primitive.operation import gathered
from jaxconv._spec import Axis, Geometry, Target, dtypes


@dataclasses.dataclass(frozen=True)
class Filter:
    """`step(images, windows, target, *options, *numbers)` gives each window's result.

    The images are `(N, *size, 1)` and hold their padding, and 16-bit floats come as float32.
    """

    step: Callable[..., Array]
    dtype: np.dtype  # of the result
    options: tuple[Any, ...] = ()  # These are static, where `numbers` may be traced.
    images: int = 0  # For a step of many passes: slices then leave room for this many images.
    # Whether the step computes in float64, even with x64 off. It then has no derivative.
    in_float64: bool = False

    def __call__(self, x: Array, g: Geometry, fill: Any, *numbers: Any) -> Array:
        """The filter over `g`, which covers every axis of `x`. Zero padding reads as `fill`."""
        if x.size == 0:
            return x.astype(self.dtype)
        if x.ndim == 0:
            return self(x[None], Geometry((Axis(1, 1),)), fill, *numbers)[0]
        wide = Geometry(tuple(a for a in g.axes if not a.plain))
        wide.check_copy(wide.reach, 2**21 if self.in_float64 else 2**22).check()
        with jax.enable_x64(True) if self.in_float64 else nullcontext():
            return _run(self, g, x, fill, *numbers)

    def program(self, target: Target, g: Geometry, x: Array, *numbers: Array) -> list[Array]:
        dtype = np.dtype(np.float64) if self.in_float64 else dtypes.widened(x.dtype)
        with dtypes.enabled(dtype):
            first = int(x.shape[0] != 1)  # With a batch axis of 1, XLA pads more slowly.
            images = extend(x if first else x[0], g, first)
            if dtype != x.dtype:  # Fused with the padding, the conversion would not be vectorised.
                images = materialize(lambda a: a.astype(dtype), target, images)
            images = padded(images, g.extended(), numbers[0], first)
            rows, _ = long_rows(g.unpadded(), 1, least=math.inf)
            images = images.reshape(x.shape[0], *rows.size, 1)
            return [self.step(images, rows, target, *self.options, *numbers[1:]).reshape(x.shape)]

    def held(self, itemsize: int, _: Target, g: Geometry) -> int:
        """A padded copy and part of another. A narrow type also needs its result in float32."""
        size = itemsize * 3 // 2 if itemsize >= 4 else 16
        return g.reach * (88 if self.in_float64 else max(size, 4 * self.images))


def without_batch(g: Geometry, x: Array) -> tuple[Geometry, Array]:
    """The windows from the first axis that has any, and `x`, whole along those axes."""
    first = next((i for i, a in enumerate(g.axes) if not a.plain), g.rank - 1)
    return Geometry(g.axes[first:]), gathered(x, range(first, g.rank))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(f: Filter, g: Geometry, x: Array, *numbers: Array) -> Array:
    g, x = without_batch(g, x)
    operands, roles = (x, *numbers), f"x{'-' * len(numbers)}y"
    if f.in_float64:
        operands = jax.lax.stop_gradient((operands[0], *(a.astype(np.float64) for a in numbers)))
    cell, held = windowed.Cell(g.size, f.dtype), functools.partial(f.held, x.dtype.itemsize)
    return windowed.run("filtering", f.program, g, roles, cell, *operands, held=held)
