"""The array picks the library: a call with no JAX array is SciPy's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

from jaxconv import compat
from jaxconv.compat import ndimage, signal
from tests.helpers import assert_close, compilations, random

NAMES = [
    (module, name) for module in ("ndimage", "signal") for name in getattr(compat, module).__all__
]
NAMES.remove(("ndimage", "generate_binary_structure"))


def arguments(name, x):
    if name == "upfirdn":
        return [1, 2, 1], x, 3, 2
    if "conv" in name or "corr" in name:
        return x, [1, 2] if "1d" in name else [[1, 2], [3, 4]]
    if name in ("resample_poly", "rank_filter", "percentile_filter"):
        return x, 3, 2
    return (x,) if name.startswith(("sobel", "prewitt", "laplace", "binary")) else (x, 3)


@pytest.mark.filterwarnings("ignore:invalid value encountered in (sqrt|cast)")
@pytest.mark.parametrize(("module", "name"), NAMES)
def test_numpy_arrays_and_lists_get_the_result_of_scipy_with_no_compiling(rng, module, name):
    ours, theirs = (getattr(getattr(root, module), name) for root in (compat, scipy))
    wide = 30_000 + random(rng, (7, 6), "float64"), rng.integers(2**40, size=(5, 8))
    for x in (*wide, wide[1].tolist(), wide[0].astype(">f4")):
        with compilations() as compiled:
            actual = ours(*arguments(name, x))
        assert type(actual) is np.ndarray and not compiled
        np.testing.assert_array_equal(actual, theirs(*arguments(name, x)), strict=True)
    assert "SciPy's own call" in ours.__doc__.split("\n\n")[1]


@pytest.mark.sample(6)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("module", "name"), [n for n in NAMES if n[0] == "ndimage" or "2d" in n[1]]
)
def test_a_dtype_that_scipy_lacks_is_ours(rng, module, name, dtype):
    x = random(rng, (7, 6), "bfloat16" if name == "binary_fill_holes" else dtype)  # It has float16.
    given = (x, x[:2, :2]) if module == "signal" else arguments(name, x)
    wide = (a.astype("float32") if isinstance(a, np.ndarray) else a for a in given)
    expected = getattr(getattr(scipy, module), name)(*wide)
    actual = getattr(getattr(compat, module), name)(*given)
    # Each axis is rounded.
    assert_close(actual, expected, 2 * jnp.finfo(dtype).eps, bool if "binary" in name else dtype)


def test_any_jax_array_or_such_an_output_makes_it_ours(rng):
    x, weights = random(rng, (9,)), random(rng, (3,))
    expected = scipy.ndimage.correlate(x, weights, mode="constant")
    assert_close(ndimage.correlate(x, jnp.array(weights), mode="constant"), expected)
    assert_close(ndimage.correlate(x, weights, mode="constant", cval=jnp.zeros(())), expected)
    assert_close(
        ndimage.correlate(x, weights, jnp.bfloat16, "constant"), expected, dtype="bfloat16"
    )
    assert_close(signal.convolve(list(jnp.array(x)), weights), np.convolve(x, weights))


def test_scipy_writes_into_output_and_raises_its_own_errors(rng):
    x, out = random(rng, (9, 8)), np.zeros((9, 8))
    assert ndimage.sobel(x, 0, out, "wrap") is out
    np.testing.assert_array_equal(out, scipy.ndimage.sobel(x, 0, float, "wrap"))
    with pytest.raises(RuntimeError, match="boundary mode not supported"):
        ndimage.sobel(x, mode="sideways")


def test_precision_is_checked_and_left_out():
    np.testing.assert_array_equal(signal.convolve([1, 2], [3], "full", "auto", "highest"), [3, 6])
    with pytest.raises(ValueError, match="precision must be"):
        signal.convolve([1, 2], [3], precision="utmost")


def test_constants_inside_jit_keep_all_their_bits():
    def f():
        return jnp.float32(ndimage.correlate1d(np.full(5, 10**9), [1, 1, 1])[0] / 10**9)

    assert jax.jit(f)() == 3


@pytest.mark.parametrize("name", ["gaussian_laplace", "gaussian_gradient_magnitude"])
def test_further_options_reach_the_gaussian(rng, name):
    x, options = random(rng, (9, 8)), {"sigma": 2, "truncate": 1, "radius": (None, 3)}
    expected = getattr(scipy.ndimage, name)(x, **options)
    np.testing.assert_array_equal(getattr(ndimage, name)(x, **options), expected, strict=True)
    assert_close(getattr(ndimage, name)(jnp.array(x), **options), expected)
