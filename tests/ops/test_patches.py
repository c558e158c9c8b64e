"""im2col and col2im against the NumPy loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from jax import lax

import jaxconv
from tests import reference
from tests.cases import Case, pick, seeds
from tests.helpers import assert_close, planned_for, random, with_gradients

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.sample(1)
@pytest.mark.parametrize("rank", [1, 2, 3, 4])
@settings(max_examples=4)
@given(seed=seeds)
def test_values_gradients_and_adjoint_identity(rank, seed):
    rng = np.random.default_rng([seed, rank])
    case, flatten = Case.draw(rng, rank), pick(rng, [True, False])
    w, channels = case.windows, pick(rng, [1, 2, 3, 9])
    x = case.values(rng, w.size, channels, "float32")
    cols = case.values(rng, (*w.out, *w.kernel), channels, "float32")
    unfolded = case.columns(reference.im2col(x, w), flatten)
    folded = case.image(reference.col2im(cols, w))
    x, cols = case.image(x), case.columns(cols, flatten)
    options = {"kernel_size": w.kernel, "flatten": flatten, **case.options}

    columns, dx = with_gradients(functools.partial(jaxconv.im2col, **options))(x, cols)
    fold = functools.partial(jaxconv.col2im, output_shape=w.size, **options)
    image, dcols = with_gradients(fold)(cols, x)
    np.testing.assert_array_equal(columns, unfolded)
    np.testing.assert_array_equal(dcols, unfolded)
    assert_close((image, dx), (folded, folded))
    left, right = reference.widen(columns) * cols, reference.widen(image) * x
    assert abs(left.sum() - right.sum()) <= 1e-6 * np.abs(left).sum()


@pytest.mark.sample(2)
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    "axes",  # size, kernel, stride, dilation, padding
    [
        [(7, 2, 2, 3, (1, 0)), (6, 3, 1, 1, (-1, 2))],  # slice by slice
        [(19, 4, 4, 1, (0, 1)), (17, 3, 5, 1, (1, 0))],  # a stride keeps most taps away
        [(14, 10, 1, 1, (5, 4)), (25, 8, 3, 1, (-2, 3))],  # many taps
        [(60, 10, 1, 2, (0, 3)), (13, 9, 2, 1, (0, -1))],  # fewer windows than taps
        [(400, 74, 5, 3, (2, 1))],  # rows that would be mostly zeros
    ],
)
def test_the_accelerators_forms(rng, axes, layout):
    w = reference.Windows(*zip(*axes), ("zeros",) * len(axes))
    options = {"stride": w.stride, "padding": w.padding, "dilation": w.dilation, "layout": layout}
    case = Case(w, (2,), options)
    x, cols = (case.values(rng, size, 3, "float32") for size in (w.size, (*w.out, *w.kernel)))
    step = with_gradients(functools.partial(jaxconv.im2col, kernel_size=w.kernel, **options))
    with planned_for("gpu"):
        columns, image = step(case.image(x), case.columns(cols, True))
    np.testing.assert_array_equal(columns, case.columns(reference.im2col(x, w), True))
    assert_close(image, case.image(reference.col2im(cols, w)))


@settings(max_examples=5)
@given(seed=seeds)
def test_mean_inverts_im2col_and_fill_replaces_zeros(seed):
    rng = np.random.default_rng(seed)
    case = Case.draw(rng, pick(rng, [1, 2]))
    w = case.windows
    x = case.values(rng, w.size, 2, "float32")
    cols = jaxconv.im2col(case.image(x), w.kernel, fill_value=np.nan, **case.options)
    np.testing.assert_array_equal(cols, case.columns(reference.im2col(x, w, np.nan), True))
    covered = reference.col2im(reference.im2col(np.ones_like(x), w), w) > 0
    image = jaxconv.col2im(cols, w.size, w.kernel, reduce="mean", **case.options)
    assert_close(image, case.image(x * covered))


@pytest.mark.sample(2)
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "complex64"])
def test_any_dtype(rng, dtype, layout):
    w = reference.Windows((5, 7), (2, 3), (1, 2), (1, 1), ((1, 0), (2, 1)), ("zeros", "reflect"))
    options = {"stride": w.stride, "padding": w.padding, "padding_mode": w.modes, "layout": layout}
    case = Case(w, (2,), options)
    x = random(rng, (2, 5, 7, 3), dtype)
    cols, expected = jaxconv.im2col(case.image(x), w.kernel, **options), reference.im2col(x, w)
    assert cols.dtype == dtype
    assert np.asarray(cols).tobytes() == case.columns(expected, True).tobytes()
    image = jaxconv.col2im(cols, w.size, w.kernel, **options)
    expected = reference.col2im(expected, w)
    expected = case.image(expected.astype(dtype) if "int" in dtype else expected)
    assert_close(image, expected, dtype="int32" if dtype == "bool" else dtype)


def test_special_floats_keep_their_bits():
    x = np.array([0x80000000, 0x7FC00123, 0x00000001, 0xFF800000], np.uint32).reshape(4, 1)
    cols = jaxconv.im2col(x.view(np.float32), (2,), padding=1)
    np.testing.assert_array_equal(np.asarray(cols).view(np.uint32)[1:, 0], x[:, 0])


def test_matches_lax_patches(rng):
    x = random(rng, (2, 3, 7, 9))
    expected = lax.conv_general_dilated_patches(x, (2, 3), (2, 1), "SAME", rhs_dilation=(1, 2))
    options = {"stride": (2, 1), "padding": "SAME", "dilation": (1, 2), "layout": "channels_first"}
    assert_close(jaxconv.im2col(x, (2, 3), **options), expected)


def test_max_pool_and_fill_has_no_gradient(rng):
    x = random(rng, (2, 6, 7, 3)) - 5

    def pool(x, fill):
        cols = jaxconv.im2col(x, (3, 2), stride=2, padding="SAME", fill_value=fill, flatten=False)
        return cols.max((-3, -2))

    expected = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")
    np.testing.assert_array_equal(pool(x, -jnp.inf), expected)
    assert jax.grad(lambda fill: pool(x, fill).sum())(1.0) == 0
