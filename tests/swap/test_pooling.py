"""`swap` reaches lax's pooling, from inside and from outside `grad`."""

import functools
import re
from unittest import mock

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import lax

from jaxconv import swap
from jaxconv._swap import report
from tests.helpers import assert_close, cpu_mesh, on_cpu, planned_for, random, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(flax|equinox|haiku|keras)")

P = functools.partial
WINDOW, STRIDE = (3, 2), (2, 1)
POOLS = {
    "flax": lambda x: nn.avg_pool(
        nn.max_pool(x, WINDOW, STRIDE, "SAME"), (2, 2), padding="SAME", count_include_pad=False
    ),
    "equinox": lambda x: jax.vmap(eqx.nn.AvgPool2d(2))(
        jax.vmap(eqx.nn.MaxPool2d(WINDOW, STRIDE, 1, use_ceil=True))(x)
    ),
    "haiku": lambda x: hk.avg_pool(
        hk.max_pool(x, (*WINDOW, 1), (*STRIDE, 1), "SAME"), (2, 2, 1), (1, 1, 1), "SAME"
    ),
    "keras": lambda x: keras.layers.AveragePooling2D(2, padding="same")(
        keras.layers.MaxPooling2D(WINDOW, STRIDE, "same")(x)
    ),
    "idle axes, under jit": jax.jit(
        lambda x: lax.reduce_window(
            lax.reduce_window(x, -np.inf, lax.max, (2, 1, 3, 1), (1, 1, 2, 1), "SAME"),
            0.0,
            lax.add,
            (1, 2, 1, 1),
            (1, 1, 1, 1),
            "VALID",
            window_dilation=(1, 2, 1, 1),
        )
    ),
}


def scatters(f, x):
    text = jax.jit(f).trace(x).lower(lowering_platforms=("cpu",)).as_text()
    return "stablehlo.select_and_scatter" in text


@on_cpu
@pytest.mark.sweep
@pytest.mark.parametrize("name", POOLS)
def test_the_same_gradient_with_no_scatter(rng, name):
    def loss(x):
        return jnp.sin(POOLS[name](x)).sum()

    x, plain = np.round(2 * random(rng, (2, 7, 6, 9))), jax.value_and_grad(loss)
    assert scatters(plain, x)
    for swapped in (jax.value_and_grad(swap(loss)), swap(plain)):
        assert_close(jax.jit(swapped)(x), jax.jit(plain)(x))
        assert not scatters(swapped, x)
    assert {layer.pooling for layer in swap(loss).explain(x).layers} == {"max pool", "sum pool"}


@on_cpu
def test_what_is_left_is_listed_and_runs_as_before(rng):
    def f(x):
        dilated = lax.reduce_window(x, 0.0, lax.add, (2,), (1,), [(0, 0)], base_dilation=(2,))
        none = lax.reduce_window(x, -np.inf, lax.max, (9,), (1,), "VALID")
        return dilated, none, lax.reduce_window(x.astype(int), 0, lax.add, (2,), (1,), "SAME")

    x = random(rng, (5,))
    assert_close(swap(f)(x), f(x))
    report = repr(swap(f).explain(x))
    assert "sum pool: left to XLA: its input is dilated" in report
    assert report.count("left to XLA") == 3


@on_cpu
@pytest.mark.parametrize("spec", [jax.P("d"), jax.P(None, None, None, "d")])
def test_shardings_are_kept(rng, spec):
    pool, x = P(nn.avg_pool, window_shape=WINDOW), random(rng, (4, 7, 6, 8))
    with jax.set_mesh(cpu_mesh({"d": 4})):
        x = jax.device_put(x, spec)
        y, expected = jax.jit(swap(pool))(x), jax.jit(pool)(x)
    assert jax.typeof(y) == jax.typeof(expected)
    assert_close(y, expected)


def window_operations(f, x, platform):
    """The pools of a program, each with its windows and its types."""
    text = jax.jit(f).trace(x).lower(lowering_platforms=(platform,)).as_text()
    assert "while" not in text
    found = r'"stablehlo.(reduce_window|select_and_scatter)"\(.*?\) <(.*?)>.*?}\) : (.*?)\n'
    return sorted(re.findall(found, text, re.DOTALL))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("op", [lax.max, lax.add])
@pytest.mark.parametrize("window", [(1, 3, 2, 1), (1, 1, 20, 90), (1, 20, 1, 1)])
def test_on_an_accelerator_a_pool_stays_that_of_lax(rng, platform, op, window):
    def pool(x):
        return lax.reduce_window(x, -np.inf if op is lax.max else 0.0, op, window, window, "SAME")

    def step(pool, x):
        y, pull_back = jax.vjp(pool, x)
        return y, pull_back(y), jax.jvp(pool, (x,), (x,))

    x, plain = np.round(random(rng, (2, 21, 20, 90))), P(step, pool)
    x[0, :3] = np.nan
    for swapped in (P(step, swap(pool)), swap(plain)):
        found = window_operations(swapped, x, platform)
        assert found and set(found) == set(window_operations(plain, x, platform))
        with planned_for("gpu"):
            actual = jax.jit(P(swapped))(x)
        jax.tree.map(np.testing.assert_array_equal, actual, jax.jit(plain)(x))


@pytest.mark.parametrize("op", [lax.max, lax.add])
def test_a_dilated_pool_has_a_gradient_on_an_accelerator_too(rng, op):
    def pool(x):
        initial = -np.inf if op is lax.max else 0.0
        return lax.reduce_window(x, initial, op, (3,), (2,), [(1, -1)], window_dilation=(2,))

    x, dy = random(rng, (14,)), random(rng, (5,))
    with planned_for("gpu"):
        actual = with_gradients(swap(pool))(x, dy)
    assert_close(actual, with_gradients(swap(pool))(x, dy))


def test_explain_says_that_an_accelerator_keeps_its_pools(monkeypatch):
    monkeypatch.setattr(report, "default_device", lambda: mock.Mock(platform="gpu"))
    (layer,) = swap(P(nn.max_pool, window_shape=WINDOW)).explain(jnp.ones((2, 7, 6, 9))).layers
    assert "accelerator" in layer.left_because
