"""XLA's own convolution: cuDNN on NVIDIA GPUs. No other module may call it."""

import jax
import numpy as np
from jax import Array, lax

from jaxconv import _dtypes
from jaxconv._blocks import Blocks
from jaxconv._lowerings import _shared
from jaxconv._padding import pad_zeros
from jaxconv._problem import Problem


def forward(x: Array, kernel: Array, p: Problem) -> Array:
    g = p.geometry
    # XLA is wrong for some negative padding. Its gradients derive some from a tail that no window
    # reads and from padding wider than a window, so such axes are padded beforehand.
    ours, theirs = [], []
    for n, lo, span, footprint in zip(g.size, g.low, g.span, g.footprint(g.out)):
        hi = footprint - n - lo
        safe = 0 <= lo < span and hi < span and lo < footprint
        ours.append((0, min(hi, 0)) if safe else (lo, hi))
        theirs.append((lo, max(hi, 0)) if safe else (0, 0))
    image_axes = (0, g.rank + 1, *range(1, g.rank + 1))
    kernel_axes = (g.rank + 1, g.rank, *range(g.rank))
    return lax.conv_general_dilated(
        pad_zeros(x, ours).astype(_compute_type(p)),
        kernel.astype(_compute_type(p)),
        [s if n > 1 else 1 for s, n in zip(g.stride, g.out)],
        theirs,
        rhs_dilation=g.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(image_axes, kernel_axes, image_axes),
        feature_group_count=p.groups,
        precision=p.precision,
    )


def input_grad(dy: Array, kernel: Array, p: Problem) -> Array:
    x = jax.ShapeDtypeStruct(p.shape("x", (p.batch,)), _compute_type(p))
    return jax.linear_transpose(lambda x: forward(x, kernel, p), x)(dy.astype(x.dtype))[0]


def kernel_grad(x: Array, dy: Array, p: Problem) -> Array:
    w = jax.ShapeDtypeStruct(p.shape("kernel", ()), _compute_type(p))
    return jax.linear_transpose(lambda w: forward(x, w, p), w)(dy.astype(w.dtype))[0]


def _compute_type(p: Problem) -> np.dtype:
    """Accelerators sum narrow floats in float32 by themselves."""
    native = not p.on_cpu and p.operand_dtype == p.dtype and _dtypes.kind(p.dtype) == _dtypes.FLOAT
    return p.dtype if native else p.accumulator


def schedule(p: Problem) -> _shared.Schedule:
    return _shared.Schedule(Blocks.whole((p.batch,)), 0)


def obstacle(p: Problem) -> str | None:
    return None
