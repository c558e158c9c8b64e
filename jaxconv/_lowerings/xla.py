"""XLA's own convolution: cuDNN on NVIDIA GPUs. No other module may call it."""

from typing import Any

import numpy as np
from jax import Array, lax

from jaxconv import _dtypes
from jaxconv._blocks import Blocks
from jaxconv._geometry import Geometry, channels_last_numbers
from jaxconv._lowerings import _shared
from jaxconv._padding import crop, pad_zeros
from jaxconv._problem import Problem


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    g, (before, padding) = p.geometry, _padding(p.geometry)
    window = (_stride(g), padding, None, g.dilation)
    return _convolve(
        pad_zeros(x, before),
        kernel,
        window,
        channels_last_numbers(g.rank),
        p,
        feature_group_count=p.groups,
    )


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    g, (before, padding) = p.geometry, _padding(p.geometry)
    padding = [(span - 1 - lo, span - 1 - hi) for span, (lo, hi) in zip(g.span, padding)]
    window = ((1,) * g.rank, padding, _stride(g), g.dilation)
    kernel = _shared.mirrored_kernel(kernel, p)
    return crop(
        _convolve(
            dy, kernel, window, channels_last_numbers(g.rank), p, feature_group_count=p.groups
        ),
        before,
    )


def kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    g, (before, padding) = p.geometry, _padding(p.geometry)
    numbers = channels_last_numbers(g.rank)
    image, weights, _ = ((second, first, *spatial) for first, second, *spatial in numbers)
    window = (g.dilation, padding, None, _stride(g))
    return _convolve(
        pad_zeros(x, before), dy, window, (image, image, weights), p, batch_group_count=p.groups
    )


def _padding(g: Geometry) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """What to pad or crop beforehand, and what to leave to XLA.

    XLA is wrong for some negative padding, which the gradients would also derive from a tail that
    no window reads and from padding wider than a window.
    """
    ours, theirs = [], []
    for n, lo, span, footprint in zip(g.size, g.low, g.span, g.footprint(g.out)):
        hi = footprint - n - lo
        safe = 0 <= lo < span and hi < span
        ours.append((0, min(hi, 0)) if safe else (lo, hi))
        theirs.append((lo, max(hi, 0)) if safe else (0, 0))
    return ours, theirs


def _stride(g: Geometry) -> list[int]:
    return [s if n > 1 else 1 for s, n in zip(g.stride, g.out)]


def _convolve(a: Array, b: Array, window: Any, specs: Any, p: Problem, **groups: Any) -> Array:
    # XLA merges a pad that comes before into the convolution. In JAX 0.10 it then reads what the
    # pad had cropped.
    a, b = map(lax.optimization_barrier, (a.astype(_compute_type(p)), b.astype(_compute_type(p))))
    stride, padding, lhs_dilation, rhs_dilation = window
    numbers = lax.ConvDimensionNumbers(*specs)
    return lax.conv_general_dilated(
        a, b, stride, padding, lhs_dilation, rhs_dilation, numbers, precision=p.precision, **groups
    )


def _compute_type(p: Problem) -> np.dtype:
    """Accelerators sum narrow floats in float32 by themselves."""
    native = not p.on_cpu and p.operand_dtype == p.dtype and _dtypes.kind(p.dtype) == _dtypes.FLOAT
    return p.dtype if native else p.accumulator


def schedule(p: Problem) -> _shared.Schedule:
    return _shared.Schedule(Blocks.whole((p.batch,)), 0)


def obstacle(p: Problem) -> str | None:
    return None
