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
from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.kernel_form import KernelForm

MOST_TAPS = 2**13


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
    if g.rank == 1 and groups > 1:  # The fast depthwise code needs two axes.
        plane = Geometry((Axis(1, 1), *g.axes))
        options: dict[str, Any] = {"groups": groups, "dtype": dtype, "order": order}
        kernel = lax.expand_dims(kernel, [order.index("K")])
        return convolution(x[:, None], kernel, *bias, g=plane, **options)[:, 0]
    given, stored = g.map(accepted), KernelForm(order).axes(g.rank)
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
            "pad_left": given.low,
            "pad_right": [a.high for a in given.axes],
            "strides": given.stride,
            "window_dilations": given.dilation,
        },
    }
    result = jax.ShapeDtypeStruct((len(x), *g.out, kernel.shape[features]), dtype)
    x = pad_zeros(x, margins(g))
    return _call("convolution", {"onednn_conv_config": config}, result, x, kernel, *bias)


def is_safe(g: Geometry, channels: int, features: int, groups: int) -> bool:
    """Whether `convolution` stays within the shapes on which oneDNN's fast code was seen to run."""
    if groups == channels == features > 1:
        dilated = any(a.dilation > 1 and a.kernel > 1 for a in g.axes)
        if dilated or max(g.kernel) > 32:
            return False
    if g.windows == 1 and g.taps > 27:  # It would hand this to its code for dense layers.
        return False
    # Its code holds offsets within an example or a kernel in 32 bits.
    sizes = g.reach * channels, g.windows * features, g.taps * channels // groups * features
    return g.taps <= MOST_TAPS and max(sizes) < 2**28


def matmul(a: Array, b: Array, transposed: bool = False) -> Array:
    """`a @ b` in float32, or `a.mT @ b` if `a` is `transposed`. Both have the same batch axes."""
    shape = (*a.shape[:-2], a.shape[-1 if transposed else -2], b.shape[-1])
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
    if a.out == 1:
        a = a.replace(stride=min(a.stride, a.size + a.span))
    if -a.stride < a.high < 0:  # Pixels at the end that make no further window may stay.
        a = a.replace(high=0)
    left = a.size + min(a.low, 0) + min(a.high, 0)
    low, high = (n if 0 <= n < a.span and a.dilation <= left else 0 for n in (a.low, a.high))
    return a.replace(size=a.padded - low - high, low=low, high=high)
