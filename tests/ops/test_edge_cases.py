"""Inputs that have broken other convolution libraries."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from jaxconv import col2im, conv, conv_kernel_grad, conv_transpose, im2col
from tests import reference
from tests.helpers import assert_close, compiled_text, on_cpu, random, shaped, with_gradients


def windows(size, kernel, padding, stride=1, mode="zeros"):
    rank = len(size)
    return reference.Windows(size, kernel, (stride,) * rank, (1,) * rank, padding, (mode,) * rank)


def test_infinity_stays_in_its_cell():
    x = np.ones((4, 4, 1), np.float32)
    x[0, 0] = np.inf
    columns = np.asarray(im2col(x, (3, 3))).reshape(4, 9)
    np.testing.assert_array_equal(columns[0], [np.inf, *[1] * 8])
    np.testing.assert_array_equal(columns[1:], 1)


@pytest.mark.parametrize("algorithm", ["auto", "im2col", "xla"])
def test_cropping_on_one_side_and_padding_on_the_other(rng, algorithm):
    x = random(rng, (1, 15, 6, 8))
    identity = np.eye(8, dtype=np.float32).reshape(1, 1, 8, 8)
    y = conv(x, identity, padding=((0, 0), (-5, 1)), algorithm=algorithm)
    np.testing.assert_array_equal(y, np.stack([x[:, :, 5], np.zeros((1, 15, 8))], 2))


def test_each_axis_needs_room_for_a_window():
    x, kernel = jnp.ones((1, 1, 2, 3)), jnp.ones((1, 1, 2, 2))
    with pytest.raises(ValueError, match="spatial axis 1 has no room for a window"):
        conv(x, kernel, padding=((5, 16), (-5, 1)), layout="channels_first")


def test_transposed_padding_0_is_valid(rng):
    y, kernel = random(rng, (1, 128, 128, 8)), random(rng, (4, 4, 2, 8))
    x = conv_transpose(y, kernel, stride=4, padding=0)
    assert_close(x, np.einsum("nhwo,ijco->nhiwjc", y, kernel).reshape(1, 512, 512, 2))
    np.testing.assert_array_equal(x, conv_transpose(y, kernel, stride=4, padding="VALID"))


def test_bfloat16_gradients_of_a_float32_result(rng):
    x, kernel = random(rng, (1, 8, 4), "bfloat16"), random(rng, (3, 4, 5), "bfloat16")
    dy = random(rng, (1, 6, 5))
    f = functools.partial(conv, preferred_element_type="float32")
    actual = with_gradients(f)(x, kernel, dy)
    expected = reference.passes(x, kernel, dy, windows((8,), (3,), ((0, 0),)))
    assert_close(actual, expected, dtype=["float32", "bfloat16", "bfloat16"])


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_grouped_integers_are_exact(rng, dtype):
    x, kernel = random(rng, (2, 6, 7, 32), dtype), random(rng, (3, 2, 16, 18), dtype)
    y = conv(x, kernel, groups=2, preferred_element_type="int32")
    w = windows((6, 7), (3, 2), ((0, 0), (0, 0)))
    np.testing.assert_array_equal(y, reference.passes(x, kernel, y, w, 2)[0])


def test_two_negative_window_counts_do_not_make_a_valid_one():
    with pytest.raises(ValueError, match="no room for a window"):
        col2im(jnp.ones((4, 3, 4)), (4, 5), (2, 2), dilation=8)


def test_wrong_grid_of_windows():
    with pytest.raises(ValueError, match="2x5 grid of windows, but 3x3 were expected"):
        col2im(jnp.ones((2, 5, 6)), (4, 5), (2, 3))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stride", 0),
        ("dilation", 0),
        ("groups", 0),
        ("stride", 1.5),
        ("stride", 2**63 - 1),
        ("padding", 2**63 - 1),
        ("padding", 1 - 2**63),
        ("padding", 2**31 - 1),
    ],
)
def test_impossible_numbers(name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name}.*{re.escape(str(value))}"):
        conv(jnp.ones((1, 5, 5, 1)), jnp.ones((2, 2, 1, 1)), **{name: value})


@pytest.mark.parametrize("algorithm", ["auto", "im2col", "depthwise"])
def test_the_largest_stride(rng, algorithm):
    x, kernel, dy = random(rng, (2, 7, 1)), random(rng, (3, 1, 2)), random(rng, (2, 1, 2))
    f = functools.partial(conv, stride=2**31 - 1, padding=1, algorithm=algorithm)
    w = windows((7,), (3,), ((1, 1),), stride=2**31 - 1)
    assert_close(with_gradients(f)(x, kernel, dy), reference.passes(x, kernel, dy, w))


def test_circular_padding_lands_on_the_named_axis(rng):
    x, kernel = random(rng, (1, 6, 20, 10)), random(rng, (4, 6, 3, 3))
    y = conv(x, kernel, padding=(0, 1), padding_mode="circular", layout="channels_first")
    assert y.shape == (1, 4, 18, 10)
    padded = np.pad(x, ((0, 0), (0, 0), (0, 0), (1, 1)), "wrap")
    assert_close(y, jax.lax.conv(padded, kernel, (1, 1), "VALID"))


@pytest.mark.parametrize("mode", ["wrap", "reflect", "symmetric", "edge", "constant"])
def test_padding_wider_than_the_axis(rng, mode):
    x = random(rng, (3, 2))
    padded = im2col(x, (1,), padding=[(11, 14)], padding_mode=mode)
    np.testing.assert_array_equal(padded, np.pad(x, ((11, 14), (0, 0)), mode))
    cols, w = random(rng, (1, 28, 1, 2), "int8"), windows((3,), (1,), ((11, 14),), mode=mode)
    image = col2im(
        cols, (3,), (1,), padding=w.padding, padding_mode=mode, flatten=False, dtype="int32"
    )
    np.testing.assert_array_equal(image, reference.col2im(cols, w))


@pytest.mark.parametrize("mode", ["circular", "reflect"])
def test_transpose_with_a_padding_mode(rng, mode):
    w = windows((5, 4), (2, 3), ((2, 1), (6, 3)), stride=2, mode=mode)
    y, kernel = random(rng, (2, *w.out, 3)), random(rng, (2, 3, 2, 3))
    x = conv_transpose(
        y, kernel, output_shape=w.size, stride=2, padding=w.padding, padding_mode=mode
    )
    assert_close(x, reference.passes(x, kernel, y, w)[1])


def test_same_padding_aligns_by_the_named_size(rng):
    y, kernel = random(rng, (1, 3, 2)), random(rng, (3, 4, 2))
    results = []
    for n in (5, 6):
        results.append(conv_transpose(y, kernel, output_shape=(n,), stride=2, padding="SAME"))
        f = functools.partial(reference.lax_conv, kernel=kernel, stride=(2,), padding="SAME")
        assert_close(results[-1], jax.linear_transpose(f, shaped(1, n, 4))(y)[0])
    assert not np.allclose(results[0], results[1][:, :5])


def test_oversized_window_is_an_error():
    with pytest.raises(ValueError, match="needs at least 11"):
        conv(jnp.ones((1, 10, 10, 1)), jnp.ones((11, 11, 1, 1)))


def test_empty_batch():
    x, kernel = jnp.ones((0, 10, 10, 1)), jnp.ones((2, 2, 1, 3))
    y, dx, dk = with_gradients(conv)(x, kernel, jnp.ones((0, 9, 9, 3)))
    assert (y.shape, dx.shape) == ((0, 9, 9, 3), x.shape)
    np.testing.assert_array_equal(dk, np.zeros(kernel.shape), strict=False)
    assert col2im(im2col(x, (2, 2)), (10, 10), (2, 2), reduce="mean").shape == x.shape
    assert "none" in repr(jaxconv.explain(x, kernel))


def test_padding_wider_than_the_kernel(rng):
    w = windows((11, 14), (3, 3), ((4, 4), (4, 4)))
    x, kernel = random(rng, (5, 11, 14, 2)), random(rng, (3, 3, 2, 2))
    dy = random(rng, (5, *w.out, 2))
    actual = with_gradients(functools.partial(conv, padding=4))(x, kernel, dy)
    assert_close(actual, reference.passes(x, kernel, dy, w))


def test_mean_of_large_windows(rng):
    x = random(rng, (8, 16, 1))
    assert_close(col2im(im2col(x, (8, 8)), (8, 16), (8, 8), reduce="mean"), x)


def test_mean_of_bytes_does_not_wrap():
    image = col2im(np.full((4, 5, 9), 255, np.uint8), (6, 7), (3, 3), reduce="mean")
    np.testing.assert_array_equal(image, np.full((6, 7, 1), 255, np.float32), strict=True)


@pytest.mark.parametrize(
    ("x", "kernel"), [((1, 2800, 2800, 32), (3, 3, 32, 32)), ((3, 30000, 30000, 1), (2, 2, 1, 1))]
)
@on_cpu
def test_no_index_can_wrap(x, kernel):
    """Both have over 2**31 elements of columns, and the second as many pixels."""
    f = functools.partial(conv, padding="SAME", algorithm="im2col")
    text = compiled_text(f, shaped(*x), shaped(*kernel))
    types = dict(re.findall(r"(%[\w.-]+) = \w+\[([\d,]*)\]", text))
    gathers = re.findall(r"(%[\w.-]+) = \S+ gather\((%[\w.-]+)", text)
    assert gathers
    for name in (name for pair in gathers for name in pair):
        assert math.prod(map(int, types[name].split(","))) < 2**31


def test_per_example_gradients_compile_alike_for_any_count():
    def lines(n):
        grad = jax.grad(lambda kernel, x: (conv(x, kernel, padding="SAME") ** 2).sum())
        per_example = jax.vmap(grad, (None, 0))
        return compiled_text(per_example, shaped(3, 3, 4, 4), shaped(n, 8, 8, 4)).count("\n")

    assert lines(2**16) < 1.5 * lines(2**10)


@pytest.mark.parametrize(("algorithm", "groups"), [("im2col", 1), ("depthwise", 2)])
def test_narrow_floats_are_summed_wide_across_blocks(algorithm, groups):
    """In bfloat16, 256 + 1 is 256."""
    x = jnp.ones((1, 1024, 2), "bfloat16")
    options = {"groups": groups, "algorithm": algorithm, "workspace": 1}
    grad = conv_kernel_grad(x, x, (1,), **options)
    assert_close(grad, np.full((1, 2 // groups, 2), 1024), dtype="bfloat16")
    middle = conv_transpose(x, jnp.ones((512, 2 // groups, 2), "bfloat16"), **options)[0, 800]
    assert_close(middle, np.full(2, 1024 // groups), dtype="bfloat16")


@pytest.mark.parametrize(
    ("algorithm", "taps", "stride"),
    [
        ("im2col", 2, 1),
        ("im2col", 3, 2),
        ("reshape", 2, 2),
        pytest.param("planar", 3, 2, marks=on_cpu),
        pytest.param("depthwise", 2, 1, marks=on_cpu),
        ("grouped", 2, 1),
        ("winograd", 2, 1),
    ],
)
def test_overlapping_blocks_count_each_window_once(rng, algorithm, taps, stride):
    """With a prime number of windows, the last block moves back over its neighbour."""
    w = windows((100 * stride + taps,), (taps,), ((0, 0),), stride)
    x, kernel, dy = (random(rng, s) for s in [(1, *w.size, 1), (taps, 1, 2), (1, 101, 2)])
    options = {"stride": stride, "algorithm": algorithm, "workspace": 128 if stride > 1 else 256}
    assert jaxconv.explain(x, kernel, **options).steps[2].blocks > 2
    step = with_gradients(functools.partial(conv, **options))
    assert_close(step(x, kernel, dy), reference.passes(x, kernel, dy, w))
    if algorithm != "winograd":  # A window that is masked in one operand only would give 0 * inf.
        infinite = functools.partial(np.full_like, fill_value=np.inf)
        np.testing.assert_array_equal(step(infinite(x), kernel, abs(dy))[2], np.inf)
        np.testing.assert_array_equal(step(abs(x), kernel, infinite(dy))[2], np.inf)
