"""A causal convolution whose taps stop at the ends of segments.

Taps are dropped by selection, never by multiplying with zero, so that no NaN crosses either.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._arrays.loops import CHUNK, Index, positions
from jaxconv._arrays.padding import pad_zeros
from jaxconv._arrays.segments import PackedDepthwise, steps_since_change, within_segment
from jaxconv._ops.layout import Layout
from jaxconv._primitive import autodiff
from jaxconv._primitive.leading_axes import Mapped
from jaxconv._primitive.over_batch import Blockwise, Cell, over_batch
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Problem
from jaxconv._spec.sizes import ceil_div


def step(p: Problem, axes: Layout, custom_vjp: bool, *arrays: Array) -> tuple[Array, Array]:
    """Takes the state joined to the chunk, the kernel, the chunk's ids and the next state."""
    x, kernel, state = map(axes.inward, ("x", "kernel", "x"), (*arrays[:2], arrays[3]))
    ids, time = arrays[2], arrays[2].ndim - 1
    known = x.shape[time] - ids.shape[time]
    changes = pad_zeros(ids[..., 1:] != ids[..., :-1], [(known + 1, 0)], time)
    behind = steps_since_change(changes)

    x, kernel = x.astype(p.operand_dtype), kernel.astype(p.operand_dtype).astype(p.accumulator)
    depthwise = p.geometry.rank == 1 and p.channels == p.groups == p.features
    if depthwise and p.algorithm == "auto" and p.channels > 0:
        y = _depthwise(p, changes, x, kernel)
    else:
        y = _by_taps(p, custom_vjp, behind[..., known:], x, kernel)

    lags = state.shape[time] - 1 - positions((*ids.shape[:-1], state.shape[time]), time)
    state = within_segment(state, lags <= behind[..., -1:])
    return axes.outward("y", y), axes.outward("x", state)


def on_one_window(p: Problem, taps: int) -> Problem:
    """`p`, on an input whose time axis holds just the `taps` steps that one window reads."""
    time, *others = p.geometry.axes
    time = time.replace(size=taps, kernel=taps, stride=1, dilation=1, low=0)
    return p.replace(geometry=Geometry((time, *others)))


def _depthwise(p: Problem, *operands: Array) -> Array:
    result = Cell(p.shape("y", ()), p.dtype)
    batched, rows = Mapped((True, True, False), (True,)), p.geometry.pixels
    f = Blockwise("causal_conv_step", PackedDepthwise(p), batched, (result,), rows, bilinear=True)
    varied = map(autodiff.vary, operands, autodiff.replicated_axes(*operands))
    return over_batch(f, operands[0].ndim - 1, *varied)[0]


def _by_taps(p: Problem, custom_vjp: bool, behind: Array, x: Array, kernel: Array) -> Array:
    """Each step becomes an example that holds its own window, a few taps at a time."""
    time, window = behind.ndim - 1, p.geometry.axes[0]
    x = pad_zeros(x.astype(p.accumulator), [(window.low, 0)], time)
    taps = _taps_at_once(p)
    inner = on_one_window(p, taps).replace(operand_dtype=p.accumulator, dtype=p.accumulator)
    count = ceil_div(window.kernel, taps)
    kernels = pad_zeros(kernel, [(0, count * taps - window.kernel)], 0)
    kernels = kernels.reshape(count, taps, *kernel.shape[1:])

    def read(tap: Index) -> Array:
        lag = (window.kernel - 1 - tap) * window.dilation
        steps = lax.dynamic_slice_in_dim(x, tap * window.dilation, window.out, time)
        return within_segment(steps, (lag >= 0) & (lag <= behind))

    # The gradient reads the taps again, rather than keep a copy of `x` for each.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def term(first: Array, weights: Array) -> Array:
        windows = jnp.stack([read(first + i) for i in range(taps)], time + 1)
        return autodiff.apply(inner, windows, weights, custom_vjp=custom_vjp).squeeze(time + 1)

    firsts = taps * jnp.arange(count, dtype=np.int32)
    y = term(firsts[0], kernels[0])
    if count > 1:
        y, _ = lax.scan(lambda y, each: (y + term(*each), None), y, (firsts[1:], kernels[1:]))
    return y.astype(p.dtype)


def _taps_at_once(p: Problem) -> int:
    """As many as make their copies no larger than the padded input or the result."""
    window, *others = p.geometry.axes
    per_step = math.prod(a.size for a in others) * p.channels
    room = max(window.padded * per_step, math.prod(p.shape("y", ())))
    most = min(max(room // max(window.out * per_step, 1), 1), CHUNK)
    return ceil_div(window.kernel, ceil_div(window.kernel, most))
