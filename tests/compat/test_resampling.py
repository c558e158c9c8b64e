"""A dilated input together with a stride, which lax can express and `conv` cannot."""

import jax
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.compat import lax as compat_lax
from tests import reference
from tests.helpers import assert_close, assert_same_bits, random, with_gradients

# size, kernel, stride, padding, the input's dilation, the kernel's dilation, groups
LAYERS = [
    ((50,), (41,), (7,), ((20, 20),), (8,), (1,), 1),
    ((23,), (6,), (4,), ((5, 2),), (6,), (3,), 2),
    ((9,), (2,), (3,), ((0, 9),), (5,), (10,), 1),
    ((7, 9), (4, 5), (3, 1), ((2, 3), (4, 0)), (2, 3), (1, 2), 2),
    ((6, 11), (3, 2), (2, 3), ((1, 1), (0, 1)), (4, 1), (2, 1), 1),
]


def layer(module, stride, padding, inflation, dilation, groups, **options):
    letters = "AB"[: len(stride)]
    numbers = (f"N{letters}C", f"{letters}IO", f"N{letters}C")
    window = (stride, padding, inflation, dilation, numbers, groups)
    return lambda x, w: module.conv_general_dilated(x, w, *window, **options)


@pytest.mark.sample(1)
@pytest.mark.parametrize("case", LAYERS)
def test_against_a_loop_over_the_dilated_input(rng, case):
    size, kernel, stride, padding, inflation, dilation, groups = case
    x, w = random(rng, (3, *size, 4)), random(rng, (*kernel, 4 // groups, 6))
    length = tuple((n - 1) * gap + 1 for n, gap in zip(size, inflation))
    elements = (slice(None), *(slice(None, None, gap) for gap in inflation))
    dilated = np.zeros((3, *length, 4))
    dilated[elements] = x
    windows = reference.Windows(length, kernel, stride, dilation, padding, ("zeros",) * len(size))
    dy = random(rng, (3, *windows.out, 6))
    y, dx, dw = reference.passes(dilated, w, dy, windows, groups)
    expected = y, dx[elements], dw
    assert_close(with_gradients(layer(compat_lax, *case[2:], workspace=300))(x, w, dy), expected)
    # From outside, `swap` meets the convolutions that JAX writes for the gradients.
    assert_close(jaxconv.swap(with_gradients(layer(lax, *case[2:])))(x, w, dy), expected)


def test_a_nan_reaches_only_the_windows_that_cover_it(rng):
    f = jax.jit(layer(compat_lax, (7,), ((20, 20),), (8,), (1,), 1))
    x, w = random(rng, (1, 50, 1)), random(rng, (41, 1, 1))
    clean = f(x, w)
    x[0, 25] = np.nan
    covered = (abs(7 * np.arange(clean.shape[1]) - 8 * 25) <= 20)[:, None]
    np.testing.assert_array_equal(np.isnan(f(x, w))[0], covered)
    assert_same_bits(f(x, w), clean, ~covered)
