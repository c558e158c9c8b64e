"""`compat.signal` against SciPy."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import scipy.stats

from jaxconv.compat import signal
from tests.cases import pick
from tests.helpers import (
    assert_close,
    assert_ours,
    assert_same_bits,
    compiled_text,
    cpu_mesh,
    planned_for,
    random,
    shaped,
    with_gradients,
)
from tests.reference import widen

MODES = ["full", "same", "valid"]


def check(rng, name, shapes, dtype, *calls):
    """Each of `calls` is the arguments after the arrays. They share one program."""
    a, b = (random(rng, shape, dtype) for shape in shapes)
    actual = jax.jit(lambda a, b: [getattr(signal, name)(a, b, *call) for call in calls])(a, b)
    for result, call in zip(actual, calls):
        call = (call[0], "direct") if "2d" not in name else call
        expected = getattr(scipy.signal, name)(widen(a), widen(b), *call)
        assert_close(result, np.asarray(expected).astype(dtype), dtype=dtype)


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize(
    ("shapes", "dtype", "method"),
    [
        (((11,), (4,)), "float32", "direct"),
        (((4,), (11,)), "complex64", "fft"),
        (((5,), (8,)), "int32", "fft"),
        (((900,), (300,)), "float32", "auto"),
        (((7, 6), (4, 3)), "complex64", "auto"),
        (((3, 4), (6, 7)), "uint8", "auto"),
        (((5, 6, 4), (2, 3, 4)), "float32", "fft"),
        (((6,), (2,)), "bool", "auto"),
        (((), ()), "complex64", "auto"),
    ],
)
def test_any_rank(rng, strict, name, shapes, dtype, method):
    check(rng, name, shapes, dtype, *((mode, method) for mode in MODES))


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
@pytest.mark.parametrize("boundary", [("fill",), ("fill", -3), ("wrap",), ("symm",)])
@pytest.mark.parametrize(
    ("shapes", "dtype"), [(((7, 6), (4, 3)), "float32"), (((2, 3), (7, 8)), "complex64")]
)
def test_boundaries(rng, strict, name, boundary, shapes, dtype):
    check(rng, name, shapes, dtype, *((mode, *boundary) for mode in MODES))


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d", "correlate"])
def test_each_input_is_the_larger_on_one_axis(rng, name):
    check(rng, name, ((3, 8), (6, 5)), "int16", ("full",), ("same",))


def test_the_signatures_start_with_those_of_scipy():
    for name in signal.__all__:
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(getattr(m, name)).parameters.values()]
            for m in (signal, scipy.signal)
        )
        assert ours[: len(theirs)] == theirs


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(16))
def test_seeded_calls_by_fft(seed):
    rng = np.random.default_rng(seed)
    name = ["fftconvolve", "oaconvolve"][seed % 2]
    for _ in range(3):
        ndim = pick(rng, [0, 1, 1, 2, 2, 2, 3, 3])
        first = rng.choice([1, 2, 5, 8, 13], ndim)
        second = [pick(rng, [n, n, 1, 3, 4, 0 if rng.random() < 0.1 else 2]) for n in first]
        kinds = ["float32", "float64", "float16", "complex64", "int8", "bool"]
        a, b = (random(rng, shape, pick(rng, kinds)) for shape in (first, second))
        axes = pick(rng, [None, None, -1, tuple(rng.integers(-1, ndim + 1, rng.integers(3)))])
        mode = pick(rng, [*MODES * 4, "half"])
        with jax.enable_x64(True):
            assert_as_in_scipy(name, (a, b), (mode, axes), 1e-5)


def assert_as_in_scipy(name, arrays, options, tolerance):
    ours = jax.jit(lambda *arrays: getattr(signal, name)(*arrays, *options))
    try:
        expected = np.asarray(getattr(scipy.signal, name)(*arrays, *options))
    except (ValueError, IndexError) as error:
        with pytest.raises(type(error)):
            ours(*arrays)
    else:
        assert_close(ours(*arrays), expected, tolerance, expected.dtype)


EXTENSIONS = ["constant", "symmetric", "reflect", "edge", "wrap", "smooth", "line"]
EXTENSIONS += ["antisymmetric", "antireflect"]


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", ["upfirdn", "resample_poly"])
@pytest.mark.parametrize("mode", [*EXTENSIONS, "mean", "median", "minimum", "maximum"])
def test_seeded_changes_of_rate(x64, name, mode):
    rng = np.random.default_rng([*name.encode(), *mode.encode()])
    for _ in range(3):
        ndim, (up, down) = pick(rng, [1, 2, 3]), rng.choice([1, 1, 2, 3, 4, 6, 7, 21], 2)
        axis, shape = rng.integers(-ndim, ndim), rng.integers(1, 4, ndim)
        shape[axis] = pick(rng, [2, 3, 10, 57, 400])
        kinds = ["float32", "float64", "complex64", "int16", "uint8"]
        x = random(rng, shape, pick(rng, kinds if mode in EXTENSIONS else kinds[:2]))
        h = random(rng, (pick(rng, [1, 2, 5, 30, 73]),), pick(rng, kinds[:3]))
        cval = pick(rng, [0, 1.5]) if mode == "constant" or rng.random() < 0.1 else None
        if name == "upfirdn":
            assert_as_in_scipy(name, (h, x), (up, down, axis, mode, cval or 0), 1e-5)
        else:
            window = pick(rng, [("kaiser", 5.0), "hann", h])
            assert_as_in_scipy(name, (x,), (up, down, axis, window, mode, cval), 1e-5)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("up", "down"), [(4801, 4410), (2003, 7001)])
def test_rates_with_thousands_of_phases(rng, up, down):
    x = random(rng, (15_000, 2))
    expected = scipy.signal.resample_poly(x.astype(float), up, down)
    f, dy = functools.partial(signal.resample_poly, up=up, down=down), random(rng, expected.shape)
    y, dx = with_gradients(f)(x, dy)
    assert_close(y, expected)
    np.testing.assert_allclose(np.vdot(x, np.asarray(dx, float)), np.vdot(expected, dy), 1e-4)
    assert " dot(" not in compiled_text(f, x)  # A GEMM for each phase would be 3 times slower.


@pytest.mark.parametrize("options", [{"cval": 2}, {"mode": "antireflect"}])
def test_a_sharded_batch_of_signals_stays_sharded(rng, options):
    h, x = random(rng, (7,)), random(rng, (4, 20))
    f = jax.jit(lambda x: signal.upfirdn(h, x, 3, 2, **options))
    with jax.set_mesh(cpu_mesh({"a": 2})):
        split = jax.device_put(x, jax.P("a"))
        assert "all-gather" not in compiled_text(f, split)
        assert_close(f(split), scipy.signal.upfirdn(h, x, 3, 2, **options))


def by_holes(h, x, up, down):
    spread = np.zeros((len(x) - 1) * up + 1)
    spread[::up] = x
    return np.convolve(spread, h)[::down]


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("up", "down", "taps"), [(2, 1, 41), (1, 3, 62), (16, 15, 300), (1, 1, 73)]
)
def test_a_long_signal_and_its_gradients(rng, optimized, up, down, taps):
    h, x = random(rng, (taps,)), random(rng, (300_001 // up,))
    expected, (other_h, other_x) = by_holes(h, x, up, down), (random(rng, a.shape) for a in (h, x))
    dy = random(rng, expected.shape)
    y, dh, dx = with_gradients(lambda h, x: signal.upfirdn(h, x, up, down))(h, x, dy)
    assert_close(y, expected)
    for grad, other, pair in [(dh, other_h, (other_h, x)), (dx, other_x, (h, other_x))]:
        products = by_holes(*pair, up, down) * dy
        assert abs(widen(grad) @ other - products.sum()) < 1e-5 * np.linalg.norm(products) * 10
    x[1000] = np.nan
    reached = by_holes(np.ones(taps), np.isnan(x), up, down) > 0
    spoiled = signal.upfirdn(h, jnp.array(x), up, down)
    np.testing.assert_array_equal(np.isnan(spoiled), reached)
    assert_same_bits(spoiled, y, ~reached)


@pytest.mark.sweep
@pytest.mark.parametrize(("up", "down"), [(1001, 1000), (4799, 4410)])
def test_an_upsampled_length_may_pass_32_bits(rng, optimized, up, down):
    x = random(rng, (2**31 // up + 5000,))
    actual = signal.resample_poly(jnp.array(x), up, down)
    assert_close(actual, scipy.signal.resample_poly(x, up, down))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: signal.upfirdn([], x), "h must be 1-D and not empty"),
        (lambda x: signal.upfirdn(x, x, 0), "up must be from 1"),
        (lambda x: signal.upfirdn(x, x, 2**30), r"fewer than 2\*\*31"),
        (lambda x: signal.upfirdn(x, x[:1], mode="reflect"), "cannot extend a signal of 1"),
        (lambda x: signal.resample_poly(x, 1.5, 1), "up must be an integer"),
        (lambda x: signal.resample_poly(x, 10**9, 10**9 + 1), "Round it to a fraction"),
        (lambda x: signal.fftconvolve(x[None], x), "one rank"),
    ],
)
def test_errors_of_the_other_functions(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones(4, "float32"))


def test_lists_and_mixed_types():
    actual = signal.convolve(jnp.array([1, 2, 3]), [0.5, 1j])
    assert_close(actual, np.convolve([1, 2, 3], [0.5, 1j]))
    with pytest.raises(ValueError, match="holds 4294967296"):
        signal.convolve2d([[2**32], [1]], jnp.ones((1, 1), int))


@pytest.mark.parametrize("name", ["convolve", "correlate", "convolve2d", "fftconvolve"])
@pytest.mark.parametrize(
    "types", [("uint16", "float16"), ("float16", "int32"), ("int32", "float32"), ("uint32", "int8")]
)
def test_mixed_types_promote_as_in_scipy(strict, x64, name, types):
    a, b = np.array([[65504, 2049]]).astype(types[0]), np.array([[3]], types[1])
    expected = getattr(scipy.signal, name)(a, b)
    assert_close(getattr(signal, name)(jnp.array(a), jnp.array(b)), expected, dtype=expected.dtype)


def transforms(f, shapes, *options, dtype="float32"):
    arrays = (shaped(*shape, dtype=dtype) for shape in shapes)
    return "stablehlo.fft" in jax.jit(lambda a, b: f(a, b, *options)).lower(*arrays).as_text()


def test_only_auto_and_fft_transform():
    shapes = (200, 180), (33, 30)
    assert transforms(signal.convolve, shapes)
    assert transforms(signal.correlate, [(5,), (2,)], "same", "fft", "highest")
    assert not transforms(signal.convolve, shapes, "full", "direct")
    assert not transforms(signal.convolve, shapes, dtype="int32")
    assert not transforms(signal.convolve2d, shapes) and not transforms(signal.correlate2d, shapes)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("shapes", [[(10**6,)] * 2, [(10**8,)] * 2, [(128,) * 3, (31,) * 3]])
def test_large_inputs_are_never_summed_directly(x64, shapes, dtype):
    with jax.default_matmul_precision("highest"):
        assert transforms(signal.correlate, shapes, dtype=dtype)


@pytest.mark.sample(11)
@pytest.mark.parametrize("seed", range(20))
def test_it_transforms_where_scipy_does(seed):
    rng = np.random.default_rng(seed)
    rank, mode = pick(rng, [1, 1, 2, 3]), MODES[seed % 3]
    sizes = np.sort(np.exp(rng.uniform(1, [11, 5, 3][rank - 1], (2, rank))).astype(int), 0)
    shapes = [tuple(map(int, size)) for size in rng.permutation(sizes)]
    choice = scipy.signal.choose_conv_method(*map(np.ones, shapes), mode)
    assert transforms(pick(rng, [signal.convolve, signal.correlate]), shapes, mode) == (
        choice == "fft"
    )


@pytest.mark.parametrize(("ambient", "highest"), [(None, True), ("default", False)])
def test_an_accelerator_keeps_every_bit_unless_told_otherwise(ambient, highest):
    with jax.default_matmul_precision(ambient):
        traced = jax.jit(signal.convolve2d).trace(shaped(9, 8), shaped(3, 2))
    assert ("HIGHEST" in traced.lower(lowering_platforms=("tpu",)).as_text()) == highest


def by_loop(a, b):
    """The full convolution, with no padding."""
    y = np.zeros(np.add(a.shape, b.shape) - 1, a.dtype)
    for at in np.ndindex(b.shape):
        y[tuple(slice(i, i + n) for i, n in zip(at, a.shape))] += a * b[at]
    return y


@pytest.mark.sample(5)
@pytest.mark.parametrize("seed", range(36))
def test_nans_infinities_and_thirty_orders_of_magnitude(seed):
    rng = np.random.default_rng(seed)
    name, mode = signal.__all__[seed % 4], MODES[seed % 3]
    rank = 2 if "2d" in name else pick(rng, [1, 1, 2, 3])
    shapes = rng.permutation(np.sort(rng.integers(1, [150, 14, 6][rank - 1], (2, rank)), 0))
    a, b = (np.float32(10 ** rng.uniform(-15, 15, shape)) for shape in shapes)
    for each in pick(rng, [[], [a], [b], [a, b], [a, b]]):
        each.flat[rng.integers(each.size, size=2)] = rng.choice(
            [np.inf, np.inf, -np.inf, np.nan], 2
        )
    original = getattr(scipy.signal, name)
    fast = "2d" not in name and scipy.signal.choose_conv_method(a, b, mode) == "fft"
    options = (mode, "direct") if fast else (mode,)
    with planned_for(pick(rng, ["cpu", "cpu", "gpu"])):
        actual = jax.jit(lambda a, b: getattr(signal, name)(a, b, *options))(a, b)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        expected = original(widen(a), widen(b), *options)
        full = by_loop(widen(a), np.flip(b) if "correlate" in name else b)
    # Where SciPy gives a NaN, that may come from its padding. The loop then decides.
    if np.isnan(expected).any():
        late = name == "correlate2d"
        starts = {
            "full": [0] * rank,
            "same": (shapes[1] - 1 + late) // 2,
            "valid": shapes.min(0) - 1,
        }
        part = full[tuple(slice(i, i + n) for i, n in zip(starts[mode], expected.shape))]
        expected = np.where(np.isnan(expected), part, expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_probabilities_stay_positive_and_a_nan_stays_local(rng, x64):
    p = scipy.stats.binom.pmf(np.arange(401), 400, 0.3)
    assert_ours(actual := signal.convolve(jnp.array(p), p))
    np.testing.assert_allclose(actual, scipy.signal.convolve(p, p), 1e-12, 1e-290)
    x = np.where(np.arange(20_000) == 7000, np.nan, random(rng, (20_000,)))
    assert np.isnan(signal.convolve(jnp.array(x), random(rng, (101,)))).sum() == 101


def test_each_of_many_filters_keeps_its_infinities_from_the_padding(rng):
    x, filters = abs(random(rng, (9,))), abs(random(rng, (3, 4)))
    filters[1, -1] = np.inf
    for axes in [(None, 0), (0, 0)]:
        signals = x if axes[0] is None else np.stack([x] * 3)
        actual = jax.vmap(signal.convolve, axes)(signals, filters)
        np.testing.assert_allclose(actual, [np.convolve(x, f) for f in filters], rtol=1e-5)


@pytest.mark.sample(6)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float32", "complex64"])
@pytest.mark.parametrize("options", [("full", "fill"), ("valid", "fill"), ("same", "wrap")])
def test_fill_values_are_taken_or_refused_as_in_scipy(dtype, options):
    a, b = np.ones((3, 2), dtype), np.ones((2, 2), dtype)
    for fill in (0, 255, 300, -1, 2.5, -0.5, 2**40, np.nan, np.inf, 1j, "a", [1, 2], [[2]]):
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = scipy.signal.convolve2d(a, b, *options, fill)
        except ValueError:
            with pytest.raises(ValueError, match=r"fillvalue must be one number|not both be bool"):
                signal.convolve2d(jnp.array(a), b, *options, fill)
        else:
            assert_ours(actual := signal.convolve2d(jnp.array(a), b, *options, fill))
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(np.isfinite(actual), finite)
            np.testing.assert_allclose(actual[finite], expected[finite], rtol=1e-6)


@pytest.mark.by_version
def test_the_fill_value_alone_has_a_gradient():
    a, b = np.ones((3, 2), "float32"), np.ones((2, 2), "float32")
    assert jax.grad(lambda fill: signal.convolve2d(a, b, fillvalue=fill).sum())(1.0) == 4 * (12 - 6)


def test_transformations(rng):
    def outputs(convolve2d, images, kernel, fill):
        def f(*arrays):
            return jax.vmap(convolve2d, (0, None, None))(*arrays) ** 2

        primals = images, kernel, fill
        return jax.jvp(f, primals, primals), jax.grad(lambda a: f(*a).sum())(primals)

    def ours(a, b, fill):
        return signal.convolve2d(a, b, "full", "fill", fill)

    def theirs(a, b, fill):
        padded = jnp.pad(a - fill, ((1, 1), (2, 2))) + fill
        return jax.scipy.signal.convolve2d(padded, b, "valid")

    arrays = random(rng, (2, 5, 6)), random(rng, (2, 3)), random(rng, ())
    assert_close(*(jax.jit(outputs, static_argnums=0)(f, *arrays) for f in (ours, theirs)))


@pytest.mark.parametrize(
    ("name", "shapes", "options", "message"),
    [
        ("convolve", [(3,), (2, 2)], {}, "one rank"),
        ("convolve", [(3,), (0,)], {}, "no empty axis"),
        ("correlate", [(3, 5), (4, 4)], {"mode": "valid"}, "at least as large"),
        ("correlate", [(3,), (2,)], {"mode": "half"}, "mode must be one of"),
        ("convolve", [(3,), (2,)], {"method": "fast"}, "method must be one of"),
        ("convolve", [(3,), (2,)], {"mode": "FULL"}, "mode must be one of"),
        ("convolve2d", [(3,), (2,)], {}, "must both be 2-D"),
        ("convolve2d", [(3, 3), (2, 2)], {"boundary": "reflect"}, "boundary must be one of"),
        ("correlate2d", [(3, 3), (2, 2)], {"fillvalue": 1j}, "one number that float32"),
        ("correlate2d", [(3, 3), (2, 2)], {"fillvalue": [1, 2]}, "one number"),
    ],
)
def test_errors(name, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(signal, name)(*(jnp.ones(shape, "float32") for shape in shapes), **options)
