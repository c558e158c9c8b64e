"""JAX's settings and tools act as they do on lax, or as the docs say."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet

import jaxconv
from jaxconv import conv
from jaxconv._planner import autotune
from tests.helpers import assert_close, on_cpu, planned_for, random, shaped, with_gradients
from tests.reference import lax_conv

P = functools.partial


@pytest.fixture
def operands(rng):
    return random(rng, (2, 9, 4)), random(rng, (3, 4, 5))


def deformed(x, kernel):
    return jaxconv.deform_conv(x, kernel, jnp.zeros((2, 7, 3), x.dtype))


@pytest.mark.parametrize("f", [conv, P(conv, algorithm="xla"), deformed, jaxconv.swap(lax_conv)])
@pytest.mark.parametrize(("traced", "lowered"), [(None, "highest"), ("highest", "default")])
def test_precision_is_the_one_in_force_when_traced(operands, f, traced, lowered):
    with jax.default_matmul_precision(traced):
        program = with_gradients(f).trace(*operands, shaped(2, 7, 5))
    with jax.default_matmul_precision(lowered):
        assert ("HIGHEST" in program.lower().as_text()) == (traced == "highest")


def test_swap_keeps_the_precision_of_a_program_traced_earlier(operands):
    with jax.default_matmul_precision(None):
        closed = jax.make_jaxpr(lax_conv)(*operands)
    with jax.default_matmul_precision("highest"):
        swapped = jaxconv.swap(jax.extend.core.jaxpr_as_fun(closed))
        assert "HIGHEST" not in jax.jit(swapped).lower(*operands).as_text()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators follow it")
@pytest.mark.parametrize("f", [conv, deformed])
@pytest.mark.parametrize("algorithm", ["TF32_TF32_F32", "F16_F16_F16"])
def test_a_cpu_ignores_dot_algorithms(operands, f, algorithm):
    with jax.default_matmul_precision(algorithm):
        assert_close(f(*operands), lax_conv(*operands))


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "f", [conv, P(conv, algorithm="autotune"), deformed, lax_conv, jaxconv.swap(lax_conv)]
)
def test_wide_types_enabled_inside_jit(operands, f):
    def cancelling(f, x, kernel):
        with jax.enable_x64(True):
            x, kernel = x.astype("float64"), kernel.astype("float64")
            return (f(x + 1e6, kernel) - 1e6 * kernel.sum((0, 1))).astype("float32")

    program = jax.jit(P(cancelling, f))
    assert_close(program(*operands), lax_conv(*operands))
    assert_close(jaxconv.swap(program)(*operands), lax_conv(*operands))


def test_wide_patches_enabled_inside_jit():
    @jax.jit
    def f(x):
        with jax.enable_x64(True):
            columns = jaxconv.im2col(x.astype("int64") << 40, (2,))
            return (jaxconv.col2im(columns, (3,), (2,)) >> 40).astype("int32")

    np.testing.assert_array_equal(f(jnp.array([[1], [2], [3]])).ravel(), [1, 4, 3])


def test_autotune_with_jit_disabled_everywhere(rng):
    x, kernel = random(rng, (2, 17, 3)), random(rng, (2, 3, 4))
    jax.config.update("jax_disable_jit", True)
    try:
        actual = conv(x, kernel, algorithm="autotune", workspace=100)
    finally:
        jax.config.update("jax_disable_jit", False)
    assert_close(actual, lax_conv(x, kernel))


@pytest.mark.parametrize("by_name", [False, True])
def test_autotune_measures_on_the_default_device(rng, monkeypatch, by_name):
    x, kernel = random(rng, (2, 18 + by_name, 3)), random(rng, (2, 3, 4))
    device, race, used = jax.devices("cpu")[0 if by_name else 2], autotune._race, []
    monkeypatch.setattr(autotune, "_race", lambda *args: used.append(args[-1]) or race(*args))
    with jax.default_device("cpu" if by_name else device):
        y = conv(x, kernel, algorithm="autotune")
    assert used == [device]
    assert y.devices() == {device}
    assert_close(y, lax_conv(x, kernel))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(("setting", "second"), [(jax.debug_nans, -1), (jax.debug_infs, 1)])
def test_invalid_values_are_traced_to_the_pass(setting, second, jit):
    x, kernel = jnp.array([[jnp.inf], [second * jnp.inf]]), jnp.ones((2, 1, 1))
    with setting(True), jax.disable_jit(not jit):
        with pytest.raises(FloatingPointError, match="jaxconv"):
            conv(x, kernel)
        assert conv(kernel[0], kernel[:1]) == 1


def test_taylor_series(rng, operands):
    series = [[random(rng, a.shape) for _ in range(3)] for a in operands]

    def by_patches(x, kernel):
        return jaxconv.im2col(x, (3,)) @ kernel.reshape(12, 5)

    expected = jet.jet(lax_conv, operands, series)
    for f in (conv, by_patches, jaxconv.swap(lax_conv)):
        assert_close(jet.jet(f, operands, series), expected)


def test_checkify_sees_a_nan_at_the_next_operation(operands):
    checked = checkify.checkify(lambda *a: conv(*a) * 2, checkify.nan_checks)
    assert checked(*operands)[0].get() is None
    assert "nan" in checked(np.full_like(operands[0], np.inf), operands[1])[0].get()


@on_cpu  # On a GPU, JAX counts them only once a program is compiled.
def test_xla_reports_the_flops_of_lax():
    def flops(f):
        return (
            jax.jit(f).lower(shaped(8, 64, 64, 32), shaped(3, 3, 32, 32)).cost_analysis()["flops"]
        )

    assert flops(P(conv, algorithm="xla")) == flops(lax_conv)


@pytest.mark.sample(2)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("crop", "width"), [((-1, 0, 0), 1), ((0, -2, 0), 2)])
def test_xla_does_not_merge_an_earlier_pad(rng, crop, width, platform):
    x, kernel = random(rng, (1, 6, 1, 2)), random(rng, (3, 3, 2, 2))

    def f(algorithm, x, kernel):
        x = lax.pad(x, 0.0, [(0, 0, 0), crop, (0, width - 1, 1), (0, 0, 0)])
        return conv(x, kernel, padding=1, algorithm=algorithm)

    dy = random(rng, (1, 6 + sum(crop), width, 2))
    with planned_for(platform):
        assert_close(*(with_gradients(P(f, name))(x, kernel, dy) for name in ("xla", "im2col")))
