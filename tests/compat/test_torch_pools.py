"""The adaptive pools, pool indices and unpooling, against PyTorch and against loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv.compat import torch as F
from tests.cases import pick
from tests.helpers import assert_close, cpu_mesh, planned_for, random, with_gradients

P = functools.partial


def assert_as_in_torch(rng, call, x):
    """`call(functional, x)` returns values, and then any indices."""
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(x, requires_grad=True)
    y, *indices = call(torch.nn.functional, tensor)
    dy = random(rng, y.shape)
    expected = y.detach(), *torch.autograd.grad(y, tensor, torch.tensor(dy)), *indices
    actual = *with_gradients(lambda x: call(F, x)[0])(x, dy), *call(F, x)[1:]
    assert_close(actual, [t.numpy() for t in expected])


def with_ties(rng, rank):
    return np.round(2 * random(rng, (*pick(rng, [(), (2,)]), 3, *rng.integers(7, 13, rank))))


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(15))
def test_adaptive_pools(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    x, keep = with_ties(rng, rank), [None] * (rank > 1)
    sizes = tuple(pick(rng, [1, 2, 3, 5, 6, 15, *keep]) for _ in range(rank))
    out = pick(rng, [sizes, sizes, sizes, 1, 4])
    assert_as_in_torch(rng, lambda f, x: [getattr(f, f"adaptive_avg_pool{rank}d")(x, out)], x)
    assert_as_in_torch(rng, lambda f, x: getattr(f, f"adaptive_max_pool{rank}d")(x, out, True), x)


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(12))
def test_indices_and_unpooling(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    x, kernel = with_ties(rng, rank), tuple(map(int, rng.integers(2, 5, rank)))
    stride, padding = pick(rng, [None, 1, 2, 3]), pick(rng, [0, 1])
    rest = pick(rng, [1, 2]), seed % 2 == 0, True

    def pool(f, x, *rest):
        return getattr(f, f"max_pool{rank}d")(x, kernel, *rest)

    def there_and_back(f, x):
        pooled = pool(f, x, None, padding, 1, False, True)
        return [getattr(f, f"max_unpool{rank}d")(*pooled, kernel, None, padding, x.shape[-rank:])]

    assert_as_in_torch(rng, lambda f, x: pool(f, x, stride, padding, *rest), x)
    assert_as_in_torch(rng, there_and_back, x)


@pytest.mark.sample(1)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("out", [(3, 7), (40, 100)])
def test_adaptive_pools_against_a_loop(rng, strict, platform, out):
    x = random(rng, (2, 130, 61))
    x[0, 50, 20] = np.nan
    means, maxima, indices = np.zeros((3, 2, *out))
    for c, i, j in np.ndindex(means.shape):
        box = (slice(k * n // m, -(-(k + 1) * n // m)) for k, n, m in zip((i, j), (130, 61), out))
        pixels = np.arange(130 * 61).reshape(130, 61)[tuple(box)].ravel()
        values = x[c].ravel()[pixels]
        means[c, i, j], maxima[c, i, j] = values.mean(dtype=float), values.max()
        indices[c, i, j] = pixels[values.argmax()]
    with planned_for(platform):
        f = jax.jit(lambda x: (F.adaptive_avg_pool2d(x, out), *F.adaptive_max_pool2d(x, out, True)))
        for actual, expected in zip(f(x), (means, maxima, indices)):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_unpooling_keeps_the_last_of_the_values_that_share_an_index(rng, strict):
    values, indices = random(rng, (3, 40)), rng.integers(0, 80, (3, 40), "int32")
    dy, expected, gradient = random(rng, (3, 80)), np.zeros((3, 80)), np.zeros((3, 40))
    for c, i in np.ndindex(values.shape):
        expected[c, indices[c, i]] = values[c, i]
        gradient[c, i] = dy[c, indices[c, i]] * (indices[c, i] not in indices[c, i + 1 :])
    actual = with_gradients(lambda v: F.max_unpool1d(v, indices, 2))(values, dy)
    assert_close(actual, (expected, gradient))


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_outside_its_plane_gives_no_number(index):
    values, indices = jnp.ones((2, 2)), jnp.array([[0, index], [1, 2]])
    with pytest.raises(ValueError, match="indices must be from 0 to 3"):
        F.max_unpool1d(values, indices, 2)
    traced = jax.jit(P(F.max_unpool1d, kernel_size=2))(values, indices)
    np.testing.assert_array_equal(traced, [[np.nan] * 4, [0, 1, 1, 0]])


def test_empty_batches_and_results():
    x = np.ones((0, 2, 5, 6), "float32")
    assert F.max_unpool2d(*F.adaptive_max_pool2d(x, (2, 4), True), 2).shape == (0, 2, 4, 8)
    assert F.adaptive_avg_pool2d(x, (2, 4)).shape == (0, 2, 2, 4)
    assert F.adaptive_avg_pool1d(np.ones((2, 5)), 0).shape == (2, 0)


X = np.ones((1, 2, 5, 4), np.float32)
ERRORS = {
    "output_size must be from 0": P(F.adaptive_avg_pool2d, X, -1),
    "one entry per spatial axis": P(F.adaptive_max_pool2d, X, (1, 2, 3)),
    "must have 2 or 3 axes": P(F.adaptive_avg_pool1d, X, 2),
    "indices must be integers": P(F.max_unpool2d, X, X, 2),
    "of the input's shape": P(F.max_unpool2d, X, np.int32(X[0]), 2),
    "by less than the stride": P(F.max_unpool2d, X, np.int32(X), 2, output_size=(12, 8)),
    "must have from 1 to": P(F.max_unpool2d, X, np.int32(X), 10**5),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


def test_an_adaptive_maximum_of_an_image_that_is_split_by_rows(rng):
    f = jax.jit(lambda x: F.adaptive_max_pool2d(x, (4, 8), return_indices=True))
    expected = f(x := random(rng, (2, 3, 10, 12)))
    with jax.set_mesh(cpu_mesh({"a": 2})):
        assert_close(f(jax.device_put(x, jax.P(None, None, "a"))), expected)
