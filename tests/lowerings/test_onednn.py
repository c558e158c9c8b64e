"""The lowerings that call oneDNN, against NumPy. CI also runs this file with fewer instructions."""

import functools
import itertools
import json
import re

import jax
import numpy as np
import pytest

import jaxconv
from jaxconv._arrays import onednn
from jaxconv._planner import onednn_guard
from tests import reference
from tests.cases import Case, pick
from tests.helpers import assert_close, calls_onednn, has_onednn, random, shaped, with_gradients

pytestmark = [has_onednn, pytest.mark.by_version, pytest.mark.usefixtures("strict")]


def windows(size, kernel, stride=None, dilation=None, padding=None):
    ones = (1,) * len(size)
    padding = padding or tuple((k // 2, (k - 1) // 2) for k in kernel)
    modes = ("zeros",) * len(size)
    return reference.Windows(size, kernel, stride or ones, dilation or ones, padding, modes)


def options_of(w, groups=1, **options):
    window = {"stride": w.stride, "padding": w.padding, "dilation": w.dilation, "groups": groups}
    return window | {"algorithm": "onednn"} | options


def arrays(rng, w, channels, features, groups=1, dtype="float32"):
    shapes = (
        (3, *w.size, channels),
        (*w.kernel, channels // groups, features),
        (3, *w.out, features),
    )
    return [random(rng, shape, dtype) for shape in shapes]


# windows, channels, features, groups, and the passes that oneDNN takes on any processor
LAYERS = {
    "sliding": (windows((23, 18), (3, 4)), 24, 40, 1, 3),
    "sliding in 3-D": (windows((9, 11, 13), (2, 3, 3)), 16, 8, 1, 3),
    "columns": (windows((21, 17), (3, 2), (2, 3)), 20, 136, 1, 3),
    "stem": (windows((31, 26), (7, 6), (2, 2)), 3, 32, 1, 3),
    "pointwise": (windows((13, 9), (1, 1)), 48, 70, 1, 3),
    "phases without taps": (windows((22, 19), (1, 2), (3, 4)), 16, 24, 1, 3),
    "merged phases": (windows((203,), (16,), (8,), padding=((4, 3),)), 12, 20, 1, 3),
    "stride and dilation": (windows((25, 31), (3, 4), (2, 4), (3, 2)), 8, 16, 1, 2),
    # oneDNN 3.7 would be wrong on these four.
    "one column": (windows((140, 1), (128, 1)), 60, 124, 1, 3),
    "one column of windows": (windows((130, 2, 3), (128, 1, 1), (1, 2, 4)), 124, 60, 1, 3),
    "one strided window": (windows((23, 7), (3, 7), (1, 2), padding=((0, 0), (0, 0))), 1, 16, 1, 3),
    "skipped rows": (windows((67, 20), (1, 7), (4, 1)), 1, 16, 1, 3),
    "wide padding and a crop": (windows((9, 14), (2, 3), padding=((5, -2), (-1, 7))), 16, 16, 1, 3),
    "slabs of groups": (windows((14, 17), (3, 2)), 48, 24, 12, 3),
    "wide groups": (windows((15, 12), (2, 3), (2, 1)), 72, 51, 3, 3),
    "depthwise": (windows((12, 15), (7, 4)), 40, 40, 40, 3),
    "depthwise, padded at one end": (
        windows((13, 20), (3, 6), padding=((2, 0), (0, 5))),
        24,
        24,
        24,
        3,
    ),
    "depthwise, in blocks of examples": (windows((70, 51), (2, 3)), 16, 16, 16, 3),
    "depthwise, in blocks of rows": (windows((110, 81), (3, 2)), 8, 8, 8, 3),
    "depthwise in 1-D": (windows((100,), (31,), (2,)), 32, 32, 32, 3),
    "channel multiplier": (windows((11, 16), (3, 2)), 16, 32, 16, 3),
    # oneDNN has only its old GEMM for these, which hangs under jaxlib 0.10.2.
    "dilated depthwise": (windows((90,), (15,), dilation=(2,), padding=((30, 9),)), 32, 32, 32, 0),
    "long depthwise": (windows((70,), (64,)), 7, 7, 7, 1),
}


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", LAYERS)
def test_each_form(rng, name):
    w, channels, features, groups, passes = LAYERS[name]
    x, kernel, dy = arrays(rng, w, channels, features, groups)
    options = options_of(w, groups, workspace=170_000)
    steps = jaxconv.explain(x, kernel, **options).steps
    assert sum(step.lowering == "onednn" for step in steps) >= passes
    actual = with_gradients(functools.partial(jaxconv.conv, **options))(x, kernel, dy)
    assert_close(actual, reference.passes(x, kernel, dy, w, groups))


def calls_in(f, *operands):
    """For each call to oneDNN, its settings and the shapes of its operands."""
    for line in jax.jit(f).lower(*operands).as_text().splitlines():
        if "__onednn" in line:
            config = re.search('backend_config = "(.*?)"', line)[1].replace("\\22", '"')
            shapes = re.findall(r"tensor<([\dx]+)x[a-z]", line.rpartition(" : ")[2])
            yield *json.loads(config).values(), *([*map(int, s.split("x"))] for s in shapes)


@pytest.mark.parametrize("seed", range(3))
def test_no_call_has_a_shape_on_which_some_version_is_wrong(seed):
    rng, found = np.random.default_rng(seed), []
    for _ in range(12):
        rank = pick(rng, [1, 2, 2, 3])
        size, kernel, stride = (
            tuple(pick(rng, each) for _ in range(rank))
            for each in ([1, 2, 19, 40], [1, 1, 2, 3], [1, 2, 4])
        )
        w = windows(size, kernel, stride)
        x, kernel, dy = arrays(rng, w, pick(rng, [1, 24]), pick(rng, [1, 16, 130]))
        conv = functools.partial(jaxconv.conv, **options_of(w))
        found += calls_in(with_gradients(conv), x, kernel, dy)
    assert len(found) > 20
    for config, a, b, result in found:
        if "window" not in config:
            assert 1 not in (*a, *b)
            continue
        taps = [b[axis] for axis in config["kernel"]["filter"]["spatial_dims"]]
        axes = list(zip(config["window"]["strides"], taps, result[1:-1]))
        window = config["window"]
        pointwise = max(taps) == 1 and not any(window["pad_left"] + window["pad_right"])
        assert pointwise or all(stride <= k for stride, k, _ in axes[:-1])
        assert all(stride == 1 for stride, _, out in axes if out == 1)
        assert axes[-1][1:] != (1, 1) or max(taps) == 1


def test_a_strided_pointwise_layer_gets_its_image_with_no_copy():
    conv = functools.partial(jaxconv.conv, stride=2, algorithm="onednn")
    [(_, image, *_)] = calls_in(conv, shaped(2, 15, 12, 32), shaped(1, 1, 32, 16))
    assert image == [2, 15, 12, 32]


@pytest.mark.parametrize(("channels", "taken"), [(66, False), (68, True), (3, False)])
def test_a_pointwise_layer_of_ragged_bytes_is_kept_from_it(channels, taken):
    operands = shaped(2, 9, 8, channels, dtype="uint8"), shaped(1, 1, channels, 32, dtype="int8")
    conv = functools.partial(jaxconv.quantized_conv, algorithm="onednn")
    assert calls_onednn(conv, *operands) == (taken and not onednn_guard.checked("uint8").fault)


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(8))
def test_seeded_layers_with_wide_channels(seed):
    rng = np.random.default_rng(seed)
    w, groups = Case.draw(rng, pick(rng, [1, 2, 2, 3])).windows, pick(rng, [1, 1, 2, 5])
    channels, features = (groups * pick(rng, [4, 16, 17, 32, 70]) for _ in range(2))
    x, kernel, dy = arrays(rng, w, channels, features, groups)
    conv = functools.partial(jaxconv.conv, **options_of(w, groups, padding_mode=w.modes))
    assert_close(with_gradients(conv)(x, kernel, dy), reference.passes(x, kernel, dy, w, groups))


def test_winograd_at_a_size_that_takes_several_threads(rng):
    """With only AVX2, the batched matmul of jaxlib 0.10.2 would hang or corrupt the heap."""
    w = windows((26, 21), (3, 3))
    x, kernel, dy = arrays(rng, w, 64, 96)
    conv = functools.partial(jaxconv.conv, **options_of(w, algorithm="onednn_winograd"))
    assert_close(with_gradients(conv)(x, kernel, dy), reference.passes(x, kernel, dy, w))


def test_an_infinity_stays_one_where_blocks_do_not_divide_the_image():
    w = windows((37, 16), (3, 3))
    x, dy = np.ones((1, *w.size, 16), np.float32), np.ones((1, *w.out, 16), np.float32)
    x[0, :, 5, 0] = np.inf
    grad = jaxconv.conv_kernel_grad(x, dy, w.kernel, **options_of(w, workspace=45_000))
    np.testing.assert_array_equal(grad[:, :, 0], np.inf)
    assert np.isfinite(grad[:, :, 1:]).all()


@pytest.mark.sample(3)
@pytest.mark.parametrize("extreme", [True, False])
@pytest.mark.parametrize("types", list(itertools.product(["uint8", "int8"], repeat=2)))
def test_bytes_are_exact(rng, types, extreme):
    """Extreme values would saturate a sum in 16 bits, and be rounded by one in float32."""
    w = windows((7, 9), (3, 4), (2, 1))
    shapes = (3, *w.size, 200), (*w.kernel, 200, 180), (3, *w.out, 180)
    x, kernel, dy = (random(rng, shape, t) for shape, t in zip(shapes, (*types, types[0])))
    if extreme:
        x, kernel, dy = (np.iinfo(a.dtype).max - (a & 15) for a in (x, kernel, dy))
    options = options_of(w, preferred_element_type="int32")

    def passes(x, kernel, dy):
        dx = jaxconv.conv_transpose(dy, kernel, output_shape=w.size, **options)
        return jaxconv.conv(x, kernel, **options), dx

    with jax.numpy_dtype_promotion("standard"):
        assert calls_onednn(passes, x, kernel, dy) == (not onednn_guard.checked("uint8").fault)
        assert_close(jax.jit(passes)(x, kernel, dy), reference.passes(x, kernel, dy, w)[:2])


def test_bytes_of_one_channel_in_a_volume_of_one_plane(rng):
    w = windows((1, 6, 25), (4, 2, 3), padding=((3, 1), (0, 0), (0, 0)))
    x, kernel, dy = arrays(rng, w, 1, 16, dtype="int8")
    x = x.view("uint8")
    conv = functools.partial(jaxconv.conv, **options_of(w, preferred_element_type="int32"))
    with jax.numpy_dtype_promotion("standard"):
        assert_close(jax.jit(conv)(x, kernel), reference.passes(x, kernel, dy, w)[0])


@pytest.mark.parametrize("size", [(5, 6), (30, 31)])
def test_bytes_are_exact_where_onednn_would_round_its_sums(rng, monkeypatch, size):
    """Some of its code, which other processors take, passes the sums through float32."""
    real = onednn.convolution

    def rounding(*arrays, **options):
        return real(*arrays, **options).astype("float32").astype("int32")

    monkeypatch.setattr(onednn, "convolution", rounding)
    w = windows(size, (3, 3))
    x, kernel, dy = arrays(rng, w, 256, 16, dtype="int8")
    x, kernel = 127 - (x & 15), -128 + (kernel & 15)
    conv = functools.partial(jaxconv.quantized_conv, **options_of(w))
    assert_close(jax.jit(conv)(x, kernel), reference.passes(x, kernel, dy, w)[0])


@pytest.fixture
def any_bfloat16(monkeypatch):
    """Lets oneDNN emulate bfloat16, where the processor lacks it and that is right but slow."""
    real = onednn_guard.checked

    def checked(call):
        slow = call == "bfloat16" and real(call).fault == onednn_guard.NO_FAST_CODE
        return onednn_guard.Verdict(None) if slow else real(call)

    monkeypatch.setattr(onednn_guard, "checked", checked)


@pytest.mark.sample(2)
@pytest.mark.parametrize(("channels", "features"), [(32, 96), (33, 64), (64, 7), (3, 32)])
def test_a_nan_in_bfloat16_stays_in_its_windows(rng, any_bfloat16, channels, features):
    w = windows((12, 19), (3, 4), (2, 1))
    x, kernel, dy = arrays(rng, w, channels, features, dtype="bfloat16")
    step = with_gradients(functools.partial(jaxconv.conv, **options_of(w)))
    assert_close(step(x, kernel, dy), reference.passes(x, kernel, dy, w), dtype="bfloat16")
    x[1, 5, 7, 0] = dy[2, 3, 11, 0] = np.nan
    for actual, expected in zip(step(x, kernel, dy)[:2], reference.passes(x, kernel, dy, w)):
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
