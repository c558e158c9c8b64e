"""Causal convolution, and its transpose, of a signal that arrives in chunks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxconv._arrays.loops import positions
from jaxconv._arrays.padding import pad_zeros
from jaxconv._arrays.segments import steps_since_change, within_segment
from jaxconv._ops.arguments import Compute, as_array, forward_problem, transposed_problem
from jaxconv._ops.chunks import Chunk
from jaxconv._ops.conv import run_pass
from jaxconv._ops.layout import Layout
from jaxconv._ops.options import Padding, PerAxis
from jaxconv._primitive.operation import sharded_like
from jaxconv._primitive.packed import packed_conv
from jaxconv._spec.problem import Op, Problem


def causal_conv_step(
    x: ArrayLike,
    kernel: ArrayLike,
    state: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    segment_ids: ArrayLike | None = None,
    groups: int = 1,
    layout: str = "channels_last",
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: str = "auto",
    workspace: int | None = None,
    exact: bool = True,
    custom_vjp: bool = True,
) -> tuple[Array, Array]:
    """Convolves the next chunk of a signal, given the inputs that came before it.

    >>> import jax.numpy as jnp, jaxconv
    >>> signal, kernel = jnp.arange(1.0, 6.0).reshape(5, 1), jnp.ones((3, 1, 1))
    >>> y, state = jaxconv.causal_conv_step(signal[:4], kernel)
    >>> print(y[:, 0], state[:, 0])
    [1. 3. 6. 9.] [3. 4.]
    >>> y, state = jaxconv.causal_conv_step(signal[4:], kernel, state)
    >>> print(y[:, 0], state[:, 0])
    [12.] [4. 5.]

    The first spatial axis is time, on which a window covers `span = (k - 1) * dilation + 1` steps.
    However the signal is cut, the results join up to `conv` with time padded by
    `(span - stride, 0)`. At stride 1 that is `padding="CAUSAL"`.

    Args:
        x: `(*batch, T, *S, C)`, or channels first `(*batch, C, T, *S)`. `T` is any multiple of the
            stride, 0 included.
        kernel: `(k, *K, C/groups, O)`, or channels first `(O, C/groups, k, *K)`.
        state: The last `span - stride` inputs, oldest first, laid out like `x`. `None` means zeros.
        stride: An int for time alone, or one per axis. On time it is at most `span`.
        padding: As for `conv`, but for the axes `S` alone.
        dilation: An int for time alone, or one per axis.
        segment_ids: Integers of shape `(*batch, T)`, at stride 1. A tap reads zero across a change
            of id, and the state returned is zero before the last change. The first segment
            continues `state`.

    The other options are those of `conv`, `custom_vjp=False` for forward mode included.

    Returns:
        The `T / stride` outputs, and the state for the next call.
    """
    x, kernel = as_array("x", x), as_array("kernel", kernel)
    chunk = Chunk.parse("x", x, kernel, (stride, padding, dilation), layout)
    chunk.require_whole_strides()
    history = chunk.span - chunk.stride
    state = chunk.checked_state(state, history, "(k - 1) * dilation + 1 - stride")
    ids = None if segment_ids is None else chunk.checked_ids(segment_ids)
    joined, known = chunk.joined(state, least=chunk.stride)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    p, axes = forward_problem(joined, kernel, chunk.window(history - known, 0), layout, compute)
    return _step(p, axes, history, bool(custom_vjp), x, kernel, state, ids)


def causal_conv_transpose_step(
    y: ArrayLike,
    kernel: ArrayLike,
    state: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str = "channels_last",
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: str = "auto",
    workspace: int | None = None,
    exact: bool = True,
    custom_vjp: bool = True,
) -> tuple[Array, Array]:
    """Upsamples the next chunk of a signal, as a decoder does, given the inputs before it.

    >>> import jax.numpy as jnp, jaxconv
    >>> code, kernel = jnp.array([[1.0], [2.0], [4.0]]), jnp.ones((4, 1, 1))
    >>> x, state = jaxconv.causal_conv_transpose_step(code[:2], kernel, stride=2)
    >>> print(x[:, 0], state[:, 0])
    [1. 1. 3. 3.] [2.]
    >>> x, state = jaxconv.causal_conv_transpose_step(code[2:], kernel, state, stride=2)
    >>> print(x[:, 0], state[:, 0])
    [6. 6.] [4.]

    However the signal is cut, the results join up to `conv_transpose` with time padded by
    `(0, span - stride)`, where `span = (k - 1) * dilation + 1`.

    Args:
        y: `(*batch, T, *S, O)`, or channels first `(*batch, O, T, *S)`, for any `T`, 0 included.
        kernel: The forward convolution's, as for `conv_transpose`.
        state: The last `(span - 1) // stride` inputs, oldest first, laid out like `y`. `None` means
            zeros.

    The other options are those of `causal_conv_step`, `custom_vjp=False` for forward mode included.

    Returns:
        The `T * stride` outputs, and the state for the next call.
    """
    y, kernel = as_array("y", y), as_array("kernel", kernel)
    chunk = Chunk.parse("y", y, kernel, (stride, padding, dilation), layout)
    # Keeping inputs, not the partial sums that overhang the chunk, rounds each result only once.
    history = (chunk.span - 1) // chunk.stride
    state = chunk.checked_state(state, history, "(k - 1) * dilation // stride")
    joined, known = chunk.joined(state, least=1)
    window = chunk.window(known * chunk.stride, chunk.span - chunk.stride)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    p, axes = transposed_problem(joined, kernel, (None, 0), window, layout, compute)
    return _step(p, axes, history, bool(custom_vjp), y, kernel, state, None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _step(
    p: Problem, axes: Layout, history: int, custom_vjp: bool, *arrays: Any
) -> tuple[Array, Array]:
    chunk, kernel, state, ids = arrays
    time, window = axes.first_spatial_axis(chunk.ndim), p.geometry.axes[0]
    joined = chunk
    if state is not None:
        joined = jnp.concatenate([sharded_like(state, jax.typeof(chunk)), chunk], time)
    kept = lax.slice_in_dim(joined, max(joined.shape[time] - history, 0), None, axis=time)
    kept = pad_zeros(kept, [(history - kept.shape[time], 0)], time)

    if chunk.shape[time] == 0:
        # One window of zeros gives the result its type, and lets no gradient see the state.
        steps = window.size if p.op is Op.FORWARD else 1
        zeros = pad_zeros(chunk.astype(joined.dtype), [(steps, 0)], time)
        result = run_pass(p, axes, custom_vjp, zeros, kernel)
        return lax.slice_in_dim(result, 0, 0, axis=time), kept
    if ids is not None:
        return _packed(p, axes, ids, joined, kernel, kept)
    if p.op is Op.FORWARD and window.size == window.span and window.low == 0:
        # A single window is a strided slice, which saves the gather.
        joined = lax.slice_in_dim(joined, 0, None, window.dilation, time)
        p = p.replace(geometry=p.geometry.on_one_window(window.kernel))
    return run_pass(p, axes, custom_vjp, joined, kernel), kept


def _packed(p: Problem, axes: Layout, ids: Array, *arrays: Array) -> tuple[Array, Array]:
    """`arrays` are the old state joined to the chunk, the kernel and the next state."""
    x, kernel, state = map(axes.inward, ("x", "kernel", "x"), arrays)
    time = ids.ndim - 1
    known = x.shape[time] - ids.shape[time]
    changes = pad_zeros(ids[..., 1:] != ids[..., :-1], [(known + 1, 0)], time)
    lags = state.shape[time] - 1 - positions(state.shape[: time + 1], time)
    state = within_segment(state, lags <= steps_since_change(changes)[..., -1:])
    return axes.outward("y", packed_conv(p, changes, x, kernel)), axes.outward("x", state)
