"""Temporaries stay within 3 times the largest array plus 64 MB. Nothing is run, only compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from benchmarks import contenders, odd
from jaxconv.compat import lax as compat_lax
from tests.cases import MODES, pick
from tests.helpers import shaped

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the bound is the CPU's")

P = functools.partial


def assert_bounded(f, *operands):
    lowered = jax.jit(f).lower(*operands)
    arrays = jax.tree.leaves((operands, lowered.out_info))
    largest = max(a.size * jnp.dtype(a.dtype).itemsize for a in arrays)
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= 3 * largest + 64e6


def assert_step_bounded(f, *operands):
    def step(dy, *operands):
        y, pull_back = jax.vjp(f, *operands)
        return y, pull_back(dy)

    assert_bounded(step, jax.eval_shape(f, *operands), *operands)


def large_layer(seed):
    """Its arrays are large enough that the 64 MB hide little."""
    rng = np.random.default_rng(seed)
    while True:
        layer = odd.draw(rng, (1e8, 1e12), 1e8)
        x, _, y = map(np.prod, layer.shapes())
        if max(x, y) > 5e6:
            return layer, rng


def in_layout(shapes, layout, dtype):
    views = [np.broadcast_to(0, shape) for shape in shapes]
    views = contenders.channels_first(*views) if layout == "channels_first" else views
    return [shaped(*view.shape, dtype=dtype) for view in views]


@pytest.mark.parametrize("seed", range(24))
def test_odd_layers(seed):
    layer, rng = large_layer(seed)
    layout = pick(rng, ["channels_last", "channels_last", "channels_first"])
    x, kernel, _ = in_layout(layer.shapes(), layout, pick(rng, ["float32", "float32", "bfloat16"]))
    options = {"layout": layout, "padding_mode": pick(rng, ["zeros"] * 8 + MODES)}
    options |= {
        "exact": pick(rng, [True, False]),
        "algorithm": pick(rng, ["auto"] * 3 + ["im2col"]),
    }
    assert_step_bounded(contenders.by_jaxconv(layer, **options), x, kernel)


@pytest.mark.parametrize("seed", range(100, 110))
def test_odd_patches(seed):
    layer, rng = large_layer(seed)
    layer = layer.transposed() if layer.op == "deconv" else layer
    layout = pick(rng, ["channels_last", "channels_first"])
    x, *_ = in_layout(layer.shapes(), layout, pick(rng, ["float32", "bfloat16"]))
    options = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    assert_step_bounded(P(jaxconv.im2col, kernel_size=layer.kernel, layout=layout, **options), x)


def resample(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (147,), [(1600, 1600)], (160,))


CONV, SAME = jaxconv.conv, P(jaxconv.conv, padding="SAME")
FFT = P(SAME, algorithm="fft")


def packed(x, kernel):
    ids = (x[..., 0] > 0).astype("int32")
    groups = x.shape[-1] // kernel.shape[-2]
    return jaxconv.causal_conv_step(x, kernel, groups=groups, segment_ids=ids)[0]


CLIFFS = {
    "packed depthwise": (packed, (8, 4096, 512), (31, 1, 512)),
    "packed dense": (packed, (8, 16384, 256), (31, 256, 256)),
    "spectra of a large image": (FFT, (1, 4096, 4096, 1), (65, 65, 1, 1)),
    "spectra of long filters": (P(FFT, groups=512), (1, 16384, 512), (16384, 1, 512)),
    "spectra of many filters": (FFT, (2, 64, 64, 256), (9, 9, 256, 256)),
    "spectra under vmap": (jax.vmap(FFT), (64, 1, 512, 512, 1), (64, 33, 33, 1, 1)),
    "filter bank": (P(CONV, groups=2, stride=128), (4, 160000, 2), (512, 1, 1024)),
    "patches per colour": (P(CONV, groups=3, stride=16), (4, 224, 224, 3), (16, 16, 1, 768)),
    "skipped rows": (
        P(jaxconv.im2col, kernel_size=(1, 32), stride=(64, 1), layout="channels_first"),
        (4, 3, 2048, 2048),
    ),
    "resampling": (jaxconv.swap(resample), (2, 1, 441000), (1, 1, 3201)),
    "wide dilation": (P(SAME, groups=32, dilation=128), (8, 32, 32, 128), (3, 3, 4, 128)),
    "dilation just inside": (P(SAME, groups=32, dilation=31), (64, 32, 32, 128), (3, 3, 4, 128)),
    "wide reflection": (
        P(SAME, dilation=128, padding_mode="reflect"),
        *[(8, 32, 32, 128), (3, 3, 128, 128)],
    ),
    "padding and stride": (P(CONV, padding=3000, stride=3000), (4, 8, 8, 32), (2, 2, 32, 8)),
    "deformable under vmap": (
        jax.vmap(P(jaxconv.deform_conv, padding=1), (0, None, 0)),
        *[(80, 56, 56, 64), (3, 3, 64, 64), (80, 56, 56, 18)],
    ),
    "deformable under vmap, no custom rule": (
        jax.vmap(P(jaxconv.deform_conv, padding=1, custom_vjp=False), (0, None, 0)),
        *[(80, 56, 56, 64), (3, 3, 64, 64), (80, 56, 56, 18)],
    ),
}


@pytest.mark.parametrize("name", CLIFFS)
def test_cliffs(name):
    f, *shapes = CLIFFS[name]
    assert_step_bounded(f, *(shaped(*shape) for shape in shapes))


@pytest.mark.parametrize(
    ("f", "mapped"),
    [
        (SAME, (256, 3, 3, 64, 1)),
        (jaxconv.conv_transpose, (256, 3, 3, 1, 64)),
        (P(jaxconv.conv_kernel_grad, kernel_size=(3, 3)), (256, 8, 54, 54, 1)),
    ],
)
def test_an_image_that_vmap_shares_is_not_repeated(f, mapped):
    operands = shaped(8, 56, 56, 64), shaped(*mapped)
    assert_bounded(jax.vmap(f, (None, 0)), *operands)
    assert_step_bounded(jax.vmap(f, (None, 0)), *operands)


def test_jacfwd_in_a_kernel():
    f = jax.jacfwd(SAME, 1)
    assert_bounded(f, shaped(8, 56, 56, 64), shaped(2, 2, 64, 1))


def test_the_gradients_that_jax_writes_for_resampling():
    grad = jax.grad(lambda x, kernel: (resample(x, kernel) ** 2).sum(), (0, 1))
    assert_bounded(jaxconv.swap(grad), shaped(2, 1, 441000), shaped(1, 1, 3201))
    window = {"window_strides": (147,), "padding": [(1600, 1600)], "lhs_dilation": (160,)}
    assert_bounded(
        P(compat_lax.conv_general_dilated, **window), shaped(2, 1, 441000), shaped(1, 1, 3201)
    )


@pytest.mark.parametrize("dilation", [128, 50])
def test_winograd_keeps_to_its_workspace_under_a_wide_dilation(dilation):
    f = P(SAME, algorithm="winograd", dilation=dilation, workspace=2**22)
    compiled = jax.jit(f).lower(shaped(2, 200, 200, 64), shaped(3, 3, 64, 64)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 4 * 2**22


def test_a_deep_network_holds_the_parts_of_one_layer_at_a_time():
    def temporaries(depth):
        def loss(kernels, x):
            for kernel in kernels:
                x = jnp.tanh(SAME(x, kernel, algorithm="im2col"))
            return x.sum()

        step = jax.jit(jax.grad(loss)).lower([shaped(3, 3, 64, 64)] * depth, x).compile()
        return step.memory_analysis().temp_size_in_bytes

    x = shaped(4, 28, 28, 64)
    # A further layer costs its activations, and not its columns, which are 9 times as large.
    assert temporaries(6) - temporaries(3) <= 3 * 2 * x.size * 4


def test_a_depthwise_kernel_gradient_does_not_widen_its_bfloat16_operands():
    x = shaped(16, 16384, 256, dtype="bfloat16")
    f = P(jaxconv.conv_kernel_grad, kernel_size=(4,), padding="CAUSAL", groups=256)
    assert_bounded(f, x, x)
