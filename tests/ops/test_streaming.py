"""However a signal is cut into chunks, the result is the causal convolution's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import causal_conv_step
from tests import reference
from tests.helpers import assert_close, random, with_gradients
from tests.onnx_cases import node_cases


def causal(steps, taps, dilation):
    padding = (((taps - 1) * dilation, 0),)
    return reference.Windows((steps,), (taps,), (1,), (dilation,), padding, ("zeros",))


@pytest.mark.parametrize(
    ("taps", "dilation", "groups", "cuts", "layout"),
    [
        (4, 1, 4, [5, 6, 7], "channels_last"),
        (2, 5, 1, [0, 1, 3, 3], "channels_first"),
        (3, 2, 2, [2, 9], "channels_first"),
        (1, 1, 1, [4, 4], "channels_last"),
    ],
)
def test_chunks_join_up(rng, strict, taps, dilation, groups, cuts, layout):
    x, kernel, dy = (random(rng, s) for s in [(2, 11, 4), (taps, 4 // groups, 8), (2, 11, 8)])
    axes = (0, 2, 1) if layout == "channels_first" else (0, 1, 2)

    def stream(x, kernel):
        kernel = kernel.T if layout == "channels_first" else kernel
        state, chunks = None, []
        for chunk in jnp.split(x, cuts, 1):
            options = {"dilation": dilation, "groups": groups, "layout": layout}
            y, state = causal_conv_step(chunk.transpose(axes), kernel, state, **options)
            chunks.append(y.transpose(axes))
        return jnp.concatenate(chunks, 1), state.transpose(axes)

    history = x[:, 11 - (taps - 1) * dilation :]
    (y, state), *grads = with_gradients(stream)(x, kernel, (dy, np.zeros_like(history)))
    assert_close((y, *grads), reference.passes(x, kernel, dy, causal(11, taps, dilation), groups))
    np.testing.assert_array_equal(state, history)


def test_decoding_integers_under_scan_and_vmap(rng):
    x, kernel = random(rng, (3, 9, 2), "int8"), random(rng, (3, 2, 5), "int8")
    step = functools.partial(causal_conv_step, dilation=2, preferred_element_type="int32")

    def decode(signal):
        first, state = step(signal[:2], kernel)
        rest = jax.lax.scan(lambda s, x: step(x[None], kernel, s)[::-1], state, signal[2:])[1]
        return jnp.concatenate([first, rest[:, 0]])

    y = jax.vmap(decode)(x)
    assert_close(y, reference.passes(x, kernel, y, causal(9, 3, 2))[0])


def test_errors():
    x, kernel = np.ones((2, 5, 3), np.float32), np.ones((4, 3, 3), np.float32)
    with pytest.raises(ValueError, match=r"in shape \(2, 3, 3\), got \(2, 5, 3\)"):
        causal_conv_step(x, kernel, x)
    with pytest.raises(ValueError, match="one spatial axis"):
        causal_conv_step(x, kernel[None])


@pytest.mark.parametrize("case", node_cases("CausalConvWithState"), ids=lambda case: case.name)
def test_onnx(case):
    x, kernel, bias, state = (*case.inputs, None, None)[:4]
    options = {
        "groups": x.shape[1],
        "dilation": case.attributes.get("dilation", 1),
        "layout": "channels_first",
        "preferred_element_type": "float32",
    }
    y, state = causal_conv_step(x, kernel, state, **options)
    y = y if bias is None else y + bias[:, None]
    y = y if case.attributes.get("activation", b"none") == b"none" else jax.nn.silu(y)
    assert_close((y.astype(x.dtype), state), case.outputs)
