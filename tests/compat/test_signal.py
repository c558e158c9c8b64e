"""`compat.signal` against SciPy."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

from jaxconv.compat import signal
from tests.helpers import assert_close, on_cpu, random, shaped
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


@on_cpu
def test_only_auto_and_fft_transform():
    def transforms(f, *options, dtype="float32"):
        arrays = shaped(200, 180, dtype=dtype), shaped(33, 30, dtype=dtype)
        return "fft" in jax.jit(lambda a, b: f(a, b, *options)).lower(*arrays).as_text()

    assert transforms(signal.convolve) and transforms(signal.correlate, "same", "fft", "highest")
    assert not transforms(signal.convolve, "full", "direct")
    assert not transforms(signal.convolve, dtype="int32")
    assert not transforms(signal.convolve2d) and not transforms(signal.correlate2d)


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
        ("convolve2d", [(3,), (2,)], {}, "must both be 2-D"),
        ("convolve2d", [(3, 3), (2, 2)], {"boundary": "reflect"}, "boundary must be one of"),
        ("correlate2d", [(3, 3), (2, 2)], {"fillvalue": 1j}, "one number that float32"),
        ("correlate2d", [(3, 3), (2, 2)], {"fillvalue": [1, 2]}, "one number"),
    ],
)
def test_errors(name, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(signal, name)(*(np.ones(shape, "float32") for shape in shapes), **options)
