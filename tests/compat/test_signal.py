"""`compat.signal` against SciPy."""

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
from tests.helpers import assert_close, planned_for, random, shaped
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


def test_lists_and_mixed_types():
    assert_close(signal.convolve([1, 2, 3], [0.5, 1j]), np.convolve([1, 2, 3], [0.5, 1j]))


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
    np.testing.assert_allclose(signal.convolve(p, p), scipy.signal.convolve(p, p), 1e-12, 1e-290)
    x = np.where(np.arange(20_000) == 7000, np.nan, random(rng, (20_000,)))
    assert np.isnan(signal.convolve(x, random(rng, (101,)))).sum() == 101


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
                signal.convolve2d(a, b, *options, fill)
        else:
            actual = signal.convolve2d(a, b, *options, fill)
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(np.isfinite(actual), finite)
            np.testing.assert_allclose(actual[finite], expected[finite], rtol=1e-6)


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
        getattr(signal, name)(*(np.ones(shape, "float32") for shape in shapes), **options)
