"""Under `swap`, a channels-first model keeps its images channels last between its layers."""

import functools
import re
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv._swap import interception
from jaxconv.compat import torch as F
from jaxconv.compat.image import resize
from tests.helpers import assert_close, on_cpu, random, swap

pytestmark = on_cpu

SIZE = (6, 10)  # No other array has as many elements as an image of 8 channels.


def conv(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def normalised(x, axes):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1)


def per_channel(x):
    return jnp.linspace(1.0, 2.0, x.shape[1])[:, None, None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_an_axis_in_its_rule(axis, x, scale):
    return x * scale


@functools.partial(with_an_axis_in_its_rule.defjvp, symbolic_zeros=True)
def _(axis, primals, tangents):
    assert isinstance(tangents[1], jax.custom_derivatives.SymbolicZero)
    return primals[0] * primals[1], tangents[0] - tangents[0].mean(axis, keepdims=True)


def pooled(x):
    window = ((1, 1, 3, 2), (1, 1, 1, 1), "SAME")
    return lax.reduce_window(x, -np.inf, lax.max, *window) + lax.reduce_window(
        x, 0.0, lax.add, *window
    )


def our_pools(x):
    maxima, pixels = F.max_pool2d(x, (3, 5), 1, (1, 2), return_indices=True)
    options = {"stride": 1, "padding": "SAME", "padding_mode": "reflect"}
    means = jax.vmap(lambda a: jaxconv.avg_pool(a, (2, 3), layout="channels_first", **options))(x)
    return maxima + pixels / 60 + means + F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)


def with_two_tangents(f, x):
    return jax.vmap(lambda dx: jax.jvp(f, (x,), (dx,))[1])(jnp.stack([x, jnp.sin(x)])).sum(0)


# Each keeps the shape (N, 8, *SIZE), and needs no transpose.
CARRIED = {
    "activations": lambda x: jax.nn.relu(x) + jax.nn.gelu(x) * jax.nn.softplus(x) - jax.nn.elu(x),
    "batch norm": lambda x: normalised(x, (0, 2, 3)) * per_channel(x),
    "layer norm": lambda x: normalised(x, 1),
    "group norm": lambda x: normalised(x.reshape(-1, 2, 4, *SIZE), (2, 3, 4)).reshape(x.shape),
    "instance norm": lambda x: normalised(x.reshape(-1, 8, 60), 2).reshape(x.shape),
    "vmap over channels": jax.vmap(jax.vmap(lambda a: a / (1 + jnp.abs(a).max()))),
    "gate": lambda x: jnp.concatenate([jax.nn.glu(x, 1), x[:, 1::2]], 1),
    "pools": pooled,
    "padding": lambda x: jnp.pad(x, [(0, 0), (0, 0), (2, 0), (0, 3)], "reflect")[:, :, :6, 3:],
    "zero padding": lambda x: jnp.pad(x[:, :, 1:, :8], [(0, 0), (0, 0), (0, 1), (2, 0)]),
    "repeat": lambda x: x[:, :, ::2].repeat(2, 2),
    "rule": lambda x: with_an_axis_in_its_rule(2, x, per_channel(x)[None]),
    "gather": lambda x: x[:, :, np.array([5, 0, 0, 3, 2, 1])][:, np.arange(8) * 3 % 8],
    "JAX's resize": lambda x: jax.image.resize(x[:, :, :4, :7], x.shape, "nearest"),
    "our resize": lambda x: jax.vmap(lambda a: resize(a[:5, :4], a.shape, "cubic"))(x),
    "interpolate": lambda x: F.interpolate(F.adaptive_avg_pool2d(x, (4, 7)), SIZE, mode="bilinear"),
    "our pools": our_pools,
    "16 bits": lambda x: (x > 0).astype("bfloat16").astype("float32") * x,
}
NOT_CARRIED = {
    "flat groups": lambda x: normalised(x.reshape(len(x), 2, -1), 2).reshape(x.shape),
    "shuffle": lambda x: x.reshape(-1, 2, 4, *SIZE).swapaxes(1, 2).reshape(x.shape),
    "regrouped": lambda x: x.reshape(-1, 8, 4, 15)[..., ::-1].reshape(x.shape),
    "mixed": lambda x: x.reshape(-1, 6, 8, 10).swapaxes(1, 2) + x,
    "cumsum": lambda x: jnp.cumsum(x, 3) / 4,
    "gather on two axes": lambda x: x[:, :, np.eye(6, 10, dtype=int), np.arange(10)[::-1]],
    "gather of rank 3": lambda x: x.reshape(-1, 8, 60)[..., np.arange(60).reshape(10, 6).T],
    "lookup": lambda x: jnp.array([0.5, -2.0])[(x > 0).astype(int)] * x,
    "pool across channels": lambda x: jaxconv.max_pool(x, (2, 3), stride=1, padding="SAME"),
    "pool with lanes": lambda x: with_two_tangents(lambda x: F.max_pool2d(x, 3, 1, 1), x),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "einsum": lambda x: jnp.einsum("nchw,nkhw,nkij->ncij", x, x, x) / 99,
    "mask": lambda x: jnp.where(np.arange(x.size).reshape(x.shape) % 7 > 2, x, 0),
    "flip": lambda x: x[:, ::-1, ::-1],
}
STEPS = CARRIED | NOT_CARRIED


def model(*steps):
    def f(x, w):
        x = conv(x, w)
        for step in steps:
            x = conv(step(x), w) + x
        return jnp.sin(x).mean((0, 2, 3)) @ np.arange(8.0)

    return f


@pytest.fixture
def operands(rng):
    return random(rng, (3, 8, *SIZE)), random(rng, (8, 8, 2, 3)) / 9


def transposed_images(f, *args):
    """How often the program moves the channels of an array that is at least half an image."""
    text = jax.jit(f).lower(*args).compiler_ir("hlo").as_hlo_text()
    found = re.findall(r"f32\[([\d,]+)\]\S* transpose\(.*dimensions=\{([\d,]+)\}", text)
    moves = [[np.int64(each.split(",")) for each in pair] for pair in found]
    large = [axes for shape, axes in moves if shape.prod() >= 720 and 6 in shape and 10 in shape]
    return sum(axes[-1] != len(axes) - 1 for axes in large)


def gradients(f):
    return jax.value_and_grad(f, (0, 1))


@pytest.mark.by_version
@pytest.mark.sample(6)
@pytest.mark.parametrize("name", CARRIED)
def test_only_the_input_is_transposed(operands, name):
    f = model(CARRIED[name], CARRIED[name])
    assert transposed_images(jax.grad(swap(f), 1), *operands) == 1
    assert_close(jax.jit(gradients(swap(f)))(*operands), jax.jit(gradients(f))(*operands), 1e-4)


def in_scan(f):
    return lambda x, w: lax.scan(lambda _, x: (None, f(x, w)), None, x[None])[1][0]


AROUND = {
    "inside grad": lambda f: swap(gradients(f)),
    "jit": lambda f: gradients(swap(jax.jit(f))),
    "checkpoint": lambda f: gradients(swap(jax.checkpoint(f))),
    "scan": lambda f: gradients(swap(in_scan(f))),
    "vmap": lambda f: gradients(lambda x, w: jax.vmap(swap(f), (0, None))(x[None], w)[0]),
}


@pytest.mark.by_version
@pytest.mark.sample(5)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("around", AROUND)
def test_seeded_chains_of_operations(operands, around, seed):
    rng = np.random.default_rng([seed, len(around)])
    chains = [[STEPS[name] for name in rng.choice(list(STEPS), 3)] for _ in range(2)]
    f = model(*(functools.partial(functools.reduce, lambda x, g: g(x), each) for each in chains))
    assert_close(jax.jit(AROUND[around](f))(*operands), jax.jit(gradients(f))(*operands), 1e-4)


@pytest.mark.parametrize("inner", [jax.jit, jax.checkpoint, in_scan])
def test_inner_programs(operands, inner):
    f = inner(model(CARRIED["batch norm"], CARRIED["activations"]))
    assert transposed_images(swap(f), *operands) == 1


def test_the_librarys_own_layers(operands):
    def f(x, w):
        for _ in range(3):
            x = jax.nn.relu(normalised(F.conv2d(x, w, w[:, 0, 0, 0], padding="same"), (0, 2, 3)))
        return x.mean((2, 3))

    assert transposed_images(swap(f), *operands) == 1
    assert_close(jax.jit(swap(f))(*operands), f(*operands))


@pytest.mark.by_version
def test_equinox_layers_under_vmap(operands):
    key = jax.random.key(0)
    layers = [eqx.nn.Conv2d(8, 8, (2, 3), padding="SAME", key=key), eqx.nn.GroupNorm(2, 8)]
    layers += [eqx.nn.MaxPool2d(3, 1, 1), eqx.nn.ConvTranspose2d(8, 8, 3, padding=1, key=key)]
    layers += [eqx.nn.BatchNorm(8, "batch", mode="batch"), layers[0]]
    net, state = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)

    def loss(x):
        y, _ = jax.vmap(net, (0, None), (0, None), "batch")(x, state)
        return jnp.sin(y).sum()

    assert transposed_images(jax.grad(swap(loss)), operands[0]) == 2  # The input and its gradient.
    assert_close(*(jax.jit(jax.grad(f))(operands[0]) for f in (swap(loss), loss)), 1e-4)


@pytest.mark.parametrize("axes", [(2,), (2, 3), (0, 2, 3), (1,)])
def test_a_kernel_that_is_reversed_along_other_axes(operands, axes):
    def f(x, w):
        return conv(lax.rev(x, (2,)), lax.rev(w.swapaxes(0, 1), axes).swapaxes(0, 1))

    assert_close(jax.jit(swap(f))(*operands), f(*operands))


def test_an_accelerator_gets_the_layers_as_they_were_written(operands, monkeypatch):
    monkeypatch.setattr(interception, "default_device", lambda: mock.Mock(platform="gpu"))
    assert transposed_images(swap(model(CARRIED["batch norm"])), *operands) == 2
