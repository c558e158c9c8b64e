"""Each result is a sum of the products in its own window, and nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from benchmarks import contenders, odd
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import autotune
from jaxconv.compat import lax as compat_lax
from jaxconv.compat import torch as compat_torch
from tests import layers, reference
from tests.helpers import (
    assert_close,
    assert_same_bits,
    cpu_mesh,
    has_xla_convolution,
    on_cpu,
    random,
    shaped,
    with_gradients,
)

P = functools.partial


def windows(kernel, padding, stride=(1, 1), dilation=(1, 1), modes=("zeros",) * 2):
    return reference.Windows((22, 25), kernel, stride, dilation, padding, modes)


CROPPED = windows((3, 2), ((1, 1), (-2, 0)))
VALID = windows((3, 3), ((0, 0), (0, 0)))
GAPS = windows((2, 3), ((1, 0), (-1, 1)), stride=(3, 4))
STRIDED = windows((4, 2), ((2, 0), (0, -1)), (2, 1), (1, 3), ("reflect", "zeros"))

# algorithm, windows, channels, features, groups. Twice the channels makes a pass run mirrored.
LAYERS = [
    ("auto", VALID, 64, 80, 1),
    ("auto", CROPPED, 128, 64, 1),
    ("autotune", VALID, 64, 80, 1),
    ("im2col", CROPPED, 128, 96, 1),
    ("im2col", VALID, 24, 4, 2),
    ("im2col", STRIDED, 6, 4, 2),
    ("im2col", GAPS, 3, 4, 1),
    ("reshape", GAPS, 6, 4, 2),
    ("reshape", windows((1, 1), ((-1, 1), (0, -2))), 8, 3, 1),
    ("depthwise", CROPPED, 4, 8, 4),
    ("depthwise", GAPS, 5, 5, 5),
    ("grouped", CROPPED, 8, 6, 2),
    ("grouped", STRIDED, 4, 6, 2),
    ("planar", CROPPED, 16, 2, 1),
    ("planar", GAPS, 4, 6, 2),
    ("xla", CROPPED, 64, 80, 1),
    ("xla", STRIDED, 3, 4, 1),
    ("onednn", CROPPED, 24, 40, 1),
    ("onednn", CROPPED, 32, 16, 8),
    ("onednn", CROPPED, 20, 20, 20),
    ("onednn", GAPS, 3, 16, 1),
    ("onednn", STRIDED, 16, 24, 2),
]
LAYERS += [
    (name, windows(kernel[:2], ((1, 0), (-1, 1)), stride), kernel[2] * groups, kernel[3], groups)
    for name, (kernel, stride, groups) in layers.LAYERS.items()
    if name in LOWERINGS and LOWERINGS[name].exact and name != "xla"
]


@pytest.mark.sample(10)
@pytest.mark.parametrize(("algorithm", "w", "channels", "features", "groups"), LAYERS)
def test_what_a_sum_does_not_cover_cannot_change_it(rng, algorithm, w, channels, features, groups):
    assert_exact(rng, algorithm, w, channels, features, groups)


@pytest.mark.sample(1)
@pytest.mark.parametrize("layer", LAYERS[:3])
def test_the_plans_without_onednn_are_as_exact(rng, without_onednn, layer):
    assert_exact(rng, *layer)


def assert_exact(rng, algorithm, w, channels, features, groups):
    x, dy = random(rng, (3, *w.size, channels)), random(rng, (3, *w.out, features))
    kernel = random(rng, (*w.kernel, channels // groups, features))
    options = {"stride": w.stride, "padding": w.padding, "dilation": w.dilation, "groups": groups}
    options |= {"padding_mode": w.modes, "algorithm": algorithm}
    if channels < 64:
        options["workspace"] = 7000
    elif algorithm != "xla" and jax.default_backend() == "cpu":
        with contenders.onednn(False):
            loose = jaxconv.explain(x, kernel, **options | {"algorithm": "auto"}, exact=False)
        assert "winograd" in repr(loose)
    layer, step = (with_gradients(P(jaxconv.conv, **options), same) for same in (False, True))
    if jax.default_backend() == "gpu" and has_xla_convolution(layer, x, kernel, dy):
        pytest.skip("cuDNN is only as exact as lax")
    clean = step(x, kernel, dy)

    def spots(a):
        """Corners and edges, which only some taps read, and a pixel in the middle."""
        mask = np.zeros(a.shape, bool)
        mask[0, 0, 0, 0] = mask[2, -1, -1, -1] = mask[1, 0, 2, 1] = mask[1, 4, 3, 0] = True
        return mask

    ones = np.ones_like
    y_hit, _, kernel_hit = hits(spots(x), ones(kernel), ones(dy), w, groups)
    _, x_hit, _ = hits(ones(x), ones(kernel), spots(dy), w, groups)
    # A tap that reads padding may multiply its zero by the cotangent.
    feature_hit = spots(dy).any((0, 1, 2))
    for poison in (1e9, np.nan, -np.inf):
        y, dx, dkernel = step(np.where(spots(x), poison, x), kernel, dy)
        assert_same_bits(y, clean[0], ~y_hit)
        assert_same_bits(dx, clean[1])
        assert_same_bits(dkernel, clean[2], ~kernel_hit)
        _, dx, by_dy = step(x, kernel, np.where(spots(dy), poison, dy))
        assert_same_bits(dx, clean[1], ~x_hit)
        assert_same_bits(by_dy, clean[2], ~feature_hit)
        if not np.isfinite(poison):
            for result, hit in [(y, y_hit), (dkernel, kernel_hit), (dx, x_hit)]:
                np.testing.assert_array_equal(np.isfinite(result), ~hit)


def hits(x, kernel, dy, w, groups):
    """Which results have a term that is not zero."""
    return [a > 0 for a in reference.passes(*map(np.float32, (x, kernel, dy)), w, groups)]


@pytest.mark.parametrize(("padding", "tainted"), [([(-1, 0)], []), ("VALID", [0])])
def test_a_nan_reaches_only_the_taps_that_read_it(rng, padding, tainted):
    x, kernel = random(rng, (1, 10, 8)), random(rng, (3, 8, 4))
    x[0, 0] = np.nan
    grad = jax.grad(lambda k: jaxconv.conv(x, k, padding=padding).sum())(kernel)
    assert np.flatnonzero(np.isnan(grad).any((1, 2))).tolist() == tainted


@pytest.mark.sample(2)
@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((32, 64, 60, 16), (11, 10, 16, 16)),
        ((8, 128, 120, 3), (15, 14, 3, 3)),
        ((4, 4000, 16), (200, 16, 16)),
        ((16, 64, 60, 32), (31, 30, 1, 32)),
        ((16, 64, 60, 64), (23, 22, 16, 64)),
    ],
)
def test_a_large_kernel_keeps_a_nan_in_its_windows(rng, shape, kernel, precision):
    """Left to itself, cuDNN takes an FFT for such layers."""
    f = P(jaxconv.conv, precision=precision, groups=shape[-1] // kernel[-2])
    x, w = random(rng, shape), random(rng, kernel)
    dy = random(rng, jax.eval_shape(f, x, w).shape)
    x.flat[0] = np.nan
    y, _, dw = with_gradients(f)(x, w, dy)
    assert np.isnan(y).any(-1).sum() == np.isnan(dw).any(-1).sum() == 1


def test_an_infinity_keeps_its_sign_in_the_kernel_gradient():
    x, dy = np.ones((1, 10, 8), np.float32), np.ones((1, 8, 2), np.float32)
    x[0, 1, 0], dy[0, 0] = np.inf, -1
    grad = jaxconv.conv_kernel_grad(x, dy, (3,))
    np.testing.assert_array_equal(grad[:, 0, 0], [np.inf, -np.inf, 6])


def test_an_empty_chunk_reads_nothing():
    x, kernel, state = jnp.ones((0, 2)), jnp.ones((3, 2, 4)), jnp.full((2, 2), jnp.nan)
    grad = jax.grad(lambda k: jaxconv.causal_conv_step(x, k, state)[0].sum())(kernel)
    np.testing.assert_array_equal(grad, 0)


def test_a_causal_layer_never_reads_the_future(rng, each_cpu_plan):
    x, kernel = random(rng, (4, 512, 256)), random(rng, (3, 256, 256))
    past = np.arange(512)[:, None] < 258
    step = with_gradients(P(jaxconv.conv, padding="CAUSAL"))
    dy = random(rng, x.shape) * past
    y, dx, _ = step(x, kernel, dy)
    np.testing.assert_array_equal(dx[:, 258:], 0)
    for future in (1e9, np.nan):
        assert_same_bits(step(np.where(past, x, future), kernel, dy)[0], y, past)


@pytest.mark.sweep
def test_a_masked_kernel_gives_masked_pixels_no_gradient(rng, each_cpu_plan):
    x, kernel = random(rng, (4, 32, 32, 64)), random(rng, (3, 3, 64, 64))
    kernel.reshape(9, -1)[4:] = 0
    swapped = jaxconv.swap(P(reference.lax_conv, padding="SAME"))
    grad = jax.grad(lambda x: swapped(x, kernel)[0, 13, 18].sum())(x)
    assert np.argwhere(np.any(grad, -1)).tolist() == [
        *([0, 12, column] for column in (17, 18, 19)),
        [0, 13, 17],
    ]


@on_cpu  # At the tests' precision, cuDNN takes Winograd's algorithm for this layer.
def test_large_values_that_share_no_window_cost_no_accuracy(rng, each_cpu_plan):
    x, dy = random(rng, (4, 34, 34, 64)), random(rng, (4, 32, 32, 64))
    x[0, 9, 9] = dy[0, 11, 11] = 1e6
    w = reference.Windows((34, 34), (3, 3), (1, 1), (1, 1), ((0, 0),) * 2, ("zeros",) * 2)
    expected = reference.passes(x, np.zeros((3, 3, 64, 64)), dy, w)[2]
    assert_close(jaxconv.conv_kernel_grad(x, dy, (3, 3)), expected)


LAST, FIRST = [(8, 28, 30, 192), (3, 3, 192, 192)], [(8, 192, 28, 30), (192, 192, 3, 3)]
BY_ROWS = {"mesh": cpu_mesh({"rows": 2}, jax.sharding.AxisType.Auto), "spec": jax.P(None, "rows")}


def causal_kernel_grad(x, kernel, **options):
    """In one dimension, Winograd wins only this pass."""
    return jax.grad(lambda kernel: jaxconv.causal_conv_step(x, kernel, **options)[0].sum())(kernel)


ENTRANCES = {
    "conv": (jaxconv.conv, LAST),
    "conv_transpose": (jaxconv.conv_transpose, LAST),
    "conv_kernel_grad": (P(jaxconv.conv_kernel_grad, kernel_size=(3, 3), padding=1), LAST[:1] * 2),
    "causal_conv_step": (causal_kernel_grad, [(8, 4096, 256), (3, 256, 256)]),
    "sharded_conv": (P(jaxconv.sharded_conv, padding=1, **BY_ROWS), LAST),
    "sharded_conv_transpose": (P(jaxconv.sharded_conv_transpose, padding=1, **BY_ROWS), LAST),
    "swap": (lambda *a, **options: jaxconv.swap(lax.conv, **options)(*a, (1, 1), "SAME"), FIRST),
    "lax.conv": (P(compat_lax.conv, window_strides=(1, 1), padding="SAME"), FIRST),
    "lax.conv_transpose": (P(compat_lax.conv_transpose, strides=(1, 1), padding="SAME"), LAST),
    "torch.conv2d": (compat_torch.conv2d, FIRST),
    "torch.conv_transpose2d": (compat_torch.conv_transpose2d, FIRST),
}


@pytest.mark.sample(3)
@on_cpu
@pytest.mark.parametrize("name", ENTRANCES)
def test_only_exact_false_or_its_name_allows_winograd(each_cpu_plan, name):
    f, shapes = ENTRANCES[name]

    def gemms(**options):
        text = jax.jit(P(f, **options)).lower(*(shaped(*s) for s in shapes)).as_text()
        return text.count("stablehlo.dot_general") + text.count("onednn$matmul")

    assert max(gemms(), gemms(exact=True)) <= gemms(algorithm="im2col", exact=False) == 1
    assert gemms(exact=False) == gemms(algorithm="winograd") == 4  # Three are its transforms.
    with jax.default_matmul_precision("highest"):
        assert gemms(exact=False) <= 1
    with pytest.raises(TypeError, match="exact must be True or False"):
        gemms(exact="no")


@on_cpu
@pytest.mark.parametrize(
    ("options", "tried"),
    [({}, False), ({"exact": False}, True), ({"exact": False, "precision": "highest"}, False)],
)
def test_autotune_tries_winograd_only_where_it_is_allowed(monkeypatch, options, tried):
    monkeypatch.setattr(autotune, "measure", lambda plans: {plan.lowering: 1 for plan in plans})
    options = {"algorithm": "autotune"} | options
    for step in jaxconv.explain(shaped(1, 9, 32), shaped(3, 32, 32), **options).steps:
        assert ("winograd" in step.seconds) == tried


@pytest.mark.by_version
@pytest.mark.sample(1)
@on_cpu
@pytest.mark.parametrize("seed", range(6))
def test_a_nan_spreads_no_further_where_auto_picks_xla(optimized, without_onednn, seed):
    rng = np.random.default_rng(seed)
    drawn = iter(lambda: odd.draw(rng, (1e5, 2e7), 1e5), None)
    grouped = (layer for layer in drawn if (layer.groups > 1) == (seed % 3 > 0))
    layer = next(each for each in grouped if contenders.passes_by("XLA", each)[0] != "-")
    auto, gather = (
        with_gradients(contenders.by_jaxconv(layer, algorithm=name)) for name in ("auto", "im2col")
    )
    # A NaN in `y` may meet the padding in a kernel gradient, which the conventions leave open.
    spoiled = [(0, (0, 2)), (2, (1,))] if layer.op == "conv" else [(0, (0,)), (2, (1, 2))]
    for operand, results in spoiled:
        arrays = layer.arrays()
        arrays[operand].flat[rng.integers(arrays[operand].size)] = np.nan
        actual, expected = auto(*arrays), gather(*arrays)
        for i in results:
            assert np.array_equal(np.isnan(actual[i]), np.isnan(expected[i]))
            assert_close(jax.numpy.nan_to_num(actual[i]), np.nan_to_num(expected[i]))
