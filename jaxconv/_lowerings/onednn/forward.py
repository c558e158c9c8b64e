"""One forward call to oneDNN: the type that it multiplies, its memory and its work."""

import bisect
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arrays import kernels, onednn
from jaxconv._arrays.schedule import Counts, Schedule
from jaxconv._lowerings.onednn import eight_bits
from jaxconv._spec import Axis, Problem, Task, ceil_div, dtypes

BFLOAT16, UINT8 = np.dtype(jnp.bfloat16), np.dtype(np.uint8)

LANES = 16  # oneDNN takes this many features at a time.


def takes_bytes(p: Problem) -> bool:
    return (p.mixed_bytes or dtypes.are_bytes(p.operand_dtype)) and p.accumulator == dtypes.INT32


def multiplied_type(p: Task) -> np.dtype:
    """The type of the image that oneDNN gets."""
    if takes_bytes(p):
        return UINT8
    # oneDNN multiplies bfloat16 up to 32 channels at a time. It fills a shorter run from the next
    # pixel, under zero weights, and so would spread a NaN.
    whole_runs = p.groups == 1 and p.channels % 32 == p.features % 32 == 0
    narrow = p.operand_dtype == BFLOAT16 and whole_runs and BFLOAT16.name in p.target.onednn
    return BFLOAT16 if narrow else dtypes.FLOAT32


def is_safe(p: Task) -> bool:
    # With AMX, oneDNN 3.7 overruns a table on a 1x1 layer whose bytes do not come in fours.
    if takes_bytes(p) and p.geometry.taps == 1 and p.channels % 4:
        return False
    return onednn.is_safe(p.geometry, p.channels, p.features, p.groups)


def _result_type(p: Task) -> np.dtype:
    return BFLOAT16 if p.dtype == multiplied_type(p) == BFLOAT16 else p.accumulator


def compute(x: Array, kernel: Array, p: Task, _: object = None) -> Array:
    g, form = p.geometry, p.kernel_form
    if takes_bytes(p):
        return eight_bits.convolve(x, kernels.converted(kernel, g.rank, form), g)
    x, kernel = (a.astype(multiplied_type(p)) for a in (x, kernel))
    return onednn.convolution(
        x, kernel, g=g, groups=p.groups, dtype=_result_type(p), order=form.order
    )


def schedule(p: Task) -> Schedule:
    """Its copies include those that oneDNN allocates unseen."""
    g, size = p.geometry, multiplied_type(p).itemsize
    kernel = g.taps * p.group_channels * _padded_features(p) * size + p.elements("kernel") * size
    if takes_bytes(p):
        image, widened = p.known_batch * g.reach * p.channels, 2
    else:
        pixels = _copied_pixels(p, converted=p.operand_dtype != multiplied_type(p))
        image, widened = p.known_batch * pixels * p.channels * size, p.dtype != _result_type(p)
    return Schedule.at_once(p, kernel + image + widened * 4 * p.elements("y"))


def _copied_pixels(p: Task, converted: bool) -> int:
    g = p.geometry
    steps = onednn.sliced_strides(g)
    size = tuple(ceil_div(onednn.accepted(a).size, n) for a, n in zip(g.axes, steps))
    return math.prod(size) * (converted or size != g.size or any(map(any, onednn.margins(g))))


def is_depthwise(p: Problem) -> bool:
    return p.groups == p.channels == p.features > 1


def _padded_features(p: Task) -> int:
    groups = 1 if is_depthwise(p) else p.groups
    return groups * LANES * ceil_div(p.features // groups, LANES)


def _live_reads(a: Axis) -> int:
    """How many reads of all windows meet the image. oneDNN skips the others."""
    first = np.arange(a.kernel) * a.dilation - a.low
    start, stop = (np.clip(-((first - n) // a.stride), 0, a.out) for n in (0, a.size))
    return int((stop - start).sum())


def _cut_share(a: Axis) -> float:
    """The share of windows that reach into the padding."""
    starts = range(-a.low, a.out * a.stride - a.low, a.stride)
    whole = bisect.bisect_right(starts, a.size - a.span) - bisect.bisect_left(starts, 0)
    return 1 - max(whole, 0) / a.out


def counts(p: Task, _: Schedule) -> Counts:
    g = p.geometry.map(onednn.accepted)
    small_groups = p.groups > 1 and max(p.group_channels, p.group_features) < LANES
    name = "channelwise" if is_depthwise(p) else "small_group" if small_groups else "dense"
    features, speed = _padded_features(p), 2 if multiplied_type(p) == BFLOAT16 else 1
    reads = p.known_batch * math.prod(map(_live_reads, g.axes))
    products = reads * p.group_channels * features / speed
    # Windows that lie a multiple of 4 KB apart compete for the same lines of the cache.
    aliased = g.stride[-1] * p.channels % 1024 == 0
    return {
        "onednn_call": 1,
        f"onednn_{name}_product": products,
        # At the ends of a row it takes windows one by one, and so reuses no weight.
        f"onednn_{name}_cut_product": products * _cut_share(g.axes[-1]),
        "onednn_aliased_product": products * aliased,
        "onednn_input": p.elements("x"),
        "onednn_output": p.elements("y"),
        "onednn_weight": g.taps * p.group_channels * features,
        "padded_element": p.known_batch * _copied_pixels(p, False) * p.channels,
    }
