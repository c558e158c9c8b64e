"""Every public function reads a NumPy operand before it returns, in either byte order."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from jaxconv.compat import torch as F
from tests.calls import CALLS, operands_for
from tests.helpers import assert_close, assert_same_bits, random


def aligned(a):
    """A copy that JAX would use in place, since it starts at a multiple of 64 bytes."""
    raw = np.empty(a.nbytes + 64, np.uint8)
    copy = np.ndarray(a.shape, a.dtype, raw, -raw.ctypes.data % 64)
    copy[...] = a
    return copy


def assert_same(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(a, jax.Array)
        assert_same_bits(a, e)


def mixes(name, operands):
    """Which operands are NumPy's. SciPy's drop-ins are ours only if one of them is JAX's."""
    if not name.startswith(("ndimage", "signal")):
        return [[True] * len(operands)]
    return [[i != j for i in range(len(operands))] for j in range(len(operands))]


@pytest.mark.by_version
@pytest.mark.sample(30)
@pytest.mark.parametrize("name", CALLS)
def test_a_buffer_may_be_filled_again(rng, name):
    """Inside `jit`, whatever keeps a reference reads the buffer late, and not only by chance."""
    f, operands = CALLS[name][0], operands_for(name, rng)

    def program(from_numpy, order, refill):
        def call():
            buffers = [aligned(a.astype(a.dtype.newbyteorder(order))) for a in operands]
            given = (b if m else jnp.array(a) for a, b, m in zip(operands, buffers, from_numpy))
            result = f(*given)
            for buffer in buffers * refill:
                buffer[...] = 0
            return result

        return jax.jit(call).lower().as_text()

    for from_numpy in mixes(name, operands):
        expected = program(from_numpy, "=", False)
        assert program(from_numpy, "=", True) == program(from_numpy, "S", True) == expected


@pytest.mark.by_version
@pytest.mark.sample(8)
@pytest.mark.parametrize("name", CALLS)
def test_an_eager_loop_gets_each_frame(rng, name):
    f, frames = CALLS[name][0], [operands_for(name, rng) for _ in range(2)]
    expected = [f(*map(jnp.array, frame)) for frame in frames]
    from_numpy = mixes(name, frames[0])[-1]
    for order in "=S":
        buffers, results = [aligned(a.astype(a.dtype.newbyteorder(order))) for a in frames[0]], []
        for frame in frames:
            for buffer, a in zip(buffers, frame):
                buffer[...] = a
            results.append(
                f(*(b if m else jnp.array(a) for a, b, m in zip(frame, buffers, from_numpy)))
            )
        if name.startswith("map_tiles") and jax.default_backend() == "gpu":
            assert_close(results, expected)  # It adds overlapping tiles in no fixed order.
        else:
            assert_same(results, expected)


@pytest.mark.by_version
def test_calls_that_wait_in_a_queue_get_their_own_frames():
    buffer, results = aligned(np.zeros((1, 3, 300, 400), "float32")), []
    for frame in range(20):
        buffer[...] = frame
        results.append(F.interpolate(buffer, scale_factor=2, mode="bilinear"))
    assert [(y.min(), y.max()) for y in results] == [(frame, frame) for frame in range(20)]


def test_a_gradient_that_is_taken_later_reads_the_old_values(rng):
    x, kernel = aligned(random(rng, (2, 9, 3))), jnp.asarray(random(rng, (2, 3, 4)))
    y, pull_back = jax.vjp(lambda kernel: jaxconv.conv(x, kernel), kernel)
    expected = jax.block_until_ready(pull_back(y))
    x[...] = 0
    assert_same(pull_back(y), expected)


def peak(call):
    jax.block_until_ready(call())
    tracemalloc.start()
    try:
        jax.block_until_ready(call())
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8"])
def test_a_memory_map_is_copied_once_at_most(tmp_path, dtype):
    x, size = np.memmap(tmp_path / "x", dtype, "w+", shape=(4096, 1024, 1)), 4 * 4096 * 1024
    out, kernel = np.ones(x.shape, "float32"), np.ones((1, 1, 1, 1), "float32")
    assert peak(lambda: F.conv2d(x.T, kernel, stride=64)) < 1.1 * size
    assert peak(lambda: jaxconv.swap(jaxconv.max_pool)(x, (8, 8))) < 1.1 * size
    assert peak(lambda: jaxconv.explain(x, kernel)) < size / 4
    assert peak(lambda: jaxconv.map_tiles(jnp.cos, x, (128, 512), out=out)) < size / 2


def test_jax_takes_the_copy_as_it_is(rng):
    copy = jaxconv._ops.operands.as_array("x", random(rng, (1001,), "float64")[1:])
    array = jax.device_put(copy, jax.devices("cpu")[0])
    assert array.unsafe_buffer_pointer() == copy.ctypes.data


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ma.masked_equal([[1.0], [2.0]], 1), r"x is a masked array.*x\.filled"),
        (np.array([["a"], ["b"]]), "x must hold numbers, got <U1"),
        (np.array([[1], [None]]), "x must hold numbers, got object"),
    ],
)
def test_what_holds_no_plain_numbers_is_refused(x, message):
    with pytest.raises(TypeError, match=message):
        jaxconv.max_pool(x, (2,))
