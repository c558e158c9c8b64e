"""Causal convolution, and its transpose, of a signal that arrives in chunks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxconv._arrays.loops import positions
from jaxconv._arrays.padding import pad_zeros
from jaxconv._arrays.segments import steps_since_change
from jaxconv._ops.arguments import Compute, layer_problem
from jaxconv._ops.chunks import Chunk, PackedState, is_pair
from jaxconv._ops.conv import run_pass
from jaxconv._ops.layout import Layout
from jaxconv._ops.names import Algorithm, LayoutName, Padding, PerAxis
from jaxconv._ops.operands import as_array
from jaxconv._ops.programs import compiled
from jaxconv._primitive import autodiff
from jaxconv._primitive.operation import gathered, sharded_like
from jaxconv._spec import Op, Problem


def causal_conv_step(
    x: ArrayLike,
    kernel: ArrayLike,
    state: ArrayLike | PackedState | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    segment_ids: ArrayLike | None = None,
    groups: int = 1,
    layout: LayoutName = "channels_last",
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> tuple[Array, Any]:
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
            It may also be the pair `(inputs, ids)` that a packed step returned.
        stride: An int for time alone, or one per axis. On time it is at most `span`.
        padding: As for `conv`, but for the axes `S` alone.
        dilation: An int for time alone, or one per axis.
        segment_ids: Integers of shape `(*batch, T)`, at stride 1. A tap reads zero across a change
            of id, between chunks too. The first segment continues a `state` that is a bare array.

    The other options are those of `conv`.

    Returns:
        The `T / stride` outputs, and the state for the next call. With `segment_ids`, or for a
        pair, that is the named pair `(inputs, ids)`: the last inputs, which are zero before the
        last change of id, and the id of each example's last step.
    """
    x, kernel = as_array("x", x), as_array("kernel", kernel)
    chunk = Chunk.parse("x", x, kernel, (stride, padding, dilation), layout)
    chunk.require_whole_strides()
    history = chunk.span - chunk.stride
    past = chunk.checked_state(state, history, "(k - 1) * dilation + 1 - stride")
    ids = chunk.checked_ids(segment_ids)
    joined, known = chunk.joined(past.inputs, least=chunk.stride)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    p, axes = layer_problem(joined, kernel, chunk.window(history - known, 0), layout, compute)
    y, after = _step(p, axes, history, x, kernel, past, ids)
    return y, after if ids is not None or is_pair(state) else after.inputs


def causal_conv_transpose_step(
    y: ArrayLike,
    kernel: ArrayLike,
    state: ArrayLike | PackedState | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: LayoutName = "channels_last",
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> tuple[Array, Any]:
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
            zeros. Of a pair `(inputs, ids)`, the ids are passed on.

    The other options are those of `causal_conv_step`.

    Returns:
        The `T * stride` outputs, and the state for the next call.
    """
    y, kernel = as_array("y", y), as_array("kernel", kernel)
    chunk = Chunk.parse("y", y, kernel, (stride, padding, dilation), layout)
    # Keeping inputs, not the partial sums that overhang the chunk, rounds each result only once.
    history = (chunk.span - 1) // chunk.stride
    past = chunk.checked_state(state, history, "(k - 1) * dilation // stride")
    joined, known = chunk.joined(past.inputs, least=1)
    window = chunk.window(known * chunk.stride, chunk.span - chunk.stride)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    p, axes = layer_problem(joined, kernel, window, layout, compute, (None, 0))
    x, after = _step(p, axes, history, y, kernel, past, None)
    return x, after if is_pair(state) else after.inputs


@compiled(0, 1, 2)
def _step(p: Problem, axes: Layout, history: int, *arrays: Any) -> tuple[Array, PackedState]:
    chunk, kernel, (state, last), ids = arrays
    time, window = axes.first_spatial_axis(chunk.ndim), p.geometry.axes[0]
    joined = chunk = gathered(chunk, [time])
    if state is not None:
        joined = jnp.concatenate([sharded_like(state, jax.typeof(chunk)), chunk], time)
    kept = lax.slice_in_dim(joined, max(joined.shape[time] - history, 0), None, axis=time)
    kept = pad_zeros(kept, [(history - kept.shape[time], 0)], time)

    if chunk.shape[time] == 0:
        # An empty chunk computes one window of zeros and drops it. That gives the result its type,
        # and keeps a NaN in the state out of the gradients.
        steps = window.size if p.op is Op.FORWARD else 1
        zeros = pad_zeros(chunk.astype(joined.dtype), [(steps, 0)], time)
        result = run_pass(p, axes, zeros, kernel)
        if ids is not None and state is None:  # The state is all zeros, so any id will do.
            last = pad_zeros(ids, [(1, 0)], ids.ndim - 1)[..., 0]
        return lax.slice_in_dim(result, 0, 0, axis=time), PackedState(kept, last)
    if ids is not None:
        return _packed(p, axes, last, ids, joined, kernel, kept)
    if p.op is Op.FORWARD and window.size == window.span and window.low == 0:
        # A single window is a strided slice, which saves the gather.
        joined = lax.slice_in_dim(joined, 0, None, window.dilation, time)
        p = p.replace(geometry=p.geometry.on_one_window(window.kernel))
    return run_pass(p, axes, joined, kernel), PackedState(kept, last)


def _packed(
    p: Problem, axes: Layout, last: Array | None, ids: Array, *arrays: Array
) -> tuple[Array, PackedState]:
    """`arrays` are the old state joined to the chunk, the kernel, and the new state's inputs."""
    x, kernel, kept = arrays
    p, x, kept = axes.with_kernel_form(p), axes.inward("x", x), axes.inward("x", kept)
    time = ids.ndim - 1
    ids = gathered(ids, [time])
    first = ids[..., :1] if last is None else sharded_like(last[..., None], jax.typeof(ids))
    with jax.numpy_dtype_promotion("standard"):  # Chunks may come with ids of different widths.
        changes = ids != jnp.concatenate([first, ids[..., :-1]], time)
    changes = pad_zeros(changes, [(x.shape[time] - ids.shape[time], 0)], time)
    lags = kept.shape[time] - 1 - positions(kept.shape[: time + 1], time)
    recent = lags <= steps_since_change(changes)[..., -1:]
    # `gather.kept` would refuse a mask that is sharded otherwise than the state.
    recent = jnp.expand_dims(recent, range(recent.ndim, kept.ndim))
    kept = jnp.where(recent, kept, jnp.zeros_like(kept))
    y = autodiff.apply(
        p.replace(packed=True), *(a.astype(p.operand_dtype) for a in (x, kernel)), changes
    )
    return axes.outward(y), PackedState(axes.outward(kept), ids[..., -1])
