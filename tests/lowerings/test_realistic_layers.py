"""Every lowering on layers of realistic width, compiled with the settings that users have."""

import functools

import jax
import numpy as np
import pytest

from jaxconv import conv, explain
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import onednn_guard
from jaxconv._spec.target import Target
from tests import layers, reference
from tests.helpers import assert_close, random, with_gradients

LOOSE = {"exact": False}

# The lowering that runs, the image, the kernel, lax's options, and jaxconv's own.
LAYERS = [
    ("im2col", (31, 36), (3, 3, 64, 80), {}, {}),
    ("im2col", (61, 47), (3, 3, 128, 64), {}, {}),
    ("im2col", (19, 22), (2, 5, 48, 10), {}, {}),
    ("im2col", (90,), (14, 24, 60), {"groups": 3}, {}),
    ("im2col", (21, 18), (3, 2, 24, 40), {"stride": (2, 2)}, {}),
    ("im2col", (9, 14, 17), (3, 2, 3, 16, 24), {}, {}),
    ("reshape", (29, 26), (1, 1, 96, 40), {}, {}),
    ("reshape", (29, 26), (1, 1, 48, 72), {"stride": (2, 2)}, {}),
    ("reshape", (64, 50), (8, 6, 3, 96), {"stride": (8, 6)}, {}),
    ("depthwise", (21, 18), (3, 4, 1, 40), {"groups": 40, "stride": (2, 1)}, {}),
    ("depthwise", (28, 23), (7, 6, 1, 96), {"groups": 96}, {}),
    ("depthwise", (700,), (100, 1, 48), {"groups": 24}, {}),
    ("grouped", (17, 20), (3, 3, 4, 64), {"groups": 16}, {}),
    ("grouped", (33, 29), (5, 4, 2, 3), {}, {"algorithm": "grouped"}),
    ("planar", (45, 38), (7, 6, 3, 24), {"stride": (2, 2)}, {}),
    ("planar", (46, 52), (4, 3, 48, 3), {"dilation": (1, 2)}, {}),
    ("winograd", (31, 36), (3, 3, 64, 80), {}, LOOSE),
    ("winograd", (27, 24), (3, 4, 128, 96), {}, LOOSE),
    ("winograd", (800,), (3, 192, 160), {"dilation": (7,)}, {"algorithm": "winograd"}),
    ("onednn", (31, 36), (3, 3, 64, 80), {}, {}),
    ("onednn", (41, 38), (4, 3, 96, 160), {"stride": (2, 2)}, {}),
    ("onednn", (9, 14, 17), (3, 2, 3, 32, 32), {}, {}),
    ("onednn_winograd", (27, 24), (3, 3, 192, 160), {}, LOOSE),
    ("xla", (31, 26), (3, 4, 32, 48), {"stride": (2, 1)}, {"algorithm": "xla"}),
    ("xla", (300,), (4, 16, 48), {"groups": 2, "dilation": (3,)}, {"algorithm": "xla"}),
]
LAYERS += [
    (name, (120, 107), kernel, {"stride": stride, "groups": groups}, {"algorithm": name})
    for name, (kernel, stride, groups) in layers.LAYERS.items()
    if name in LOWERINGS.keys() - {layer[0] for layer in LAYERS}
]
CASES = [(*layer, "float32") for layer in LAYERS]
CASES += [(*layer, "bfloat16") for layer in {layer[0]: layer for layer in LAYERS}.values()]


def test_every_lowering_takes_part_with_default_settings(optimized):
    assert {layer[0] for layer in LAYERS} == LOWERINGS.keys()
    assert not jax.config.values["jax_disable_most_optimizations"]


@pytest.mark.by_version
@pytest.mark.sample(3)
@pytest.mark.parametrize(("lowering", "size", "kernel", "window", "options", "dtype"), CASES)
def test_against_float64(request, rng, optimized, lowering, size, kernel, window, options, dtype):
    """On inputs with a mean, as after a ReLU."""
    if not lowering.startswith("onednn"):
        request.getfixturevalue("without_onednn")
    elif jax.default_backend() != "cpu" or (
        onednn_guard.refusal("float32" if lowering == "onednn" else "matmul", Target("cpu"))
    ):
        pytest.skip("oneDNN cannot run this here")
    x = np.maximum(random(rng, (3, *size, kernel[-2] * window.get("groups", 1))), 0)
    x = x.astype(jax.numpy.dtype(dtype))
    w, window = random(rng, kernel, dtype), window | {"padding": "SAME"}
    if jax.default_backend() != "cpu" or dtype != "float32":
        options = {"algorithm": lowering}
    assert lowering in {step.lowering for step in explain(x, w, **window, **options).steps}
    f = functools.partial(conv, **window, **options)
    dy = random(rng, jax.eval_shape(f, x, w).shape, dtype)
    actual = with_gradients(f)(x, w, dy)
    with jax.enable_x64():
        by_lax = with_gradients(functools.partial(reference.lax_conv, **window))
        assert_close(actual, by_lax(*map(reference.widen, (x, w, dy))), dtype=dtype)
