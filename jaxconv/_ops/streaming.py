"""Causal convolution of a signal that arrives in chunks."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxconv._arrays.padding import pad_zeros
from jaxconv._ops.arguments import Compute, as_array, forward_problem
from jaxconv._ops.conv import run_pass
from jaxconv._ops.layout import Layout
from jaxconv._ops.options import PerAxis, per_axis
from jaxconv._spec.problem import Problem


def causal_conv_step(
    x: ArrayLike,
    kernel: ArrayLike,
    state: ArrayLike | None = None,
    *,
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
    """Convolves the next chunk of a signal, given the inputs that came before it.

    >>> import jax.numpy as jnp, jaxconv
    >>> signal, kernel = jnp.arange(1.0, 6.0).reshape(5, 1), jnp.ones((3, 1, 1))
    >>> y, state = jaxconv.causal_conv_step(signal[:4], kernel)
    >>> print(y[:, 0], state[:, 0])
    [1. 3. 6. 9.] [3. 4.]
    >>> y, state = jaxconv.causal_conv_step(signal[4:], kernel, state)
    >>> print(y[:, 0], state[:, 0])
    [12.] [4. 5.]

    However the signal is cut, the results join up to `conv(signal, kernel, padding="CAUSAL")`.

    Args:
        x: `(*batch, T, C)`, or channels first `(*batch, C, T)`, for any number of steps `T`.
        kernel: `(k, C/groups, O)`, or channels first `(O, C/groups, k)`.
        state: The last `(k - 1) * dilation` inputs, oldest first, laid out like `x`. `None`
            means zeros.

    The other options are those of `conv`, `custom_vjp=False` for forward mode included.

    Returns:
        The `T` outputs, and the state for the next call.
    """
    x, kernel = as_array("x", x), as_array("kernel", kernel)
    if kernel.ndim != 3:
        raise ValueError(f"kernel must have one spatial axis, so three axes, got {kernel.shape}.")
    axes = Layout.parse(layout, 1)
    batch, (steps,), channels = axes.split("x", x.shape)
    (taps,), _, _ = axes.split_kernel(kernel.shape)
    history = (taps - 1) * per_axis("dilation", dilation, 1, 1)[0]
    expected = axes.join(batch, (history,), channels)
    past = None if state is None else as_array("state", state)
    if past is not None and past.shape != expected:
        raise ValueError(
            f"state must hold the last (k - 1) * dilation = {history} inputs, in shape "
            f"{expected}, got {past.shape}."
        )
    dtype = x.dtype if past is None else jnp.result_type(x, past)
    joined = jax.ShapeDtypeStruct(axes.join(batch, (history + steps,), channels), dtype)
    # An empty chunk has no room for a window, so it gets one step of padding, dropped below.
    window = (1, [(0, int(steps == 0))], dilation, "zeros")
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    problem, _ = forward_problem(joined, kernel, window, layout, compute)
    return _step(problem, axes, bool(custom_vjp), x, kernel, past)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _step(
    p: Problem, axes: Layout, custom_vjp: bool, x: Array, kernel: Array, state: Array | None
) -> tuple[Array, Array]:
    time = x.ndim - (1 if axes.channels_first else 2)
    if state is None:
        joined = pad_zeros(x, [(p.geometry.span[0] - 1, 0)], time)
    else:
        joined = jnp.concatenate([state, x], time)
    g, steps, read = p.geometry, x.shape[time], joined
    if steps == 0:
        read = jnp.zeros_like(joined)  # No window reads the state, so no gradient may see it.
    if steps == 1:
        # A single window is a strided slice, which saves the gather.
        read = lax.slice_in_dim(joined, 0, None, g.dilation[0], time)
        p = p.replace(geometry=g.map(lambda a: a.replace(size=a.kernel, dilation=1)))
    y = run_pass(p, axes, custom_vjp, read, kernel)
    state = lax.slice_in_dim(joined, steps, None, axis=time)
    return lax.slice_in_dim(y, 0, steps, axis=time), state
