"""XLA's two private calls into the oneDNN library. No other module may name them.

oneDNN ends the process on a type that it refuses. On a shape that its fast code refuses, it falls
back on older code that can hang or corrupt the heap under XLA's threads. So a lowering that comes
here keeps to the shapes of `is_safe`, and names its `onednn_call`, which the planner clears with
`onednn_guard`.
"""

import json
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxconv._arrays.padding import pad_zeros
from jaxconv._spec import Axis, Geometry, KernelForm

MOST_TAPS = 2**13
MOST_ELEMENTS = 2**28  # Its code holds offsets within an example or a matrix in 32 bits.


def convolution(
    x: Array,
    kernel: Array,
    *bias: Array,
    g: Geometry,
    groups: int,
    dtype: np.dtype,
    order: str = "KCO",
) -> Array:
    """The forward pass, plus any float32 `bias`. `order` is that of a `KernelForm`.

    oneDNN packs a copy of the kernel on every call, and takes its axes in any order for free.
    """
    x, given = _without_skipped(pad_zeros(x, margins(g)), g.map(accepted))
    # Before version 3.12, oneDNN loses channels if the last axis has one tap and one window. So
    # such axes are dropped. But its fast depthwise code needs two axes.
    axes = [a for a in given.axes if a.kernel > 1 or a.out > 1]
    given = Geometry((*[Axis(1, 1)] * (1 + (groups > 1) - len(axes)), *axes))
    first = order.index("K")
    kernel = kernel.reshape(*kernel.shape[:first], *given.kernel, *kernel.shape[first + g.rank :])
    x = x.reshape(len(x), *given.size, x.shape[-1])
    y = _convolution(x, kernel, bias, given, groups, dtype, order)
    return y.reshape(len(x), *g.out, y.shape[-1])


def _without_skipped(x: Array, g: Geometry) -> tuple[Array, Geometry]:
    """Turns the stride of an axis with one tap into a slice. `is_safe` says why it must go."""
    steps = sliced_strides(g)
    x = lax.slice(x, [0] * x.ndim, x.shape, [1, *steps, 1]) if max(steps) > 1 else x
    return x, Geometry(tuple(Axis(a.out, 1) if n > 1 else a for a, n in zip(g.axes, steps)))


def sliced_strides(g: Geometry) -> list[int]:
    """The step of that slice on each axis. A 1x1 layer has other code, which needs no slice."""
    return [a.stride if a.kernel == 1 < g.taps else 1 for a in g.axes]


def _convolution(
    x: Array, kernel: Array, bias: Any, g: Geometry, groups: int, dtype: np.dtype, order: str
) -> Array:
    stored = KernelForm(order).axes(g.rank)
    *spatial, channels, features = map(stored.index, range(g.rank + 2))
    image = {"batch_dim": 0, "feature_dim": g.rank + 1, "spatial_dims": [*range(1, g.rank + 1)]}
    taps = {"input_feature_dim": channels, "output_feature_dim": features, "spatial_dims": spatial}
    config = {
        "dims": x.ndim,
        "feature_groups": groups,
        "input": {"data": image},
        "output": {"data": image},
        "kernel": {"filter": taps},
        "fusions": {"ops": ["BIAS"] * len(bias)},
        "window": {
            "pad_left": g.low,
            "pad_right": [a.high for a in g.axes],
            "strides": g.stride,
            "window_dilations": g.dilation,
        },
    }
    result = jax.ShapeDtypeStruct((len(x), *g.out, kernel.shape[features]), dtype)
    return _call("convolution", {"onednn_conv_config": config}, result, x, kernel, *bias)


def is_safe(g: Geometry, channels: int, features: int, groups: int) -> bool:
    """Whether `convolution` stays within the shapes on which oneDNN's fast code was seen to run."""
    # Before version 3.13, a buffer is too small for the rows that a stride skips between windows.
    if any(1 < a.kernel < a.stride and a.out > 1 for a in g.axes[:-1]):
        return False
    if groups == channels == features > 1:
        # Its slow depthwise code hangs under jaxlib 0.10.2.
        dilated = any(a.dilation > 1 and a.kernel > 1 for a in g.axes)
        if dilated or max(g.kernel) > 32:
            return False
    # With bytes of one channel, it is wrong on a volume of one plane under a deeper kernel.
    if g.rank == 3 and accepted(g.axes[0]).size == 1 < g.kernel[0]:
        return False
    return fits(g, channels, features, groups)


def fits(g: Geometry, channels: int, features: int, groups: int) -> bool:
    """The limits on size, which also hold for the calls that compute a layer's gradients."""
    if g.windows == 1 and g.taps > 27:  # It would hand this to its code for dense layers.
        return False
    sizes = g.reach * channels, g.windows * features, g.taps * channels // groups * features
    return g.taps <= MOST_TAPS and max(sizes) < MOST_ELEMENTS


def matmul(a: Array, b: Array, transposed: bool = False) -> Array:
    """`a @ b` in float32, or `a.mT @ b` if `a` is `transposed`. Both have the same batch axes."""
    rows, (depth, columns) = a.shape[-1 if transposed else -2], b.shape[-2:]
    large = max(rows * depth, depth * columns, rows * columns) >= MOST_ELEMENTS
    # Before version 3.13, oneDNN can misread the strides of a vector, or overrun a buffer for it.
    if large or 1 in (rows, depth, columns):
        return lax.batch_matmul(a.mT if transposed else a, b, lax.Precision.HIGHEST)
    shape = (*a.shape[:-2], rows, columns)
    config = {"onednn_matmul_config": {"transpose_a": transposed}}
    return _call("matmul", config, jax.ShapeDtypeStruct(shape, np.float32), a, b)


def _call(name: str, config: Any, result: jax.ShapeDtypeStruct, *operands: Array) -> Any:
    options: dict[str, Any] = {
        "custom_call_api_version": 1,
        "legacy_backend_config": json.dumps(config),
    }
    return jax.ffi.ffi_call(f"__onednn${name}", result, **options)(*operands)


def margins(g: Geometry) -> list[tuple[int, int]]:
    """The zeros that `convolution` adds to a copy of its input. Negative amounts are crops."""
    pairs = ((a, accepted(a)) for a in g.axes)
    return [(a.low - b.low, b.size - a.size - a.low + b.low) for a, b in pairs]


def accepted(a: Axis) -> Axis:
    """The same windows, over an input that is cropped or padded until oneDNN takes the rest.

    The call has no negative padding, and its fast code no window that reads only padding.
    """
    a = a.replace(dilation=a.dilation if a.kernel > 1 else 1).fitted()
    if a.out == 1:  # With a stride here and one channel, oneDNN 3.7 to 3.12 read the wrong rows.
        a = a.replace(stride=1)
    if -a.stride < a.high < 0:  # Pixels at the end that make no further window may stay.
        a = a.replace(high=0)
    left = a.size + min(a.low, 0) + min(a.high, 0)
    low, high = (n if 0 <= n < a.span and a.dilation <= left else 0 for n in (a.low, a.high))
    return a.replace(size=a.padded - low - high, low=low, high=high)
