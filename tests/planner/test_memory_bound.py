"""Temporaries stay within 3 times the largest array plus 64 MB. Nothing is run, only compiled."""

import functools
import inspect
import itertools
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from benchmarks import contenders, odd
from jaxconv.compat import image, ndimage, signal
from jaxconv.compat import lax as compat_lax
from jaxconv.compat import torch as compat_torch
from tests import reference
from tests.cases import MODES, pick
from tests.functions import COMPUTING, FUNCTIONS
from tests.helpers import calls_onednn, cpu_mesh, shaped

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the bound is the CPU's"),
    pytest.mark.by_version,
]

P = functools.partial


def assert_bounded(f, *operands):
    """It counts XLA's temporaries, and the most that NumPy holds while JAX traces."""
    tracemalloc.start()
    try:
        lowered = jax.jit(f).lower(*operands)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    arrays = jax.tree.leaves((operands, lowered.out_info))
    largest = max(a.size * jnp.dtype(a.dtype).itemsize for a in arrays)
    temporaries = lowered.compile().memory_analysis().temp_size_in_bytes
    assert max(temporaries + held, peak) <= 3 * largest + 64e6, (
        f"{temporaries / largest:.1f} times {largest} bytes, and {peak} bytes while tracing"
    )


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


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(14))
def test_odd_layers(seed):
    layer, rng = large_layer(seed)
    layout = pick(rng, ["channels_last", "channels_last", "channels_first"])
    x, kernel, _ = in_layout(layer.shapes(), layout, pick(rng, ["float32", "float32", "bfloat16"]))
    options = {"layout": layout, "padding_mode": pick(rng, ["zeros"] * 8 + MODES)}
    options |= {
        "exact": pick(rng, [True, False]),
        "algorithm": pick(rng, ["auto"] * 3 + ["im2col"]),
    }
    with contenders.onednn(seed % 2):
        assert_step_bounded(contenders.by_jaxconv(layer, **options), x, kernel)


@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", range(100, 106))
def test_odd_patches(seed):
    layer, rng = large_layer(seed)
    layer = layer.transposed() if layer.op == "deconv" else layer
    layout = pick(rng, ["channels_last", "channels_first"])
    x, *_ = in_layout(layer.shapes(), layout, pick(rng, ["float32", "bfloat16"]))
    options = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    assert_step_bounded(P(jaxconv.im2col, kernel_size=layer.kernel, layout=layout, **options), x)


FORMS = ["usual", "short axis", "many channels", "one huge channel", "wide window"]


def strided_scan(x, weights):
    """With its stride, `fn` holds next to nothing. Its gradient needs the pixels again."""

    def add(total, pixels, tap):
        return total + (pixels * pixels * weights[tap]).sum(), None

    return jaxconv.scan_windows(add, jnp.sum(x[:0]), x, (13, 13), stride=6, padding="SAME")[0]


def large_call(name, dtype, form, rng):
    """A seeded call of a public function, whose input has 64 to 200 MB: `f`, and its operands."""
    c, o, k = pick(rng, [2, 8, 64]), pick(rng, [2, 8, 32]), pick(rng, [2, 3, 5])
    n, s = pick(rng, [3, 16, 64]), pick(rng, [1, 2])
    n, c, o = {"many channels": (1, 1024, o), "one huge channel": (1, 1, 1)}.get(form, (n, c, o))
    pixels = rng.uniform(64e6, 200e6) / (n * c * jnp.dtype(dtype).itemsize)
    h, w = int(pixels**0.5) // 4 * 4, int(pixels**0.5) // 2 * 2 + 2
    if form == "short axis":
        h, w = int(pixels) // 24 * 4, 6
    elif form == "wide window":
        n, h, w = int(n * pixels) // 120, 12, 10
    box = 31 if form == "wide window" else k  # The side of a filter's window.
    x, y, kernel = (n, h, w, c), (n, h // s, w // s, o), (k, k, c, o)
    window = {"stride": s, "padding": "SAME"}
    split = window | {
        "mesh": cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto),
        "spec": jax.P(None, "a"),
    }
    if form != "usual":
        window |= {"padding_mode": pick(rng, MODES), "dilation": 1 + 20 * (form == "wide window")}
    pool = {"kernel_size": (pick(rng, [k, 13]),) * 2, "dilation": pick(rng, [1, 1, 300])} | window
    edge = "constant" if form == "usual" else "edge"
    first, resizing = [(n, c, h, w), (o, c, k, k)], "bicubic" if "float" in dtype else "nearest"
    f, *shapes = {
        "conv": (P(jaxconv.conv, **window), x, kernel),
        "conv_transpose": (P(jaxconv.conv_transpose, **window), y, kernel),
        "conv_kernel_grad": (P(jaxconv.conv_kernel_grad, kernel_size=(k, k), **window), x, y),
        "im2col": (P(jaxconv.im2col, kernel_size=(2, 2), **window), x),
        "col2im": (
            P(jaxconv.col2im, output_shape=(h, w), kernel_size=(2, 2), **window),
            (*y[:3], 4 * c),
        ),
        "max_pool": (P(jaxconv.max_pool, **pool), x),
        "avg_pool": (P(jaxconv.avg_pool, **pool), x),
        "causal_conv_step": (jaxconv.causal_conv_step, x, kernel, (n, k - 1, w, c)),
        "causal_conv_step.packed": (packed, x, pick(rng, [kernel, (k, 1, 1, c)])),
        "causal_conv_transpose_step": (
            jaxconv.causal_conv_transpose_step,
            x,
            (k, k, o, c),
            (n, k - 1, w, c),
        ),
        "deform_conv": (P(jaxconv.deform_conv, **window), x, (2, 2, c, o), (*y[:3], 8)),
        "quantized_conv": (
            lambda x, kernel, zero: jaxconv.quantized_conv(
                x, kernel, zero[0], zero, groups=c // kernel.shape[2], **window
            ),
            *[x, *pick(rng, [(kernel, (o,)), ((k, k, 1, c), (c,))])],
        ),
        "map_tiles": (P(jaxconv.map_tiles, jnp.square, tile_size=(32, 32), overlap=4), x),
        "sharded_conv": (P(jaxconv.sharded_conv, **split), x, kernel),
        "sharded_conv_transpose": (P(jaxconv.sharded_conv_transpose, **split), y, kernel),
        "swap": (jaxconv.swap(P(reference.lax_conv, stride=(s, s))), x, kernel),
        "compat.lax": (P(compat_lax.conv, window_strides=(s, s), padding="SAME"), *first),
        "compat.torch": (P(compat_torch.conv2d, stride=s), *first),
        "compat.signal": (P(signal.convolve, method="direct"), (n * h, w * c), (k, k)),
        "compat.signal.fftconvolve": (P(signal.fftconvolve, axes=1), (n * h, w * c), (1, 9 * k)),
        "compat.signal.upfirdn": (
            P(signal.upfirdn, up=k, down=4, mode=edge),
            (40 * k,),
            (n, h * w * c),
        ),
        "compat.ndimage": (ndimage.convolve, x, (1, box, box, 1)),
        "compat.ndimage.sparse": (P(ndimage.correlate, weights=np.tri(13), axes=(1, 2)), x),
        "compat.ndimage.uniform_filter": (P(ndimage.uniform_filter, size=box, axes=(1, 2)), x),
        "compat.ndimage.minimum_filter": (P(ndimage.minimum_filter, size=box, axes=(1, 2)), x),
        "compat.ndimage.median_filter": (P(ndimage.median_filter, size=k * k, axes=(1, 2)), x),
        "compat.ndimage.grey_dilation": (
            lambda x, heights: ndimage.grey_dilation(x, structure=heights, axes=(1, 2)),
            *[x, (box, box)],
        ),
        "compat.ndimage.white_tophat": (
            P(ndimage.white_tophat, footprint=np.tri(box + 18), axes=(1, 2)),
            x,
        ),
        "compat.ndimage.gaussian_gradient_magnitude": (
            P(ndimage.gaussian_gradient_magnitude, sigma=(0, box / 4, box / 4, 0), axes=(1, 2)),
            x,
        ),
        "compat.torch.grid_sample": (
            P(compat_torch.grid_sample, mode=pick(rng, ["bilinear", "bicubic"])),
            *[first[0], (*y[:3], 2)],
        ),
        "compat.torch.affine_grid": (P(compat_torch.affine_grid, size=(n, 1, h, w * c)), (n, 2, 3)),
        "scan_windows": (strided_scan, x, (169,)),
        "compat.image": (P(image.resize, shape=(n, h * k // 4, w // s, c), method="cubic"), x),
        "compat.torch.interpolate": (
            P(compat_torch.interpolate, scale_factor=k / 4, mode=resizing),
            first[0],
        ),
        "compat.torch.adaptive_avg_pool": (
            P(compat_torch.adaptive_avg_pool2d, output_size=(h // k + 1, w // s - 1)),
            first[0],
        ),
        "compat.torch.adaptive_max_pool": (
            P(compat_torch.adaptive_max_pool2d, output_size=(h // k + 1, w // s - 1)),
            first[0],
        ),
        "compat.torch.max_unpool": (
            lambda x: compat_torch.max_unpool2d(x, (x > 0).astype("int32"), 2),
            first[0],
        ),
    }[name]
    return f, [shaped(*shape, dtype=dtype) for shape in shapes]


PUBLIC = [*FUNCTIONS, "quantized_conv"]


def test_every_public_function_has_a_large_call():
    assert {name.split(".")[0] for name in PUBLIC} == COMPUTING


@pytest.mark.sample(6)
@pytest.mark.parametrize(
    ("name", "dtype", "form"),
    [
        *itertools.product(FUNCTIONS, ["float32", "bfloat16", "float16", "int8"], FORMS[:1]),
        *itertools.product(FUNCTIONS, ["bfloat16"], FORMS[1:]),
        *itertools.product(FUNCTIONS, ["int8"], ["one huge channel"]),
        *itertools.product(FUNCTIONS, ["float32"], ["wide window"]),
        *itertools.product(["quantized_conv"], ["int8", "uint8"], FORMS),
    ],
)
def test_every_public_function(name, dtype, form):
    """Where it calls oneDNN, its plans without oneDNN are held to the bound too."""
    dtype = "float16" if "grid" in name and dtype == "int8" else dtype  # They take only floats.
    rng = np.random.default_rng([*name.encode(), *dtype.encode()])
    f, operands = large_call(name, dtype, form, rng)
    for allowed in [True, False] if calls_onednn(f, *operands) else [True]:
        with contenders.onednn(allowed):
            assert_each_pass_bounded(dtype, P(f), operands)


def assert_each_pass_bounded(dtype, f, operands):
    """A function, and its gradient in each operand, each as a program of its own."""
    assert_bounded(f, *operands)
    arrays = jax.eval_shape(f, *operands), *operands
    for i in range(min(len(operands), 2) if "float" in dtype else 0):
        assert_bounded(lambda dy, *a, i=i: jax.vjp(f, *a)[1](dy)[i], *arrays)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((9000, 9001), "float32"), ((500, 510, 520), "uint8"), ((128,) * 3, "float32")],
)
@pytest.mark.parametrize(
    "name", [n for n in ndimage.__all__ if not re.search("conv|corr|gener", n)]
)
def test_every_filter(name, shape, dtype):
    takes = inspect.signature(f := getattr(ndimage, name)).parameters
    options = {"sigma": 1, "size": 3, "rank": 2, "percentile": 30, "iterations": 2}
    f = P(f, **{option: value for option, value in options.items() if option in takes})
    assert_each_pass_bounded(
        "bool" if "binary" in name else dtype, f, [shaped(*shape, dtype=dtype)]
    )


LINEAR = P(compat_torch.interpolate, scale_factor=48 / 44.1, mode="linear")
CUBIC = P(image.resize, method="cubic")
BLOW_UPS = {
    "a short axis under a wide bell": (P(ndimage.gaussian_filter, sigma=50), (1024, 1024, 3)),
    "a box of a million": (P(ndimage.uniform_filter, size=10**6), (512, 512)),
    "one sample in a billion": (P(signal.upfirdn, [1.0, 2.0], down=10**9, mode="edge"), (1000,)),
    "the longest table": (LINEAR, (1, 1, 344_000)),
    "two minutes of audio": (LINEAR, (1, 1, 120 * 44_100)),
    "ten minutes of audio": (LINEAR, (1, 1, 600 * 44_100)),
    "bfloat16 bell": (P(ndimage.gaussian_filter, sigma=2, axes=(0, 1)), (2048, 2048, 16)),
    "median of channels": (P(ndimage.median_filter, size=3, axes=(0, 1)), (1024, 1024, 32)),
    "bfloat16 cubic": (P(CUBIC, shape=(4, 250, 240, 256)), (4, 256, 256, 256)),
    "bfloat16 volume": (P(CUBIC, shape=(400, 410, 420)), (430, 420, 410)),
    "a scan that pads by a half": (P(strided_scan, weights=jnp.ones(169)), (600, 36, 36, 64)),
    "a scan under a wide dilation": (
        lambda x: jaxconv.scan_windows(lambda t, a, _: (t + a, None), x, x, (3, 3), **WIDE)[0],
        (64, 128, 128, 4),
    ),
}
WIDE = {"dilation": 300, "padding": "SAME", "padding_mode": "reflect"}


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", BLOW_UPS)
def test_blow_ups(name):
    (f, shape), dtype = BLOW_UPS[name], "bfloat16" if "bfloat16" in name else "float32"
    assert_each_pass_bounded(dtype, f, [shaped(*shape, dtype=dtype)])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ndimage.uniform_filter(x, 10**7),
        lambda x: jaxconv.max_pool(x, (3, 3), **WIDE | {"dilation": 10**4}),
        lambda x: jaxconv.conv(x, x[:3, :3, None], **WIDE | {"dilation": 10**4}),
    ],
)
def test_padding_that_dwarfs_the_input_is_refused(call):
    with pytest.raises(ValueError, match=r"would pad an input of size .* Use a smaller window"):
        call(jnp.ones((9, 8, 1)))


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("first", [(1, 2), (1, 3), (1, 16), (2, 16)])
def test_a_warp_of_few_large_images(first, dtype):
    operands = [
        shaped(*first, 4000, 4001, dtype=dtype),
        shaped(first[0], 4000, 4001, 2, dtype=dtype),
    ]
    assert_each_pass_bounded(dtype, compat_torch.grid_sample, operands)


@pytest.mark.parametrize("length", [640_000, 640_001])
def test_one_long_channels_first_signal(length):
    f, operands = P(SAME, layout="channels_first"), [shaped(1, 64, length), shaped(64, 64, 3)]
    assert_each_pass_bounded("float32", f, operands)


def resample(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (147,), [(1600, 1600)], (160,))


CONV, SAME = jaxconv.conv, P(jaxconv.conv, padding="SAME")
FFT = P(SAME, algorithm="fft")
LARGE_POOL = P(jaxconv.max_pool, kernel_size=(13, 13), stride=1, padding="SAME")


def packed(x, kernel):
    ids = (x.reshape(*x.shape[:2], -1)[..., 0] > 0).astype("int32")
    groups = x.shape[-1] // kernel.shape[-2]
    return jaxconv.causal_conv_step(x, kernel, groups=groups, segment_ids=ids)[0]


CLIFFS = {
    "packed depthwise": (packed, (8, 4096, 512), (31, 1, 512)),
    "packed dense": (packed, (8, 16384, 256), (31, 256, 256)),
    "packed video": (packed, (1, 4, 512, 512, 8), (16, 3, 3, 8, 64)),
    "pool with a wide dilation": (
        P(jaxconv.max_pool, kernel_size=(3, 3), stride=1, padding="SAME", dilation=300),
        (64, 128, 128, 4),
    ),
    "pool of one large example": (LARGE_POOL, (1, 1024, 1024, 64)),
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
    "a long signal": (P(signal.resample_poly, up=160, down=147), (30_000_000,)),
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
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", CLIFFS)
def test_cliffs(name):
    f, *shapes = CLIFFS[name]
    assert_step_bounded(f, *(shaped(*shape) for shape in shapes))


@pytest.mark.sweep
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


@pytest.mark.sweep
def test_the_step_of_a_large_pool_in_bfloat16():
    assert_step_bounded(LARGE_POOL, shaped(32, 256, 256, 64, dtype="bfloat16"))


def test_zero_points_of_a_layer_with_a_small_result():
    operands = shaped(32, 224, 224, 64, dtype="uint8"), shaped(3, 3, 64, 8, dtype="int8")
    assert_bounded(lambda x, kernel: jaxconv.quantized_conv(x, kernel, 3, -2, stride=2), *operands)


def test_jacfwd_in_a_kernel():
    f = jax.jacfwd(SAME, 1)
    assert_bounded(f, shaped(8, 56, 56, 64), shaped(2, 2, 64, 1))


@pytest.mark.sweep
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
