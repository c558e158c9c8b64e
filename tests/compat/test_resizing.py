"""`compat.image.resize` and `compat.torch.interpolate`, against their originals and a loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv._spec.target import Target
from jaxconv.compat import torch as F
from jaxconv.compat.image import resize
from tests.cases import pick
from tests.helpers import (
    assert_close,
    assert_same_bits,
    compiled_text,
    cpu_mesh,
    planned_for,
    random,
    shaped,
    with_gradients,
)

P = functools.partial
METHODS = ["nearest", "linear", "cubic", "lanczos3", "lanczos5", "cubic-pytorch", "area"]


@pytest.mark.by_version
@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(42))
def test_resize_on_random_calls(seed):
    rng, method = np.random.default_rng(seed), METHODS[seed % 7]
    x = random(rng, rng.integers(1, 14, rng.integers(1, 5)))
    shape = tuple(pick(rng, [n, 2 * n, -(-n // 3), int(rng.integers(1, 20))]) for n in x.shape)
    options = {"shape": shape, "method": method, "antialias": seed % 2 == 0}
    dy = random(rng, shape)
    assert_close(*(with_gradients(P(f, **options))(x, dy) for f in (resize, jax.image.resize)))


def by_loop(x, out, axis):
    """Linear, with antialiasing."""
    x, scale = np.moveaxis(x, axis, 0), x.shape[axis] / out
    y = np.zeros((out, *x.shape[1:]))
    for i in range(out):
        weights = [1 - abs(j + 0.5 - (i + 0.5) * scale) / max(scale, 1) for j in range(len(x))]
        read = [(w, row) for w, row in zip(weights, x) if w > 0]
        y[i] = sum(w * row for w, row in read) / sum(w for w, _ in read)
    return np.moveaxis(y, 0, axis)


@pytest.mark.sample(3)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("shape", "out"),
    [((2, 150, 9, 3), (2, 40, 20, 3)), ((3, 7, 400), (3, 290, 3)), ((5, 6, 7, 9), (8, 4, 15, 9))],
)
def test_resize_against_a_loop(rng, x64, strict, optimized, platform, shape, out):
    x, dy = random(rng, shape, "float64"), random(rng, out, "float64")
    with planned_for(platform):
        y, dx = with_gradients(lambda x: resize(x, out, "linear"))(x, dy)
    expected = functools.reduce(lambda x, i: by_loop(x, out[i], i), range(len(out)), x)
    assert_close(y, expected, dtype="float64")
    np.testing.assert_allclose(np.vdot(dx, x), np.vdot(dy, expected), rtol=1e-10)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("out", [(23, 36), (5, 4), (11, 7)])
def test_a_value_that_is_not_finite_stays_in_the_pixels_that_read_it(rng, bad, out):
    x, dy = random(rng, (11, 12)), random(rng, out)
    f = with_gradients(P(resize, shape=out, method="linear"))
    spots = [np.zeros_like(x), np.zeros_like(dy)]
    spots[0][0, 4] = spots[1][-1, 2] = 1
    dirty = f(*(np.where(spot, bad, a).astype(a.dtype) for spot, a in zip(spots, (x, dy))))
    for actual, clean, reach in zip(dirty, f(x, dy), f(*spots)):
        np.testing.assert_array_equal(np.isfinite(actual), reach == 0)
        assert_same_bits(actual, clean, where=reach == 0)


@pytest.mark.by_version
@pytest.mark.parametrize(("size", "out"), [(328, 82), (726, 121), (194, 371)])
def test_a_tie_picks_the_pixel_that_jax_picks(size, out):
    assert_close(*(f(jnp.arange(size), (out,), "nearest") for f in (resize, jax.image.resize)))


@pytest.mark.sample(3)
@pytest.mark.parametrize("method", ["nearest", jax.image.ResizeMethod.CUBIC])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "bfloat16", "float16", "complex64"])
def test_resize_has_the_dtypes_of_jax_and_rounds_once(rng, dtype, method):
    x = random(rng, (30, 7, 2), dtype)
    result = jax.eval_shape(P(jax.image.resize, shape=(4, 9, 2), method=method), x).dtype
    wide = x.astype("float32") if dtype.endswith("float16") else x
    assert_close(
        resize(x, (4, 9, 2), method), jax.image.resize(wide, (4, 9, 2), method), dtype=result
    )


@pytest.mark.parametrize(("shape", "out"), [((0, 4), (0, 6)), ((3, 4), (0, 6)), ((0, 4), (0, 4))])
def test_empty_images(shape, out):
    assert_close(resize(np.ones(shape, "float32"), out, "linear"), np.zeros(out))


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: resize(x, (4, 6, 20, 5), "cubic"),
        lambda x: resize(x, (4, 6, 19, 5), "nearest"),
        P(F.interpolate, scale_factor=2, mode="bilinear"),
        P(F.adaptive_avg_pool2d, output_size=(4, 3)),
        lambda x: F.max_unpool2d(*F.adaptive_max_pool2d(x, (5, 4), True), 2),
    ],
)
def test_a_split_batch_and_split_channels_stay_split(rng, kind, f):
    x = random(rng, (4, 6, 9, 8))
    dy = random(rng, jax.eval_shape(f, x).shape)
    expected = with_gradients(f)(x, dy)
    with jax.set_mesh(cpu_mesh({"a": 2, "b": 2}, kind)):
        split = jax.device_put((x, dy), jax.P("a", "b"))
        assert_close(with_gradients(f)(*split), expected)
        assert "all-gather" not in compiled_text(with_gradients(f), *split)


@pytest.mark.by_version
def test_nearest_inside_shard_map(rng):
    x, mesh = random(rng, (4, 11, 3)), cpu_mesh({"a": 2})
    each = P(resize, shape=(2, 17, 3), method="nearest")
    with jax.set_mesh(mesh):
        split = jax.device_put(x, jax.P("a"))
        actual = jax.jit(jax.shard_map(each, out_specs=jax.P("a")))(split)
    assert_close(actual, jax.image.resize(x, (4, 17, 3), "nearest"))


@pytest.mark.parametrize("sizes", ["b, 5, 4", "2, b, 4"])
def test_resize_with_a_symbolic_size(rng, sizes):
    def f(x):
        return resize(x, (x.shape[0], 2 * x.shape[1], 3), "linear")

    x, exported = random(rng, (2, 5, 4)), jax.export.export(jax.jit(f))
    assert_close(exported(shaped(*jax.export.symbolic_shape(sizes))).call(x), f(x))


def interpolation(rng):
    """A seeded call. About one in four is wrong."""
    modes = {1: ["linear"], 2: ["bilinear", "bicubic", "lanczos"] * 2, 3: ["trilinear"]}
    rank = pick(rng, [1, 2, 2, 2, 3])
    mode = pick(rng, ["nearest", "nearest-exact", "area", "linear", *modes[rank] * 2])
    options = {"mode": mode}
    if mode in modes[rank] or rng.random() < 0.1:
        options["align_corners"] = pick(rng, [None, False, True, mode != "lanczos"])
        options["antialias"] = mode == "lanczos" or rng.random() < (0.5 if rank == 2 else 0.1)
    if rng.random() < 0.5:
        options["size"] = pick(rng, [5, *[tuple(map(int, rng.integers(1, 25, rank)))] * 3])
    else:
        factors = tuple(pick(rng, [0.3, 0.5, 0.75, 1, 1.7, 2.0, 3.4]) for _ in range(rank))
        options["scale_factor"] = pick(rng, [factors, factors[0]])
        options["recompute_scale_factor"] = pick(rng, [None, False, True])
    return random(rng, (2, pick(rng, [1, 3, 5]), *rng.integers(2, 16, rank))), options


@pytest.mark.sample(6)
@pytest.mark.parametrize("seed", range(80))
def test_interpolate_on_random_calls(seed):
    torch, rng = pytest.importorskip("torch", "2.13"), np.random.default_rng(seed)
    x, options = interpolation(rng)
    tensor = torch.tensor(x, requires_grad=True)
    try:
        y = torch.nn.functional.interpolate(tensor, **options)
    except (ValueError, RuntimeError):
        with pytest.raises(ValueError):
            F.interpolate(x, **options)
        return
    if options.get("antialias") and y.shape[-1] == 1:  # PyTorch would repeat the first row.
        flipped = {name: v[::-1] if isinstance(v, tuple) else v for name, v in options.items()}
        y = torch.nn.functional.interpolate(tensor.mT, **flipped).mT
    dy = random(rng, y.shape)
    actual, dx = with_gradients(P(F.interpolate, **options))(x, dy)
    assert_close(actual, y.detach().numpy())
    if y.numel():
        assert_close(dx, torch.autograd.grad(y, tensor, torch.tensor(dy))[0].numpy())


def test_a_long_signal_is_read_at_the_positions_of_pytorch(rng):
    torch, x = pytest.importorskip("torch"), random(rng, (1, 1, 20_000))
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("PyTorch may round twice here")
    options = {"scale_factor": 2.7, "mode": "linear"}
    expected = torch.nn.functional.interpolate(torch.tensor(x), **options).numpy()
    assert_close(F.interpolate(x, **options), expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolate_on_bytes(rng, mode, antialias):
    torch, x = pytest.importorskip("torch"), random(rng, (2, 3, 20, 13), "uint8")
    options = {"size": (8, 30), "mode": mode, "antialias": antialias}
    expected = torch.nn.functional.interpolate(torch.tensor(x), **options).numpy()
    actual = F.interpolate(x, **options)
    assert actual.dtype == np.uint8 and abs(np.int32(actual) - expected).max() <= 2


X = np.ones((1, 2, 5, 4), np.float32)
ERRORS = {
    "a size for every axis": P(resize, X, (5, 4), "linear"),
    "Unknown resize method": P(resize, X, X.shape, "quintic"),
    "shape must be from 0": P(resize, X, (1, 2, -1, 4), "linear"),
    "shape must be an integer": P(resize, X, (1, 2, 2.5, 4), "linear"),
    "needs 2 weights for each. The limits": P(resize, X, (1, 2, 2 * 10**9, 4), "linear"),
    "must have 3 or 4 or 5 axes": P(F.interpolate, X[0, 0], 3),
    "either size or scale_factor": P(F.interpolate, X, 3, 2.0),
    "needs scale_factor": P(F.interpolate, X, 3, recompute_scale_factor=True),
    "one entry per spatial axis": P(F.interpolate, X, (3,)),
    "positive and finite": P(F.interpolate, X, None, np.nan),
    "static numbers": P(F.interpolate, X, None, "2"),
    "needs floats or uint8": P(F.interpolate, np.int32(X), 3, mode="bilinear"),
    "needs antialias=True": P(F.interpolate, X, 3, mode="lanczos"),
    "no empty spatial axis": P(F.interpolate, X[:, :, :0], 3),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()


LONG = {method: P(resize, shape=(2, 37, 131), method=method) for method in METHODS}
LONG |= {
    "interpolate": P(F.interpolate, size=131, mode="linear", align_corners=True),
    "nearest-exact": P(F.interpolate, scale_factor=1.7, mode="nearest-exact"),
    "adaptive mean": P(F.adaptive_avg_pool2d, output_size=(13, 17)),
    "adaptive max": P(F.adaptive_max_pool2d, output_size=(13, 17)),
}


@pytest.mark.by_version
@pytest.mark.sample(3)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LONG)
def test_a_long_axis_without_tables_gives_what_tables_give(rng, monkeypatch, strict, name, dtype):
    f, x = LONG[name], random(rng, (2, 90, 53), dtype)
    operands = x, random(rng, jax.eval_shape(f, x).shape, dtype)
    expected = with_gradients(f)(*operands)
    jax.clear_caches()
    with monkeypatch.context() as patch:
        patch.setattr("jaxconv._ops.resample.band._LONGEST_TABLE", 0)
        patch.setattr(Target, "workspace", (100_000, 2**23))  # Blocks that do not divide the axis.
        program = with_gradients(f).lower(*operands)
    jax.clear_caches()
    assert "scatter" in program.as_text()
    assert_close(program.compile()(*operands), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_a_minute_of_audio_is_resampled_as_by_pytorch(rng, optimized, mode):
    torch, x = pytest.importorskip("torch"), random(rng, (1, 1, 60 * 44_100))
    expected = torch.nn.functional.interpolate(torch.tensor(x), 60 * 48_000, mode=mode)
    assert_close(F.interpolate(x, 60 * 48_000, mode=mode), expected.numpy())
