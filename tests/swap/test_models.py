"""Models of other libraries end up the same with and without `swap`."""

import functools
import inspect

import equinox as eqx
import flax
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest

from jaxconv.compat.lax import conv_general_dilated
from tests.helpers import assert_close, has_xla_convolution, random, swap
from tests.swap.test_swap import assert_same_without_xla

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(flax|equinox|haiku|keras)")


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


def nnx_model(nnx):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Conv(3, 6, (3, 2), strides=2, rngs=rngs),
        nnx.BatchNorm(6, rngs=rngs),
        nnx.relu,
        nnx.ConvTranspose(6, 2, (4, 3), strides=(2, 2), rngs=rngs),
    )


@pytest.mark.sweep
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


@pytest.mark.sweep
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


def train(loss_and_grads, params, state, batches):
    """A few steps of `loss_and_grads(params, state, batch) -> ((loss, state), grads)`."""
    optimizer = optax.sgd(0.01, momentum=0.9)

    @jax.jit
    def step(params, moments, state, batch):
        (_, state), grads = loss_and_grads(params, state, batch)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), moments, state

    moments = optimizer.init(params)
    for batch in batches:
        params, moments, state = step(params, moments, state, batch)
    return params, state


def assert_trains_alike(loss, params, state, batches):
    plain, swapped = (jax.value_and_grad(f, has_aux=True) for f in (loss, swap(loss)))
    assert has_xla_convolution(plain, params, state, batches[0])
    assert not has_xla_convolution(swapped, params, state, batches[0])
    assert_same_state(*(train(f, params, state, batches) for f in (swapped, plain)))


def assert_same_state(actual, expected):
    """Floats are of order 1, or biases before a batch norm, whose gradient is rounding noise."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert a.dtype == e.dtype
        if jnp.issubdtype(e.dtype, jnp.floating):
            np.testing.assert_allclose(a, e, rtol=1e-5, atol=1e-5)
        else:
            assert (a == e).all()


@pytest.fixture
def batches(rng):
    return random(rng, (3, 2, 7, 8, 3))


@pytest.mark.sweep
def test_linen_trains_alike(batches):
    model = nn.Sequential([Linen(), nn.Dropout(0.5, deterministic=False)])
    variables = jax.jit(model.init)(jax.random.key(0), batches[0])

    def loss(params, state, x):
        key, next_key = jax.random.split(state[1])
        y, stats = model.apply(
            {"params": params, **state[0]}, x, rngs={"dropout": key}, mutable=["batch_stats"]
        )
        return jnp.sin(y).mean(), (stats, next_key)

    params = variables.pop("params")
    assert_trains_alike(loss, params, (variables, jax.random.key(1)), batches)


def test_a_swapped_method_of_a_linen_module(batches):
    class Swapped(nn.Module):
        @swap
        @nn.compact
        def __call__(self, x):
            return nn.Conv(2, (3, 2), name="layer")(x)

    variables = Swapped().init(jax.random.key(0), batches[0])
    plain = functools.partial(nn.Conv(2, (3, 2)).apply, {"params": variables["params"]["layer"]})
    assert_same_without_xla(plain, functools.partial(Swapped().apply, variables), batches[0])


@pytest.mark.sweep
def test_haiku_trains_alike(batches):
    @hk.transform_with_state
    def model(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(6, (3, 2), 2)(x), is_training=True)
        x = hk.dropout(hk.next_rng_key(), 0.5, hk.DepthwiseConv2D(2, (2, 3))(x))
        return hk.Conv2DTranspose(2, (4, 3), 2)(x)

    def loss(params, state, x):
        key, next_key = jax.random.split(state[1])
        y, statistics = model.apply(params, state[0], key, x)
        return jnp.sin(y).mean(), (statistics, next_key)

    params, statistics = jax.jit(model.init)(jax.random.key(0), batches[0])
    assert_trains_alike(loss, params, (statistics, jax.random.key(1)), batches)


@pytest.mark.sweep
def test_keras_trains_alike(batches):
    layers = [keras.layers.SeparableConv2D(6, (3, 2), 2), keras.layers.BatchNormalization()]
    layers += [keras.layers.Dropout(0.5), keras.layers.Conv2DTranspose(2, (4, 3), 2)]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(batches.shape[2:]), *layers])

    def loss(params, state, x):
        y, state = model.stateless_call(params, state, x, training=True)
        return jnp.sin(y).mean(), state

    variables = model.trainable_variables, model.non_trainable_variables
    assert_trains_alike(loss, *([v.value for v in each] for each in variables), batches)


@pytest.mark.sweep
def test_a_swapped_equinox_model_trains_as_the_model(batches):
    conv = eqx.nn.Conv2d(2, 4, (3, 2), key=jax.random.key(0))
    model = eqx.nn.Sequential([conv, eqx.nn.Lambda(jnp.tanh)])

    def trained(model):
        params, static = eqx.partition(model, eqx.is_array)

        def loss(model, x):
            return jnp.sin(model(x[..., 0])).mean(), None

        def step(params, _, x):
            return eqx.filter_value_and_grad(loss, has_aux=True)(eqx.combine(params, static), x)

        return jax.tree.leaves(train(step, params, None, batches))

    expected = trained(model)
    assert np.any(expected[0] != conv.weight)
    assert_close(trained(swap(model)), expected)
    assert_close(trained(swap(model.__call__)), expected)
    x = batches[0, ..., 0]
    assert_same_without_xla(lambda x: model(x), swap(model), x)
    assert_close(eqx.filter_jit(swap(model))(x), model(x))


@functools.cache
def tangled_class(nnx):
    """Reaches a Dropout, an Rngs, a BatchNorm and a Param by two paths each."""

    class Counter(nnx.Variable):
        def set_value(self, value, **options):
            super().set_value(value + 1, **options)

    class Tangled(nnx.Module):
        def __init__(self):
            self.rngs = self.same_rngs = rngs = nnx.Rngs(0)
            self.first, self.second = (nnx.Conv(3, 3, (3, 2), rngs=rngs) for _ in range(2))
            self.second.kernel = self.first.kernel
            self.norm = self.same_norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
            self.drop = self.same_drop = nnx.Dropout(0.3, rngs=rngs)
            self.calls = Counter(jnp.zeros(()))

        def __call__(self, x):
            x = self.drop(self.norm(self.first(x))) + self.rngs.normal(x.shape)
            x = self.same_drop(self.same_norm(self.second(x))) + self.same_rngs.normal(x.shape)
            self.calls.set_value(self.calls.get_value())
            return x

        def loss(self, x):
            return jnp.sin(self(x)).mean()

    return Tangled


NNX_LOSSES = {
    "function": lambda model, x: swap(lambda model, x: model.loss(x))(model, x),
    "keyword": lambda model, x: swap(lambda x, model: model.loss(x))(x, model=model),
    "model": lambda model, x: jnp.sin(swap(model)(x)).mean(),
    "method": lambda model, x: swap(model.loss)(x),
    "partial": lambda model, x: swap(functools.partial(type(model).loss, model))(x),
    "two arguments": lambda model, x: swap(lambda a, b, x: b[0].loss(x))(model.norm, [model], x),
    "around nnx.jit": lambda model, x: swap(flax.nnx.jit(type(model).loss))(model, x),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", NNX_LOSSES)
def test_shared_and_tied_nnx_state_trains_alike(nnx, batches, name):
    def trained(loss):
        model = tangled_class(nnx)()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(loss)(model, x))

        text = step.lower(model, optimizer, batches[0]).as_text()
        for x in batches:
            step(model, optimizer, x)
        loss(model, batches[0])
        assert model.second.kernel is model.first.kernel
        assert model.calls[...] == 4
        return nnx.to_pure_dict(nnx.state(model)), "stablehlo.convolution" in text

    (actual, by_xla), (expected, _) = trained(NNX_LOSSES[name]), trained(lambda m, x: m.loss(x))
    assert_same_state(actual, expected)
    assert not by_xla


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_nnx_keeps_new_and_replaced_attributes(nnx, batches):
    model = nnx.Conv(3, 2, (3, 2), rngs=nnx.Rngs(0))
    model.total = nnx.data(jnp.zeros(()))

    def sow(model, x):
        model.sow(nnx.Intermediate, "seen", model(x))
        return model

    def count(model):
        model.total += 1

    def replace(model):
        model.bias = nnx.Param(jnp.ones(2))

    for _ in range(2):
        assert swap(sow)(model, batches[0]) is model
        swap(count)(model)
    assert_close(model.seen.get_value(), (model(batches[0]),) * 2)
    assert model.total == 2
    swap(replace)(model)
    np.testing.assert_array_equal(model.bias[...], 1)


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_other_kinds_of_nnx_variable(nnx, batches, kind):
    with nnx.var_defaults(**{kind: True}):
        norm, other = (nnx.BatchNorm(3, rngs=nnx.Rngs(0)) for _ in range(2))
    assert_close(swap(norm)(batches[0]), other(batches[0]))
    assert_close(norm.mean[...], other.mean[...])


def test_nnx_objects_from_outside_a_transformation_may_be_read(nnx, batches):
    x, teacher = batches[0], nnx.Conv(3, 3, (3, 2), rngs=nnx.Rngs(1))
    assert_same_without_xla(lambda x: teacher(x), swap(teacher), x)

    def loss(student, x):
        return swap(nnx.Sequential(teacher, student))(x).sum()

    student, other = tangled_class(nnx)(), tangled_class(nnx)()
    assert_close(nnx.jit(loss)(student, x), other(teacher(x)).sum())
    assert_close(student.norm.mean[...], other.norm.mean[...])
    with pytest.raises(flax.errors.TraceContextError):
        jax.jit(swap(student))(x)


@pytest.mark.sweep
def test_a_swapped_nnx_model_as_an_argument(nnx, batches):
    model, other = tangled_class(nnx)(), tangled_class(nnx)()
    swapped = swap(model)
    assert repr(swapped.explain(batches[0])).count("forward") == 2
    for x in batches:
        assert_close(nnx.jit(lambda f, x: f(x))(swapped, x), other(x))
    assert_same_state(*(nnx.to_pure_dict(nnx.state(m)) for m in (model, other)))


def test_explain_names_the_users_line_and_the_layer(batches):
    variables = jax.eval_shape(Linen().init, jax.random.key(0), batches[0])
    report = swap(Linen().apply).explain(variables, batches[0], mutable=True)
    rows = [line.split()[:2] for line in repr(report).splitlines()[1:]]
    assert [scope for _, scope in rows] == ["Linen/Conv_0", "Linen/Conv_1", "Linen/ConvTranspose_0"]
    first = inspect.getsourcelines(Linen)[1] + 3
    assert [line for line, _ in rows] == [f"test_models.py:{first + i}" for i in range(3)]


HOOKS = {}, {"conv_general_dilated": functools.partial(conv_general_dilated, algorithm="im2col")}


def test_as_the_hook_of_linen(rng):
    x = random(rng, (2, 7, 8, 4))
    plain, hooked = (nn.Conv(6, (3, 2), 2, feature_group_count=2, **hook) for hook in HOOKS)
    assert_same_without_xla(plain.apply, hooked.apply, plain.init(jax.random.key(0), x), x)


def test_as_the_hook_of_nnx(rng, nnx):
    plain, hooked = (nnx.Conv(4, 6, (3, 2), 2, rngs=nnx.Rngs(0), **hook) for hook in HOOKS)
    assert_same_without_xla(lambda x: plain(x), lambda x: hooked(x), random(rng, (2, 7, 8, 4)))
