"""`torch.nn.functional.interpolate`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxconv._ops.names import Operand
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import each_axis, per_axis
from jaxconv._ops.programs import compiled
from jaxconv._ops.resample import adaptive, band
from jaxconv._ops.resample.steps import resample
from jaxconv._spec import Shape, dtypes
from jaxconv.compat._torch_options import Ints, check_ndim, spatial_size

_ANY_RANK = ("nearest", "nearest-exact", "area")
_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "lanczos": 2}


def interpolate(
    input: Operand,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """`torch.nn.functional.interpolate`, with all its modes.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import torch as F
    >>> print(F.interpolate(jnp.array([[[0.0, 4.0]]]), 5, mode="linear", align_corners=True))
    [[[0. 1. 2. 3. 4.]]]

    The nearest modes take any dtype, and the others floats or uint8. PyTorch computes uint8 in
    fixed point, so those results may differ from its own by a level or two.
    """
    input = as_array("input", input)
    check_ndim("input", input, 3, 4, 5)
    given = spatial_size(input, input.ndim - 2)
    method = _Interpolation(mode, align_corners, bool(antialias)).checked(len(given))
    if (size is None) == (scale_factor is None):
        raise ValueError(f"give either size or scale_factor, got {size} and {scale_factor}.")
    if size is not None and recompute_scale_factor:
        raise ValueError("recompute_scale_factor needs scale_factor, not size.")
    factors = None
    if size is None:
        factors = tuple(map(_factor, each_axis("scale_factor", scale_factor, len(given))))
        size = [int(n * factor) for n, factor in zip(given, factors)]
    out = per_axis("size", size, len(given), 0 if mode == "area" else 1)
    if mode == "area":
        return adaptive.mean(out, input)
    is_exact = dtypes.kind(input.dtype) < dtypes.FLOAT
    if is_exact and mode in _RANKS and input.dtype != np.uint8:
        raise TypeError(f"mode={mode!r} needs floats or uint8, got {input.dtype}.")
    return _interpolate(out, None if recompute_scale_factor else factors, method, input)


def _factor(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"scale_factor must hold static numbers, got {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"scale_factor must be positive and finite, got {value}.")
    return float(value)


class _Interpolation(NamedTuple):
    mode: str
    align_corners: bool | None
    antialias: bool

    def checked(self, rank: int) -> "_Interpolation":
        mode, allowed = self.mode, [*_ANY_RANK, *(m for m, r in _RANKS.items() if r == rank)]
        if mode not in allowed:
            raise ValueError(f"mode must be one of {allowed} for {rank + 2} axes, got {mode!r}.")
        if mode in _ANY_RANK and self.align_corners is not None:
            raise ValueError(f"align_corners must be None for mode={mode!r}.")
        if self.antialias and _RANKS.get(mode) != 2:
            raise ValueError(f"antialias needs mode bilinear, bicubic or lanczos, got {mode!r}.")
        if mode == "lanczos" and (self.align_corners or not self.antialias):
            raise ValueError("mode='lanczos' needs antialias=True, and no align_corners.")
        return self

    def along(self, size: int, out: int, factor: float | None, real: type) -> band.Band:
        """Positions are rounded to `real`, as in PyTorch, so that a tie picks the same pixel."""
        scale = real(size) / real(out) if factor is None else real(1 / factor)
        if self.align_corners:
            scale = real(size - 1) / real(max(out - 1, 1)) * (out > 1)

        def place(shift: float) -> band.Place:
            return lambda i: (i.astype(real) + shift) * scale

        if self.mode not in _RANKS:
            return band.nearest(size, out, place(0.5 * (self.mode == "nearest-exact")))
        if self.antialias:  # Here `align_corners` changes the scale, but not the origin.
            name = {"bilinear": "linear", "bicubic": "cubic", "lanczos": "lanczos3"}[self.mode]
            middle, stretch = place(0.5), max(float(scale), 1)
            return band.filtered(size, out, lambda i: middle(i).astype(float) - 0.5, name, stretch)
        centres = place(0) if self.align_corners else band.centres(scale)
        name = "sharp cubic" if self.mode == "bicubic" else "linear"
        return band.filtered(size, out, centres, name, repeat_edge=True)

    @property
    def keeps_equal_sizes(self) -> bool:
        """Whether an axis that keeps its size is left as it is, whatever its scale factor."""
        return self.mode in _RANKS and (self.mode != "bicubic" or self.antialias)


@compiled(0, 1, 2)
def _interpolate(out: Shape, factors: Any, method: _Interpolation, x: Array) -> Array:
    real = np.float64 if x.dtype == np.float64 else np.float32
    axes = enumerate(zip(x.shape[2:], out, factors or [None] * len(out)), 2)
    bands = {
        axis: method.along(n, m, factor, real)
        for axis, (n, m, factor) in axes
        if n != m or not (factor in (None, 1) or method.keeps_equal_sizes)
    }
    if x.dtype != np.uint8 or method.mode not in _RANKS:
        return resample(x, bands, x.dtype)
    for axis in reversed(bands):  # PyTorch rounds and clips after each axis.
        x = resample(x, {axis: bands[axis]}, x.dtype)
    return x
