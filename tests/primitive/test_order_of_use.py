"""Gradients do not depend on what the process has differentiated before.

JAX caches traced rules, so these tests share shapes on purpose and never clear a cache.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from tests.cases import pick
from tests.functions import COMPUTING, FUNCTIONS
from tests.helpers import assert_close, random

P = functools.partial

AROUND = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda *a: lax.scan(lambda c, _: (c + f(*a) / 2, None), 0.0, length=2)[0],
    "vmap": lambda f: lambda *a: jax.vmap(lambda s: s * f(*a))(jnp.array([0.25, 0.75])).sum(),
    "vmap over the first": lambda f: (
        lambda a, *rest: jax.vmap(lambda a: f(a, *rest))(jnp.stack([a, a])).mean()
    ),
    "vmap over the last": lambda f: (
        lambda *a: jax.vmap(lambda last: f(*a[:-1], last))(jnp.stack([a[-1]] * 2)).mean()
    ),
}


def test_every_public_function_takes_part():
    differentiable = COMPUTING - {"quantized_conv"}
    assert {name.split(".")[0] for name in FUNCTIONS} == differentiable


def by_differences(loss, operands):
    """Each operand's gradient, from values alone."""
    loss = jax.jit(loss)

    def slope(i, index):
        step = np.zeros_like(operands[i])
        step[index] = 1e-5
        up, down = (loss(*operands[:i], operands[i] + s, *operands[i + 1 :]) for s in (step, -step))
        return (float(up) - float(down)) / 2e-5

    return [
        np.reshape([slope(i, index) for index in np.ndindex(a.shape)], a.shape)
        for i, a in enumerate(operands)
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("name", FUNCTIONS)
def test_random_sequences_of_transformations(x64, name):
    rng, (f, shapes) = np.random.default_rng([*name.encode()]), FUNCTIONS[name]
    operands = [random(rng, shape, "float64") for shape in shapes]

    def loss(*arrays):
        return jnp.sin(f(*arrays)).sum()

    expected = by_differences(loss, operands)
    patterns = [(0,), (1,), tuple(range(len(shapes)))]
    for turn in range(7):
        # Every pattern comes back after the others, and then as chance has it.
        wanted = patterns[turn % 3] if turn < 5 else pick(rng, patterns)
        wrapped = loss
        for _ in range(rng.integers(1, 3)):
            wrapped = AROUND[pick(rng, list(AROUND))](wrapped)
        grad = jax.grad(wrapped, wanted)
        actual = (jax.jit(grad) if rng.random() < 0.8 else grad)(*map(jnp.asarray, operands))
        assert_close(actual, [expected[i] for i in wanted], 1e-7, dtype="float64")


@pytest.mark.parametrize("around", ["jit", "scan", "vmap", "checkpoint"])
def test_the_kernel_then_the_input_then_the_kernel(around):
    x, w = jnp.ones((1, 5, 1)), jnp.ones((2, 1, 1))

    def loss(x, w):
        return jaxconv.conv(x, w).sum()

    jax.grad(loss, 1)(x, w)
    np.testing.assert_array_equal(jax.grad(loss, 0)(x, w).ravel(), [1, 2, 2, 2, 1])
    np.testing.assert_array_equal(jax.grad(AROUND[around](loss), 1)(x, w).ravel(), [4, 4])


def test_two_layers_of_one_shape():
    x, w = jnp.arange(6.0).reshape(6, 1), jnp.ones((3, 1, 1))
    layer = P(jaxconv.conv, padding="SAME")

    def loss(w, k):
        return layer(layer(x, w), k).sum()

    np.testing.assert_array_equal(jax.grad(loss)(w, w / 2).ravel(), [13, 20, 22])
    both = jax.grad(loss, (0, 1))(w, w / 2)
    np.testing.assert_array_equal(np.ravel(both), [13, 20, 22, 31, 40, 39])
    tied = jax.grad(lambda w: loss(w, w / 2))(w)
    np.testing.assert_array_equal(tied.ravel(), [28.5, 40, 41.5])


def test_a_first_step_before_scan(rng):
    x, w = random(rng, (7, 2)), random(rng, (2, 2, 2))

    def loss(layer, w):
        return lax.scan(lambda h, _: (layer(h, w), None), layer(x, w), length=2)[0].sum()

    def by_hand(h, w):
        return jnp.pad(h[:-1], [(1, 0), (0, 0)]) @ w[0] + h @ w[1]

    ours = P(jaxconv.conv, padding="CAUSAL")
    assert_close(jax.grad(P(loss, ours))(w), jax.grad(P(loss, by_hand))(w))
