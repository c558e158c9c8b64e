"""`swap` keeps results and gradients, and leaves no convolution to XLA."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxconv import swap
from jaxconv.compat.lax import conv_general_dilated
from tests.helpers import assert_close, cpu_mesh, random, shaped

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(flax|equinox)")


def assert_same_without_xla(plain, swapped, *args):
    assert "stablehlo.convolution" in jax.jit(plain).lower(*args).as_text()
    compiled = jax.jit(swapped).lower(*args).compile()
    assert " convolution(" not in compiled.as_text()
    # One scale for all leaves: some gradients, such as a bias's before a batch norm, are zero.
    flat = [
        jnp.concatenate([a.ravel() for a in jax.tree.leaves(r)])
        for r in (compiled(*args), jax.jit(plain)(*args))
    ]
    assert_close(*flat)


def layer(x, w):
    return jnp.tanh(lax.conv(x, w, (1,), "SAME"))


@jax.custom_vjp
def with_custom_vjp(x, w):
    return layer(x, w)


with_custom_vjp.defvjp(lambda x, w: (layer(x, w), w), lambda w, g: (7 * layer(g, w), None))


@jax.custom_jvp
def with_custom_jvp(x, w):
    return layer(x, w)


with_custom_jvp.defjvp(lambda p, t: (layer(*p), 7 * lax.conv(t[0], p[1], (1,), "SAME")))

NESTED = {
    "jit": jax.jit(jax.jit(layer)),
    "scan": lambda x, w: lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x[0, 0, 0] > 0, layer, lambda x, w: layer(-x, w), x, w),
    "checkpoint": jax.checkpoint(layer),
    "custom_vjp": with_custom_vjp,
    "custom_jvp": with_custom_jvp,
    "vmap": lambda x, w: jax.vmap(layer, (None, 0))(x, jnp.stack([w, w * w])),
}


@pytest.fixture
def operands(rng):
    return random(rng, (4, 3, 7)), random(rng, (3, 3, 2)) / 2


def grads(f):
    return jax.value_and_grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1))


@pytest.mark.parametrize("name", NESTED)
def test_nested(operands, name):
    assert_same_without_xla(grads(NESTED[name]), grads(swap(NESTED[name])), *operands)


def test_while_loop_and_vmap(operands):
    def f(x, w):
        def unfinished(carry):
            return (carry[0] < 2) & (layer(x, w).max() <= 1)

        return lax.while_loop(unfinished, lambda c: (c[0] + 1, layer(c[1], w)), (0, x))[1]

    x, w = operands
    assert_same_without_xla(jax.vmap(f, (0, None)), jax.vmap(swap(f), (0, None)), x[:, None], w)


def test_around_a_gradient(rng):
    def f(x, w):
        x = lax.conv_general_dilated(x, w[:, :1], (2,), "SAME", feature_group_count=4)
        return lax.conv_general_dilated(x, w, (1,), [(2, 1)], (2,), (2,))

    assert_same_without_xla(
        grads(f), swap(grads(f)), random(rng, (2, 4, 9)), random(rng, (4, 4, 3))
    )


@pytest.mark.parametrize("manual", [False, True])
def test_on_a_mesh(operands, manual):
    specs = jax.P("data"), jax.P()
    f = jax.shard_map(layer, in_specs=specs, out_specs=specs[0]) if manual else layer
    expected = grads(layer)(*operands)
    with jax.set_mesh(cpu_mesh({"data": 4})):
        arrays = jax.device_put(operands, specs)
        compiled = jax.jit(grads(swap(f))).lower(*arrays).compile()
        assert_close(compiled(*arrays), expected)
    assert " convolution(" not in compiled.as_text()
    assert "all-gather" not in compiled.as_text()


def test_leaves_that_are_not_arrays(operands):
    def f(tree, *, repeats):
        x = tree["x"]
        for _ in range(repeats):
            x = tree["layer"](x, tree["w"])
        return {"y": x, "name": tree["name"].upper(), "nothing": None}

    tree = {"x": operands[0], "w": operands[1], "layer": layer, "name": "a"}
    result = swap(f)(tree, repeats=2)
    assert (result["name"], result["nothing"]) == ("A", None)
    assert_close(result["y"], f(tree, repeats=2)["y"])


def test_options_are_passed_on_and_checked(operands):
    blocked = swap(layer, algorithm="im2col", workspace=1)
    assert "stablehlo.while" in jax.jit(blocked).lower(*operands).as_text()
    with pytest.raises(ValueError, match="algorithm must be one of"):
        swap(layer, algorithm="fast")


def test_unreachable_convolution_is_right_and_warned_of_once(operands):
    hidden = jax.custom_batching.sequential_vmap(layer)
    swapped = swap(hidden)
    with pytest.warns(
        UserWarning, match=r"float32\[4,3,7\] and float32\[3,3,2\] at .*test_swap.py"
    ) as seen:
        results = swapped(*operands), swapped(*operands)
    assert len(seen) == 1
    assert_close(results, (layer(*operands),) * 2)


def test_symbolic_spatial_sizes_are_left_to_xla():
    x = shaped(*jax.export.symbolic_shape("2, 3, n"))
    with pytest.warns(UserWarning, match="only batch axes may be symbolic"):
        assert jax.eval_shape(swap(layer), x, shaped(3, 3, 2)).shape == x.shape


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(6, (3, 2), strides=2)(x))
        x = nn.Conv(6, (2, 3), feature_group_count=6, padding="CIRCULAR")(nn.relu(x))
        return nn.ConvTranspose(2, (4, 3), strides=(2, 2))(x)


def test_linen(rng):
    x = random(rng, (2, 7, 8, 3))
    variables = jax.jit(Linen().init)(jax.random.key(0), x)

    def step(apply):
        def loss(variables, x):
            y, statistics = apply(variables, x, mutable=["batch_stats"])
            return jnp.sin(y).sum(), statistics

        return jax.value_and_grad(loss, has_aux=True)

    assert_same_without_xla(step(Linen().apply), step(swap(Linen().apply)), variables, x)


@pytest.fixture
def nnx():
    """NNX uses JAX's internals, so its last release does not always import with JAX's."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_model(nnx):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Conv(3, 6, (3, 2), strides=2, rngs=rngs),
        nnx.BatchNorm(6, rngs=rngs),
        nnx.relu,
        nnx.ConvTranspose(6, 2, (4, 3), strides=(2, 2), rngs=rngs),
    )


def test_nnx_keeps_batch_statistics(rng, nnx):
    x, model = random(rng, (2, 7, 8, 3)), nnx.jit(lambda: nnx_model(nnx))()

    def loss(model, x):
        return jnp.sin(model(x)).sum()

    def step(loss):
        def run(model, x):
            return nnx.value_and_grad(loss)(model, x), nnx.state(model, nnx.BatchStat)

        return run

    assert_same_without_xla(step(loss), step(swap(loss)), model, x)
    other = nnx.clone(model)
    assert_close(swap(model)(x), other(x))
    assert np.any(model.layers[1].mean[...])
    assert_close(nnx.state(model, nnx.BatchStat), nnx.state(other, nnx.BatchStat))


def test_equinox(rng):
    first, second = jax.random.split(jax.random.key(0))
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, groups=2, key=first),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.ConvTranspose2d(6, 2, 3, stride=2, output_padding=1, groups=2, key=second),
        ]
    )

    def loss(model, x):
        return jnp.sin(jax.vmap(model)(x)).sum()

    plain, swapped = (
        functools.partial(eqx.filter_value_and_grad(f), model) for f in (loss, swap(loss))
    )
    assert_same_without_xla(plain, swapped, random(rng, (2, 4, 7, 8)))


HOOKS = {}, {"conv_general_dilated": conv_general_dilated}


def test_as_the_hook_of_linen(rng):
    x = random(rng, (2, 7, 8, 4))
    plain, hooked = (nn.Conv(6, (3, 2), 2, feature_group_count=2, **hook) for hook in HOOKS)
    assert_same_without_xla(plain.apply, hooked.apply, plain.init(jax.random.key(0), x), x)


def test_as_the_hook_of_nnx(rng, nnx):
    plain, hooked = (nnx.Conv(4, 6, (3, 2), 2, rngs=nnx.Rngs(0), **hook) for hook in HOOKS)
    assert_same_without_xla(lambda x: plain(x), lambda x: hooked(x), random(rng, (2, 7, 8, 4)))
