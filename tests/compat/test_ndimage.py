"""`compat.ndimage` against SciPy, and against a NumPy loop."""

import functools
import inspect
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import skimage.data

from jaxconv._ops.filters import ranks
from jaxconv.compat import ndimage
from tests.cases import pick
from tests.helpers import (
    assert_close,
    assert_ours,
    assert_same_bits,
    compilations,
    compiled_text,
    cpu_mesh,
    planned_for,
    random,
    shaped,
    with_gradients,
)
from tests.reference import widen

P = functools.partial
MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
MODES += ["grid-mirror", "grid-constant", "grid-wrap"]
DTYPES = ["float32", "float32", "float64", "complex64", "bool", "uint8", "uint8", "int8", "uint16"]
DTYPES += ["int16", "int32", "uint32", "int64", "uint64"]
RANKS = ["maximum_filter", "minimum_filter", "median_filter"]
FILTERS = [name for name in ndimage.__all__ if name != "generate_binary_structure"]


def picks(name):
    return re.search("imum|median|rank|percent|grey|morph|hat", name)


def draw(name, rng):
    """An input and the options of a call, of which some are invalid."""
    ndim, dtype = pick(rng, [1, 2, 2, 3, 3, 4]), pick(rng, DTYPES)
    if dtype == "uint64" and re.search("prewitt|sobel|gaussian_(lap|grad)", name):
        dtype = "int64"  # A second step would sum negative numbers that wrapped round.
    x = random(rng, rng.integers(1 + (ndim < 3), [40, 14, 8, 5][ndim - 1], ndim), dtype)
    if x.dtype.kind in "iu" and x.itemsize > 2:  # Beyond their range, C's conversion is undefined.
        x >>= 8 * x.itemsize - (10 if "magnitude" in name else 20)
    if x.dtype.kind in "iu" and rng.random() < 0.5:  # Flat regions put sums on whole numbers.
        x[rng.random(x.shape) < 0.95] = x.flat[0]
    takes = inspect.signature(getattr(ndimage, name)).parameters
    axes = pick(rng, [None, None, tuple(rng.permutation(ndim)[: rng.integers(ndim + 1)] - ndim)])
    count = 1 if "1d" in name else ndim if axes is None or "axes" not in takes else len(axes)

    def each(make):
        return make() if "1d" in name or rng.random() < 0.5 else [make() for _ in range(count)]

    shape = rng.integers(1, [1, 9, 6, 4, 3][count] + 1, count)
    weights = rng.standard_normal(shape) * (rng.random(shape) < pick(rng, [0.6, 1]))
    variants = [weights, np.ones(shape) / shape.prod(), weights.round(), weights * (1 + 2j)]
    variants += [weights + np.flip(weights), weights - np.flip(weights)]
    options = {
        "axes": axes,
        "axis": int(rng.integers(-ndim, ndim + (rng.random() < 0.1))),
        "weights": pick(rng, variants),
        "sigma": each(lambda: pick(rng, [0.4, 1.0, 1.7] + [0] * ("1d" not in name))),
        "order": each(lambda: pick(rng, [0, 0, 1, 2, 3])),
        "radius": pick(rng, [None, None, 0, 3]),
        "truncate": pick(rng, [4.0, 1.5]),
        "size": each(lambda: int(rng.integers(1, [2, 9, 7, 5, 4][count]))),
        "mode": each(lambda: pick(rng, MODES)) if rng.random() < 0.4 else pick(rng, MODES),
        "cval": pick(rng, [0, 1, 2.5, 100] + [-7.25, 300] * (not picks(name))),
        "origin": each(lambda: pick(rng, [0, 0, 0, 0, -1, -1, 1])),
        "rank": int(rng.integers(-3, 6)),
        "percentile": pick(rng, [0, 100, 50, 12.5, -30, 80, 101]),
    }
    if "footprint" in takes and rng.random() < 0.5:
        options |= {"size": None, "footprint": weights != 0}
    if name.startswith("binary"):
        x[rng.random(x.shape) < pick(rng, [0.1, 0.5, 0.9])] = 0
        options["structure"] = pick(rng, [None, weights, weights > 0, np.ones(shape)])
        # SciPy does not check these origins, and can crash on one outside the structure.
        options["origin"] = np.clip(options["origin"], -(shape // 2), (shape - 1) // 2).tolist()
        options["mask"] = pick(rng, [None, rng.random(x.shape) < 0.7])
        options["border_value"] = pick(rng, [0, 0, 1, 2])
        options["iterations"] = pick(rng, [1, 1, 2, 3, 0, -1])
        options["brute_force"] = True  # SciPy's other way can write outside a small image.
        if options["iterations"] < 1 or "iterations" not in takes:  # So that SciPy comes to an end.
            options["origin"], centre = 0, np.zeros(shape)
            centre[*shape // 2] = 1
            options["structure"] = pick(rng, [None, (weights > 0) + centre])
    elif "structure" in takes and rng.random() < 0.5 and weights.any() and count:
        options |= {"size": None, "structure": 3 * rng.standard_normal(shape)}
    return x, {option: value for option, value in options.items() if option in takes}


def by_scipy(name, x, options):
    footprint = options.get("footprint")
    if name.startswith(("median", "rank", "percentile")) and x.ndim == np.ndim(footprint) == 1:
        # In one dimension SciPy overlooks the holes in a footprint.
        changed = {"footprint": footprint[None], "origin": [0, *np.ravel(options["origin"])]}
        changed["mode"] = options["mode"] * (2 if isinstance(options["mode"], list) else 1)
        return by_scipy(name, x[None], options | changed | {"axes": None})[0]
    return getattr(scipy.ndimage, name)(x, **options)


OUTPUTS = [float, np.float32, "float32", "uint8", np.int16, np.dtype("int32"), bool, np.complex64]


@pytest.mark.filterwarnings("ignore:promoting specified output dtype")
@pytest.mark.filterwarnings("ignore:invalid value encountered in (sqrt|cast)")
@pytest.mark.sample(24)
@pytest.mark.parametrize(("name", "seed"), [*itertools.product(FILTERS, range(6))])
def test_seeded_calls(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    for _ in range(4):
        x, options = draw(name, rng)
        if seed >= 4:
            options["output"] = pick(rng, OUTPUTS)
            x = x * 40 if x.dtype.kind == "f" else x  # So that integers get more than zeros.
        ours = jax.jit(P(getattr(ndimage, name), **options))
        try:
            expected = by_scipy(name, x, options)
        except (ValueError, RuntimeError, TypeError, IndexError, RuntimeWarning) as error:
            with pytest.raises(type(error)):
                ours(x)
            continue
        with jax.enable_x64(8 in (x.real.itemsize, expected.real.itemsize) or seed == 5):
            assert_ours(actual := ours(x))
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "fc" and (not picks(name) or "structure" in options):
            scale = max(abs(expected).max(), abs(widen(x)).max(), 1)
            sums = x.dtype if "structure" in options and x.dtype == "float32" else actual.dtype
            np.testing.assert_allclose(actual, expected, 0, 100 * np.finfo(sums).eps * scale)
        else:
            np.testing.assert_array_equal(actual, expected)


def test_the_signatures_are_those_of_scipy():
    for name in ndimage.__all__:
        ours, theirs = (
            [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
            for f in (getattr(ndimage, name), getattr(scipy.ndimage, name))
        )
        assert ours == theirs


@pytest.mark.by_version
@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gaussian_filter", (1.3,)),
        ("gaussian_filter", ((5, 0.7, 0),)),
        ("uniform_filter", ((7, 49, 1),)),
        ("correlate", (np.ones((3, 7, 1)) / 21,)),
        ("convolve1d", (np.ones(6) / 6, 1)),
        ("sobel", (0,)),
        ("median_filter", ((5, 4, 1),)),
        ("median_filter", ((8, 7, 1),)),
    ],
)
def test_a_photograph_gets_the_same_bytes(optimized, name, arguments):
    """It has several blocks, and flat regions where the last bit of a float64 decides."""
    photo = skimage.data.astronaut()[:401, :333] // 16 * 17
    actual = jax.jit(lambda x: getattr(ndimage, name)(x, *arguments))(photo)
    assert_same_bits(actual, getattr(scipy.ndimage, name)(photo, *arguments))


def by_loop(reduce, x, footprint):
    """Each window of an image, extended as by the default mode."""
    padded = np.pad(x, [(k // 2, (k - 1) // 2) for k in footprint.shape], "symmetric")
    windows = np.lib.stride_tricks.sliding_window_view(padded, footprint.shape)
    return reduce(windows[..., footprint])


def middle(values):
    return np.where(np.isnan(values).any(-1), np.nan, np.sort(values)[..., values.shape[-1] // 2])


@pytest.mark.sample(4)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("shape", "share"), [((3, 4), 1), ((4, 5), 0.6), ((9, 10), 0.9)])
@pytest.mark.parametrize("name", RANKS)
def test_ranks_with_nans_and_infinities_and_their_gradients(rng, name, shape, share, dtype):
    x, footprint = random(rng, (31, 24), dtype), rng.random(shape) < share
    x[2, 3], x[20, 20], x[25, 4], x[12:20, 5:15] = np.nan, np.inf, -np.inf, 0
    reduce = {"max": P(np.max, axis=-1), "min": P(np.min, axis=-1), "med": middle}[name[:3]]
    expected = by_loop(reduce, widen(x), footprint)
    with planned_for(pick(rng, ["cpu", "gpu"])):
        f = P(getattr(ndimage, name), footprint=footprint)
        y, slope = jax.jit(lambda x: jax.jvp(f, (x,), (x,)))(x)
    np.testing.assert_array_equal(widen(y), expected)
    np.testing.assert_array_equal(widen(slope), expected)  # It comes from one pixel of that value.


@pytest.mark.parametrize("count", range(1, 15))
def test_the_network_sorts_every_sequence_of_bits(count):
    values = list(np.indices((2,) * count, bool).reshape(count, -1))
    for i, j in ranks._sorting_network(count):
        values[i], values[j] = values[i] & values[j], values[i] | values[j]
    assert (np.diff(np.int8(values), axis=0) >= 0).all()


def test_a_weight_of_zero_is_skipped_unless_it_is_traced(rng):
    x, star = random(rng, (9, 8)), np.array([[0, 1, 0], [2, -4, 3], [0, 5, 0.0]])
    x[4, 4] = np.nan
    assert np.isnan(ndimage.correlate(jnp.array(x), star)).sum() == 5
    assert np.isnan(jax.jit(ndimage.correlate)(x, star)).sum() == 9
    x[4, 4] = 1
    grad = jax.grad(lambda w: ndimage.correlate(x, w).sum())(star)
    assert_close(grad, by_loop(lambda a: a.sum((0, 1)), widen(x), star == star).reshape(3, 3))


@pytest.mark.parametrize("name", ["gaussian_filter", "gaussian_filter1d"])
def test_sigma_and_cval_have_gradients(rng, x64, name):
    x, dy = random(rng, (2, 9, 8), "float64")

    def loss(module, sigma, cval):
        options = {"order": 1, "mode": "constant", "cval": cval, "radius": 5}
        return (getattr(module, name)(x, sigma, **options) * dy).sum()

    theirs = P(loss, scipy.ndimage)
    expected = [
        (theirs(1.5 + a, 2 + b) - theirs(1.5 - a, 2 - b)) / 2e-6 for a, b in np.eye(2) / 1e6
    ]
    np.testing.assert_allclose(jax.grad(P(loss, ndimage), (0, 1))(1.5, 2.0), expected, 1e-6, 1e-8)


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("narrow", [0, -1, 1e-16])
def test_a_traced_sigma_without_width_leaves_its_axis_alone(rng, narrow, order):
    x, options = random(rng, (9, 8)), {"order": order, "radius": 4}
    f, sigma = jax.jit(P(ndimage.gaussian_filter, **options)), jnp.array([narrow, 1.0])
    assert_close(f(x, sigma), scipy.ndimage.gaussian_filter(x, (narrow, 1), **options))
    grad = jax.grad(lambda sigma: (f(x, sigma) ** 2).sum())(sigma)
    assert grad[0] == 0 and np.isfinite(grad[1]) and grad[1] != 0
    x[4, 4] = np.nan
    assert np.isnan(f(x, sigma)).any(1).sum() == 1


@pytest.mark.parametrize("name", ["gaussian_filter", "gaussian_filter1d"])
@pytest.mark.parametrize(("sigma", "order"), [(1e-10, 0), (1e-10, 1), (1e-3, 2), (0.1, 0)])
def test_a_tiny_traced_sigma_has_a_finite_gradient(rng, name, sigma, order):
    x, options = random(rng, (9,)), {"order": order, "radius": 4}
    y, slope = jax.jvp(P(getattr(ndimage, name), x, **options), (sigma,), (1.0,))
    assert_close(y, getattr(scipy.ndimage, name)(x, sigma, **options))
    grad = jax.grad(lambda s: getattr(ndimage, name)(x, s, **options)[0])(sigma)
    assert np.isfinite(slope).all() and np.isfinite(grad)


@pytest.mark.parametrize("name", ["gaussian_filter", "gaussian_filter1d"])
@pytest.mark.parametrize("sigma", [np.float32(1.1), np.float16(2.3), np.array(0.9, "float32")])
def test_a_narrow_sigma_gives_the_bytes_of_scipy(name, sigma):
    x = np.arange(256, dtype="uint8").repeat(24)
    actual = getattr(ndimage, name)(jnp.array(x), sigma)
    assert_same_bits(actual, getattr(scipy.ndimage, name)(x, sigma))


@pytest.mark.parametrize("window", [{"size": 3}, {"footprint": [1, 0, 1]}])
@pytest.mark.parametrize(
    ("name", "cval"),
    [("maximum_filter", c) for c in (-np.inf, -1, 0.5)] + [("minimum_filter", 256)],
)
@pytest.mark.parametrize("dtype", ["bool", "uint8"])
def test_a_cval_that_never_wins_changes_no_mask(dtype, name, cval, window):
    mask = np.full(5, name == "minimum_filter", dtype)
    f = P(getattr(ndimage, name), jnp.array(mask), mode="constant", **window)
    assert_same_bits(f(cval=cval), mask)
    assert_same_bits(jax.jit(f)(cval=cval), mask)


def test_output_wraps_round_where_no_axis_is_filtered():
    x = np.float32([-5.5, 3, -300])
    assert_same_bits(
        ndimage.gaussian_filter(jnp.array(x), 0, output="uint8"), np.uint8([251, 3, 212])
    )


@pytest.mark.by_version
def test_weights_keep_their_64_bits_in_a_program_that_is_traced_again():
    """On a staircase, weights that were rounded to float32 change some of the bytes."""
    x = np.repeat(np.arange(240, dtype="uint8"), 12).reshape(2, -1)
    options = {"sigma": 1.1, "mode": "constant", "cval": 200.1}
    f = jax.jit(functools.partial(ndimage.gaussian_filter1d, **options))

    def beside_a_gradient(x):
        return jax.grad(jax.checkpoint(lambda w: (w * f(x)).sum()))(jnp.zeros(x.shape))

    programs = [
        jax.vmap(jax.jit(lambda x: jax.lax.cond(x[0] < 255, f, lambda x: x, x))),
        jax.vmap(lambda x: jax.lax.map(f, x[None])[0]),
        jax.export.export(f)(x).call,
        beside_a_gradient,
    ]
    for program in programs:
        for each in (program, jax.jit(program)):
            actual = each(jnp.asarray(x))
            np.testing.assert_array_equal(actual, scipy.ndimage.gaussian_filter1d(x, **options))


def test_a_tpu_reinterprets_no_bits_as_float64():
    traced = jax.jit(P(ndimage.gaussian_filter, sigma=1)).trace(shaped(9, 8, dtype="uint8"))
    lines = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    assert [line for line in lines if "f64" in line]
    assert not [line for line in lines if "f64" in line and "bitcast" in line]


def test_a_long_float32_sum_errs_as_the_docs_say(rng):
    x, weights = rng.random((120, 110), "float32"), np.full((51, 51), 1 / 51**2)
    assert_close(
        ndimage.correlate(jnp.array(x), weights), scipy.ndimage.correlate(x, weights), 2e-5
    )


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_stays_sharded(rng, kind, dtype):
    def f(module, x):
        x = module.gaussian_filter(x, 1, axes=(1, 2))
        x = module.correlate(x, [[[0, 0.5], [0.25, 0.25]]], mode="wrap")
        return module.median_filter(module.minimum_filter(x, (1, 2, 3)), (1, 3, 3))

    x, mesh = random(rng, (4, 8, 6), dtype), cpu_mesh({"a": 2}, kind)
    with jax.set_mesh(mesh):
        assert "all-gather" not in compiled_text(P(f, ndimage), jax.device_put(x, jax.P("a")))
        for spec in (jax.P("a"), jax.P(None, "a")):
            assert_close(jax.jit(P(f, ndimage))(jax.device_put(x, spec)), f(scipy.ndimage, x))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_program_does_not_grow_with_the_footprint(dtype):
    def lines(side):
        disk = np.hypot(*np.indices((side, side)) - side / 2) < side / 2
        f = lambda x: [ndimage.correlate(x, disk), ndimage.median_filter(x, footprint=disk)]  # noqa: E731
        return jax.jit(f).lower(shaped(300, 200, dtype=dtype)).as_text().count("\n")

    assert lines(150) < 2 * lines(15)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_a_scalar_and_an_empty_array(shape):
    x = np.full(shape, 2, "float32")
    for name in ("gaussian_filter", "uniform_filter", "maximum_filter", "median_filter"):
        assert_close(getattr(ndimage, name)(jnp.array(x), 3), getattr(scipy.ndimage, name)(x, 3))


def test_it_warns_as_scipy_does_and_takes_a_cval_that_never_wins():
    x = jnp.arange(6, dtype="uint8")
    with pytest.warns(UserWarning, match="ignoring size"):
        actual = ndimage.minimum_filter(x, 5, [1, 1], mode="constant", cval=np.inf)
    assert_same_bits(actual, np.uint8([0, 0, 1, 2, 3, 4]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ndimage.gaussian_filter(x, 1e9), ValueError, "8,000,000,001 taps"),
        (lambda x: ndimage.uniform_filter(x, 10**9), ValueError, "the limit is"),
        (lambda x: ndimage.median_filter(x, 10**5), ValueError, "10,000,000,000 taps"),
        (lambda x: ndimage.median_filter(x, 3, mode="constant", cval=300), ValueError, "uint8 can"),
        (lambda x: jax.jit(ndimage.gaussian_filter)(x, 1.0), TypeError, "needs a static radius"),
        (lambda x: jax.jit(ndimage.uniform_filter)(x, 3), TypeError, "size must be static"),
        (lambda x: ndimage.sobel(x, output=x), TypeError, "output=out.dtype"),
        (lambda x: ndimage.laplace(x, "wrap"), TypeError, "mode='wrap'"),
    ],
)
def test_errors_of_our_own(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones((4, 3), "uint8"))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["correlate", "median_filter", "maximum_filter"])
def test_a_large_batch_in_slices_is_its_examples_side_by_side(rng, optimized, name):
    def f(x, weights, cval):
        argument = weights if name == "correlate" else (2, 3)
        return getattr(ndimage, name)(x, argument, mode="constant", cval=cval, axes=(-2, -1))

    x, dy = random(rng, (2, 6, 1000, 701))
    y, dx, *shared = with_gradients(f)(x, *(rest := (random(rng, (2, 3)), 0.5)), dy)
    each = jax.vmap(with_gradients(f), (0, None, None, 0))(x, *rest, dy)
    assert_close([y, dx], each[:2])
    assert_close(shared, [a.sum(0) for a in each[2:]], 1e-3)  # These sum millions of terms.


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
@pytest.mark.parametrize(("shape", "axis"), [((700,), 0), ((2, 300, 3), 1), ((4, 50), 1)])
def test_a_long_median_along_one_axis(rng, dtype, shape, axis):
    x = random(rng, shape, dtype)
    padded = np.pad(x, [(95, 94) if i == axis else (0, 0) for i in range(x.ndim)], "wrap")
    expected = np.sort(np.lib.stride_tricks.sliding_window_view(padded, 190, axis))[..., 95]
    f = P(ndimage.median_filter, size=190, mode="wrap", axes=axis)
    assert_same_bits(f(jnp.asarray(x)), expected)
    if dtype == "float32":
        x.flat[7] = np.nan
        covered = scipy.ndimage.maximum_filter1d(np.isnan(x), 190, axis, mode="wrap")
        np.testing.assert_array_equal(f(jnp.asarray(x)), np.where(covered, np.nan, expected))


def test_only_a_new_pattern_of_zeros_compiles_a_stencil_again(rng):
    x, star = jnp.asarray(random(rng, (9, 8))), np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
    ndimage.convolve(x, star * rng.random((3, 3)))
    with compilations() as found:
        y = ndimage.convolve(x, weights := star * rng.random((3, 3)))
    assert not found
    assert_close(y, scipy.ndimage.convolve(np.asarray(x), weights))
