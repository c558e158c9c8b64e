"""Whatever is cut, and however small the slices, the results are those of the whole arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from jaxconv.compat import image, ndimage, signal
from jaxconv.compat import torch as F
from tests.cases import MODES, pick
from tests.helpers import assert_close, budget, on_cpu, random, with_gradients

pytestmark = on_cpu
P = functools.partial


def window(rng, rank=2):
    def each(values):
        return tuple(pick(rng, values) for _ in range(rank))

    return each([1, 2, 3, 4]), {
        "stride": each([1, 1, 2, 3]),
        "dilation": each([1, 1, 2]),
        "padding": each([(0, 0), (2, 1), (1, 4), (-1, 2), (3, -2)]),
        "padding_mode": each(["zeros", *MODES]),
    }


def with_ties(x):
    return x - jax.lax.stop_gradient(x - x.round())


def draw(name, rng):
    """A seeded call, and the shapes of its operands."""
    (kernel, options), x = window(rng), (pick(rng, [1, 3]), 101, 94, pick(rng, [1, 5]))
    scipy = {"mode": pick(rng, ["reflect", "wrap", "constant", "mirror"]), "axes": (1, 2)}
    if name in ("conv", "im2col"):  # These are sliced only for a padding mode.
        options["padding_mode"] = (pick(rng, ["circular", "reflect"]), options["padding_mode"][1])
        options["padding"] = (pick(rng, [(2, 1), (-1, 2)]), options["padding"][1])
    if "pool" in name:  # With few channels, this needs a padded copy.
        options["stride"] = (options["stride"][0], 1)
    rates = {"up": pick(rng, [1, 2, 6]), "down": pick(rng, [1, 3, 4])}
    edge = pick(rng, ["line", "wrap", "antireflect"])
    return {
        "conv": (P(jaxconv.conv, **options, algorithm="im2col"), x, (*kernel, x[-1], 2)),
        "im2col": (P(jaxconv.im2col, kernel_size=kernel, **options | {"stride": (5, 3)}), x),
        "max_pool": (lambda x: jaxconv.max_pool(with_ties(x), kernel, **options).clip(-9), x),
        "avg_pool": (P(jaxconv.avg_pool, kernel_size=kernel, **options, count_padding=False), x),
        "correlate": (lambda x, w, c: ndimage.correlate(x, w, cval=c, **scipy), x, (3, 4), ()),
        "stencil": (lambda x, c: ndimage.correlate(x, np.tri(3, 4), cval=c, **scipy), x, ()),
        "median": (lambda x, c: ndimage.median_filter(x, (2, 3), cval=c, **scipy), x, ()),
        "upfirdn": (P(signal.upfirdn, **rates, mode=edge), (7,), (2, 1501)),
        "deform": (jaxconv.deform_conv, (7, 9, 2), (2, 2, 3), (7, 8, 2)),
        "adaptive": (P(F.adaptive_max_pool2d, output_size=(7, 40)), (2, 3, 31, 94)),
    }[name]


NAMES = ["conv", "im2col", "max_pool", "avg_pool", "correlate", "stencil", "median", "upfirdn"]
CASES = [*((name, seed) for name in NAMES for seed in range(4)), ("deform", 0), ("adaptive", 0)]


@pytest.mark.sample(4)
@pytest.mark.parametrize(("name", "seed"), CASES)
def test_values_and_gradients(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    f, *shapes = draw(name, rng)
    operands = [random(rng, shape) for shape in shapes]
    operands.append(random(rng, jax.eval_shape(f, *operands).shape))
    whole = with_gradients(f).lower(*operands)
    expected = whole.compile()(*operands)
    with budget(1000 if name == "deform" else 9000):
        sliced = with_gradients(f).lower(*operands)
    assert sliced.as_text().count("stablehlo.while") > whole.as_text().count("stablehlo.while")
    assert_close(sliced.compile()(*operands), expected, 1e-4)  # Some sum 100,000 terms.


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "f",
    [
        P(ndimage.gaussian_filter, sigma=1.3, mode="constant", cval=0.7),
        P(ndimage.uniform_filter, size=(1, 4, 3), mode="wrap"),
        P(ndimage.maximum_filter, size=3, origin=1),
        P(F.max_pool2d, kernel_size=(9, 10), stride=2, padding=1, return_indices=True),
        lambda x: jaxconv.quantized_conv(x[..., None], x[:2, :3, :1, None], 7, 9, padding="SAME"),
        P(F.interpolate, size=40, mode="nearest"),
        P(image.resize, shape=(3, 150, 94), method="nearest"),
    ],
)
def test_bytes_are_the_same(rng, f):
    x = jnp.asarray(random(rng, (3, 101, 94), "uint8"))
    expected = f(x)
    with budget(20_000):
        assert_close(f(x), expected)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "replicate", "circular"])
def test_a_false_edge_brings_no_unread_nan_into_a_kernel_gradient(rng, mode):
    options = {"stride": 4, "padding": [(2, 1)], "padding_mode": mode, "algorithm": "im2col"}
    x, dy = random(rng, (4001, 1)), random(rng, (1001, 1))
    reads = jaxconv.conv_transpose(dy**0, np.ones((2, 1, 1), "f"), output_shape=(4001,), **options)
    f = P(jaxconv.conv_kernel_grad, dy=dy, kernel_size=(2,), **options)
    expected = f(x)
    with budget(3000):
        assert "stablehlo.while" in jax.jit(f).lower(x).as_text()
        assert_close(f(np.where(reads, x, np.nan)), expected, 1e-4)


@pytest.mark.sample(2)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_an_infinity_between_two_slices_stays_infinite_in_a_kernel_gradient(rng, mode, stride):
    options = {"stride": stride, "padding": [(3, 1)], "padding_mode": mode, "algorithm": "im2col"}
    x, dy = random(rng, (1201, 1)), abs(random(rng, (1201 // stride + 1, 1))) + 0.5
    reads = np.pad(
        np.arange(1201), (3, 1), {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    )
    reads = np.lib.stride_tricks.sliding_window_view(reads, 4)[::stride]
    f = jax.jit(P(jaxconv.conv_kernel_grad, kernel_size=(4,), **options))
    with budget(2000):
        assert "stablehlo.while" in f.lower(x, dy).as_text()
        for a, i in ((each, i) for each in (x, dy) for i in range(len(each))):
            a[i], before = np.inf, a[i].copy()
            expected = (np.float64(x)[reads, 0] * dy).sum(0)
            np.testing.assert_allclose(f(x, dy).ravel(), expected, atol=1e-3)
            a[i] = before


@pytest.mark.sample(2)
@pytest.mark.parametrize("mode", ["constant", "reflect", "wrap", "resample"])
def test_an_infinity_between_two_slices_stays_infinite_in_a_filter_gradient(rng, mode):
    x, weights = random(rng, (1201,)), random(rng, (4,))

    def total(weights, x):
        if mode == "resample":
            return signal.upfirdn(weights, x, 2, 3, mode="edge").sum()
        return ndimage.correlate(x, weights, mode=mode, cval=2.0).sum()

    f = jax.jit(jax.grad(total, (0, 1)))

    def with_each_pixel_infinite():
        found = [f(weights, np.where(np.arange(1201) == i, np.inf, x)) for i in range(1201)]
        return np.array([np.concatenate(pair) for pair in found])

    expected = with_each_pixel_infinite()
    assert np.isinf(expected).any(1).all()
    with budget(2000):
        assert "stablehlo.while" in f.lower(weights, x).as_text()
        np.testing.assert_allclose(with_each_pixel_infinite(), expected, atol=1e-3)
