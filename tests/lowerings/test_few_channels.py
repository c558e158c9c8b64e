"""Signals of one or two channels: long filters, odd lengths, strides and holes."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.compat import lax as compat_lax
from tests.cases import pick
from tests.helpers import assert_close, assert_same_bits, on_cpu, random, shaped, with_gradients

P = functools.partial


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(24))
def test_the_band_with_holes_and_blocks(seed):
    rng = np.random.default_rng(seed)
    groups, c, o, k = (
        pick(rng, [1, 1, 2]),
        pick(rng, [1, 2]),
        pick(rng, [1, 2]),
        rng.integers(1, 90),
    )
    holes, stride, dilation = (pick(rng, [1, 1, 2, 3, 10]) for _ in range(3))
    x = random(rng, (pick(rng, [1, 3]), groups * c, k * dilation + rng.integers(20, 900)))
    kernel, padding = random(rng, (groups * o, c, k)), [tuple(rng.integers(-9, 150, 2).tolist())]
    options = {"window_strides": (stride,), "padding": padding, "feature_group_count": groups}
    options |= {"lhs_dilation": (holes,), "rhs_dilation": (dilation,)}

    def by_slices(x, kernel):
        spread = lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 0), (*padding[0], holes - 1)])
        spread = lax.optimization_barrier(spread)
        rest = options | {"padding": "VALID", "lhs_dilation": None}
        return lax.conv_general_dilated(spread, kernel, **rest)

    planning = {"algorithm": "banded", "workspace": pick(rng, [1, 5000, 2**20])}
    ours = P(compat_lax.conv_general_dilated, **options, **planning)
    dy = random(rng, jax.eval_shape(by_slices, x, kernel).shape)
    assert_close(*(with_gradients(f)(x, kernel, dy) for f in (ours, by_slices)))


def test_the_band_keeps_signs_of_infinities_and_the_bits_of_the_rest(rng):
    x, kernel, dy = random(rng, (500, 1)), random(rng, (74, 1, 1)), random(rng, (143, 1))
    ours, plain = (
        with_gradients(P(jaxconv.conv, stride=3, algorithm=name), repeatable=True)
        for name in ("banded", "im2col")
    )
    clean = ours(x, kernel, dy)
    x[5], x[499] = np.inf, -np.inf
    for actual, expected, before in zip(ours(x, kernel, dy), plain(x, kernel, dy), clean):
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        assert_same_bits(actual, before, finite)


@pytest.mark.sample(2)
@pytest.mark.parametrize(("length", "taps"), [(20_001, 5), (20_480, 80), (40_003, 30)])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_lone_long_row_is_cut_into_shorter_ones(rng, length, taps, stride):
    x, kernel = random(rng, (length, 2)), random(rng, (taps, 1, 2))
    y = jaxconv.conv(x, kernel, stride=stride, groups=2, algorithm="grouped")
    expected = [np.correlate(np.float64(x[:, i]), kernel[:, 0, i])[::stride] for i in range(2)]
    assert_close(y, np.transpose(expected))


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("shape", "taps", "dilation"),
    [((20_001, 1), 7, 1), ((20_001, 2), 33, 1), ((3000, 1), 1001, 1), ((2, 400, 9), 48, 2)],
)
@pytest.mark.parametrize("name", ["max", "mean"])
def test_long_pools_and_odd_lengths(rng, name, shape, taps, dilation):
    x, span = random(rng, shape), (taps - 1) * dilation + 1
    pool = {"max": jaxconv.max_pool, "mean": jaxconv.avg_pool}[name]
    f = P(pool, kernel_size=(taps,), stride=1, dilation=dilation, padding=[(3, -2)])
    padding = [*[(0, 0)] * (x.ndim - 2), (3, 0), (0, 0)]
    padded = np.pad(np.float64(x), padding, constant_values=-np.inf if name == "max" else 0)
    windows = np.lib.stride_tricks.sliding_window_view(padded[..., :-2, :], span, -2)
    expected = getattr(windows[..., ::dilation], name)(-1)
    y, dx = with_gradients(f)(x, dy := random(rng, expected.shape))
    assert_close(y, expected)
    products = expected * dy  # Both pools grow in proportion to `x`.
    assert abs((np.float64(dx) * x).sum() - products.sum()) < 1e-5 * abs(products).sum()


@pytest.mark.sample(1)
@pytest.mark.parametrize("padding", [(4, 0), (2, 3)])
@pytest.mark.parametrize("mode", ["symmetric", "wrap"])
def test_a_padding_mode_on_a_lone_long_row(rng, mode, padding):
    x, kernel = random(rng, (20_001, 1)), random(rng, (5, 1, 1))
    y = jax.jit(P(jaxconv.conv, padding=[padding], padding_mode=mode))(x, kernel)
    assert_close(y[:, 0], np.correlate(np.pad(np.float64(x[:, 0]), padding, mode), kernel.ravel()))


@on_cpu
@pytest.mark.parametrize("length", [480_000, 480_001])
@pytest.mark.parametrize(
    ("taps", "stride", "channels"), [(73, 1, 1), (1000, 1, 1), (121, 2, 1), (61, 3, 2)]
)
def test_auto_takes_the_band_for_long_filters(length, taps, stride, channels):
    operands = shaped(length, channels), shaped(taps, 1, channels)
    steps = jaxconv.explain(*operands, stride=stride, groups=channels).steps
    assert {step.lowering for step in steps} == {"banded"}


def test_onednn_never_gets_a_long_row_of_one_channel():
    """It took 2 seconds for this layer, where XLA takes 5 ms."""
    forward, *_ = jaxconv.explain(shaped(2_646_000, 1), shaped(37, 1, 32), stride=16).steps
    assert forward.lowering != "onednn"
