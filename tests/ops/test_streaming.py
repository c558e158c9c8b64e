"""However a signal is cut into chunks, the result is the causal convolution's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import causal_conv_step, causal_conv_transpose_step
from tests import reference
from tests.cases import Case, pick
from tests.helpers import assert_close, cpu_mesh, on_cpu, random, shaped, with_gradients
from tests.onnx_cases import node_cases


def causal(steps, taps, dilation):
    padding = (((taps - 1) * dilation, 0),)
    return reference.Windows((steps,), (taps,), (1,), (dilation,), padding, ("zeros",))


@pytest.mark.sample(2)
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


def streamed(step, case, cuts, **options):
    """Takes and returns arrays in the case's form."""
    time = len(case.batch) + case.channels_first

    def stream(x, kernel):
        state, chunks = None, []
        for chunk in jnp.split(x, cuts, time):
            y, state = step(chunk, kernel, state, **options)
            chunks.append(y)
        return jnp.concatenate(chunks, time)

    return stream


def draw_stream(rng, rank, frames, stride):
    """A case whose first axis is padded as a stream's, and its options."""
    case = Case.draw(rng, rank)
    dilation = pick(rng, [1, 1, 2, 3])
    taps = int(rng.integers(-(-(stride - 1) // dilation) + 1, 8))
    time = (frames * stride, taps, stride, dilation, ((taps - 1) * dilation + 1 - stride, 0))
    w = reference.Windows(
        *((t, *rest[1:]) for t, rest in zip(time, case.windows)), ("zeros",) * rank
    )
    options = {"stride": w.stride, "dilation": w.dilation, "padding": w.padding[1:]}
    return case._replace(windows=w), options | {"layout": case.options["layout"]}


def draw_operands(rng, case, dtype="float32", channels=((1, 3, 2), (2, 2, 3), (4, 1, 1))):
    (groups, c, o), w = pick(rng, channels), case.windows
    x, y = case.values(rng, w.size, groups * c, dtype), case.values(rng, w.out, groups * o, dtype)
    return x, random(rng, (*w.kernel, c, groups * o), dtype), y, groups


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(9))
def test_random_chunks_of_a_strided_layer(strict, seed):
    rng = np.random.default_rng(seed)
    case, options = draw_stream(rng, 1 + seed % 3, 6, stride := pick(rng, [1, 2, 3, 4]))
    x, kernel, dy, groups = draw_operands(rng, case)
    cuts = [stride * int(i) for i in np.sort(rng.integers(0, 7, 2))]
    stream = streamed(causal_conv_step, case, cuts, groups=groups, **options)
    actual = with_gradients(stream)(case.image(x), case.kernel(kernel), case.image(dy))
    assert_close(actual, case.passes(reference.passes(x, kernel, dy, case.windows, groups)))


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(20, 29))
def test_random_chunks_of_a_transposed_layer(strict, seed):
    rng = np.random.default_rng(seed)
    case, options = draw_stream(rng, 1 + seed % 3, 6, pick(rng, [1, 2, 3, 4]))
    w = case.windows
    padding = (w.padding[0][::-1], *w.padding[1:])
    axes = zip(w.out, w.stride, w.kernel, w.dilation, padding)
    size = tuple((n - 1) * s + (k - 1) * d + 1 - sum(pair) for n, s, k, d, pair in axes)
    case = case._replace(windows=w._replace(size=size, padding=padding))
    dx, kernel, y, groups = draw_operands(rng, case)
    cuts = np.sort(rng.integers(0, 7, 2)).tolist()
    stream = streamed(causal_conv_transpose_step, case, cuts, groups=groups, **options)
    actual = with_gradients(stream)(case.image(y), case.kernel(kernel), case.image(dx))
    dy, x, dkernel = case.passes(reference.passes(dx, kernel, y, case.windows, groups))
    assert_close(actual, (x, dy, dkernel))


@pytest.mark.parametrize("transposed", [False, True])
def test_video_under_scan_where_ints_are_for_time(rng, transposed):
    step = causal_conv_transpose_step if transposed else causal_conv_step
    step = functools.partial(step, stride=2, dilation=3)
    video, kernel = random(rng, (12, 5, 4, 3), "bfloat16"), random(rng, (2, 3, 2, 3, 3), "bfloat16")
    _, zeros = step(video[:0], kernel)
    assert zeros.shape == (1 if transposed else 2, 5, 4, 3)
    chunks = video.reshape(6, 2, 5, 4, 3)
    _, results = jax.lax.scan(lambda state, x: step(x, kernel, state)[::-1], zeros, chunks)

    padding = ((0, 2) if transposed else (2, 0), (1, 1), (0, 1))
    size = (24 if transposed else 12, 5, 4)
    w = reference.Windows(size, (2, 3, 2), (2, 1, 1), (3, 1, 1), padding, ("zeros",) * 3)
    results = results.reshape(1, -1, 5, 4, 3)
    x, y = (results, video[None]) if transposed else (video[None], results)
    assert_close(results, reference.passes(x, kernel, y, w)[transposed], dtype="bfloat16")


def test_a_state_follows_a_sharded_chunk(rng):
    x, kernel, state = random(rng, (2, 5, 3)), random(rng, (3, 3, 4)), random(rng, (2, 2, 3))
    with jax.set_mesh(cpu_mesh({"b": 2})):
        actual = causal_conv_step(jax.device_put(x, jax.P("b")), kernel, jnp.asarray(state))
    assert [jax.typeof(a).sharding.spec[0] for a in actual] == ["b", "b"]
    assert_close(actual, causal_conv_step(x, kernel, state))


@on_cpu
def test_a_long_signal_without_a_state_is_not_copied():
    step = jax.jit(functools.partial(causal_conv_step, groups=64))
    step = step.lower(shaped(2, 4096, 64), shaped(4, 1, 64)).compile()
    assert step.memory_analysis().temp_size_in_bytes < 4096 * 64 * 4


@pytest.mark.parametrize(
    ("step", "kernel", "options", "message"),
    [
        (causal_conv_step, (4, 3, 3), {"state": np.ones((2, 5, 3))}, r"\(2, 3, 3\), got \(2, 5"),
        (causal_conv_step, (4, 3, 3), {"stride": 2}, "multiple of stride=2, such as 4 or 6"),
        (causal_conv_step, (8, 3, 3), {"stride": 8}, "multiple of stride=8, such as 8"),
        (causal_conv_step, (4, 3, 3), {"stride": 5}, "stride of at most 4"),
        (causal_conv_step, (4, 3, 3), {"padding": [(3, 0)]}, "0 spatial axes after time"),
        (causal_conv_step, (4, 3, 3), {"padding": "SAEM"}, "padding must be one of"),
        (causal_conv_step, (4, 3, 3, 3), {"padding": (1, 2)}, r"Write \[\(1, 1\)\]"),
        (causal_conv_transpose_step, (4, 3, 3), {"stride": 5}, "stride of at most 4"),
        (causal_conv_transpose_step, (4, 3, 2), {}, "forward convolution's kernel"),
        (
            causal_conv_transpose_step,
            (4, 3, 3),
            {"stride": 2, "state": np.ones((2, 2, 3))},
            r"in shape \(2, 1, 3\), got \(2, 2, 3\)",
        ),
    ],
)
def test_errors(step, kernel, options, message):
    with pytest.raises(ValueError, match=message):
        step(np.ones((2, 5, 3), np.float32), np.ones(kernel, np.float32), **options)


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
