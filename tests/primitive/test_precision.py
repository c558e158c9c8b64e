"""No precision, given or ambient, rounds an integer, drops an imaginary part or narrows float64."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.compat import lax as compat_lax
from jaxconv.compat import signal
from tests import reference
from tests.functions import FUNCTIONS, chooses
from tests.helpers import assert_close, on_cpu, planned_for, random, shaped

P = functools.partial
ALGORITHMS = [name for name in lax.DotAlgorithmPreset.__members__ if name != "DEFAULT"]
AMBIENT = ["default", "high", "highest", *ALGORITHMS]
# An accelerator's plan follows these, for floats of up to 32 bits. Only the accelerator can run it.
FOLLOWED = [name for name in ALGORITHMS if "_F32" in name[4:] and "ANY_F8" not in name]
FOLLOWED += ["F64_F64_F64"]

EVERY = FUNCTIONS | {
    "quantized_conv": (
        lambda x, kernel: jaxconv.quantized_conv(x.astype("uint8"), kernel.astype("int8"), 3, -2),
        [(1, 4, 512), (3, 512, 2)],
    ),
    "compat.lax.local": (
        P(
            compat_lax.conv_general_dilated_local,
            window_strides=(1,),
            padding="VALID",
            filter_shape=(2,),
        ),
        [(2, 3, 6), (4, 6, 5)],
    ),
}


def takes(name, dtype):
    if name == "quantized_conv":
        return dtype == "int8"
    if name == "deform_conv" or "grid" in name:  # Their coordinates are real.
        return "float" in dtype
    if name == "compat.torch.interpolate":
        return "int" not in dtype
    return not chooses(name) or dtype != "complex64"


def values(rng, shape, dtype):
    if dtype == "int32":  # Their products need more bits than float32 has.
        return rng.integers(-(2**13), 2**13, shape, dtype)
    return random(rng, shape, dtype)


DTYPES = ["int8", "int32", "bfloat16", "float16", "float32", "float64", "complex64"]


def in_turn(first):
    """A platform for each precision. Over the dtypes, every pair of the three comes up."""
    return [(("cpu", "gpu", "tpu")[i % 3], each) for i, each in enumerate(AMBIENT, first)]


@on_cpu
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        ("int8", [("gpu", "F16_F16_F16")]),
        *(pytest.param(d, in_turn(i), marks=pytest.mark.sweep) for i, d in enumerate(DTYPES)),
    ],
)
def test_every_function_on_every_plan_under_every_ambient_precision(rng, dtype, settings):
    names = [name for name in EVERY if takes(name, dtype)]
    operands = {name: [values(rng, s, dtype) for s in EVERY[name][1]] for name in names}
    results = {}

    def run(platform, ambient):
        every = jax.jit(lambda operands: {n: EVERY[n][0](*a) for n, a in operands.items()})
        with jax.default_matmul_precision(ambient), planned_for(platform):
            traced = every.trace(operands)
            if (
                platform != "cpu"
                and ambient in FOLLOWED
                and dtype.endswith(("16", "t32"))
                and "float" in dtype
            ):
                text = traced.lower(lowering_platforms=("cuda",)).as_text()
                assert "accumulation_type = f32" in text or "accumulation_type = f64" in text
                return results[next(iter(results))]
            lowered = traced.lower()
        if (text := lowered.as_text()) not in results:  # Most settings give the same program.
            results[text] = lowered.compile()(operands)
        return results[text]

    with jax.enable_x64(dtype == "float64"):
        expected = run("cpu", None)
        for platform, ambient in settings:
            assert_close(run(platform, ambient), expected)


@contextlib.contextmanager
def precision(name, ambient):
    """Yields the options that give it, or else sets it."""
    with jax.default_matmul_precision(name if ambient else None):
        yield {} if ambient else {"precision": name}


@pytest.mark.sample(7)
@pytest.mark.parametrize("ambient", [True, False])
@pytest.mark.parametrize("name", ["BF16_BF16_F32", "F16_F16_F16", "F32_F32_F32"])
@pytest.mark.parametrize("dtype", ["int32", "complex64", "float64"])
def test_the_three_passes_against_a_loop(rng, dtype, name, ambient):
    w = reference.Windows((7, 6), (2, 3), (2, 1), (1, 1), ((1, 0), (0, 2)), ("zeros",) * 2)
    x, kernel, dy = (values(rng, s, dtype) for s in [(2, 7, 6, 3), (2, 3, 3, 4), (2, *w.out, 4)])
    with jax.enable_x64(), precision(name, ambient) as options, planned_for("gpu"):
        options |= {"stride": w.stride, "padding": w.padding}
        actual = jax.jit(
            lambda x, kernel, dy: (
                jaxconv.conv(x, kernel, **options),
                jaxconv.conv_transpose(dy, kernel, output_shape=w.size, **options),
                jaxconv.conv_kernel_grad(x, dy, w.kernel, **options),
            )
        )(x, kernel, dy)
    assert_close(actual, reference.passes(x, kernel, dy, w), dtype=dtype)


@pytest.mark.parametrize("name", ["F32_F32_F32", "F16_F16_F16"])
def test_long_sums_of_bytes(rng, name):
    x, kernel = (
        rng.integers(200, 256, (2, 9, 512), "uint8"),
        rng.integers(-128, -100, (3, 512, 8), "int8"),
    )
    w = reference.Windows((9,), (3,), (1,), (1,), ((0, 0),), ("zeros",))
    with jax.default_matmul_precision(name):
        actual = jaxconv.quantized_conv(x, kernel)
    assert_close(actual, reference.passes(x, kernel, np.zeros((2, 7, 8), int), w)[0])


@pytest.mark.parametrize(("a", "b"), [([1j, 2j], [1 + 1j, 1j]), ([1001, 257], [1, 3])])
def test_short_signals(a, b):
    with jax.default_matmul_precision("BF16_BF16_F32"), planned_for("gpu"):
        assert_close(jax.jit(lambda: signal.convolve(jax.numpy.array(a), b))(), np.convolve(a, b))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_winograd_never_multiplies_in_fewer_bits(platform):
    f = jax.grad(lambda *a: (jaxconv.conv(*a, algorithm="winograd") ** 2).sum(), (0, 1))
    traced = jax.jit(f).trace(shaped(2, 9, 8, 32), shaped(3, 3, 32, 32))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.dot_general") == text.count("[HIGHEST, HIGHEST]") > 0
