"""`swap` reaches lax's pooling, from inside and from outside `grad`."""

import functools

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
from tests.helpers import assert_close, cpu_mesh, on_cpu, random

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
