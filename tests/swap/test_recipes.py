"""Each library's usual loop, with and without the one line that the docs give for it.

A loop trains, evaluates, saves, and loads the file into a plain model.
"""

import contextlib
import copy
import functools
import pickle

import equinox as eqx
import flax
import flax.linen as nn
import haiku as hk
import jax
import keras
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

from benchmarks.contenders import installed
from tests.helpers import assert_close, random, swap
from tests.swap.test_models import assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(flax|equinox|haiku|keras)")

SGD = optax.sgd(0.05, momentum=0.9)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def linen_loop(one_line, batches, path):
    class CNN(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 2))(x))
            x = nn.max_pool(nn.relu(nn.Dropout(0.2, deterministic=not train)(x)), (2, 2), (2, 2))
            return nn.Dense(3)(x.reshape(len(x), -1))

    class State(TrainState):
        batch_stats: dict

    model = one_line(CNN())
    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), batches[0][0], False)
    state = State.create(apply_fn=model.apply, tx=SGD, **variables)

    @jax.jit
    def step(state, x, labels):
        def loss(params):
            options = {"rngs": jax.random.key(state.step), "mutable": ["batch_stats"]}
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, updates = state.apply_fn(variables, x, train=True, **options)
            return cross_entropy(logits, labels), updates

        grads, updates = jax.grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **updates)

    for x, labels in batches:
        state = step(state, x, labels)
    trained = {"params": state.params, "batch_stats": state.batch_stats}
    path.write_bytes(flax.serialization.to_bytes(trained))
    loaded = flax.serialization.from_bytes(variables, path.read_bytes())
    return loaded, model.apply(trained, x, False), CNN().apply(loaded, x, False)


def nnx_loop(one_line, batches, path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class CNN(nnx.Module):
        def __init__(self, rngs):
            self.conv, self.norm = nnx.Conv(2, 4, (3, 2), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.dropout, self.head = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(48, 3, rngs=rngs)

        def __call__(self, x):
            x = nnx.max_pool(nnx.relu(self.dropout(self.norm(self.conv(x)))), (2, 2), (2, 2))
            return self.head(x.reshape(len(x), -1))

    model = one_line(CNN(nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, labels):
        optimizer.update(model, nnx.grad(lambda model: cross_entropy(model(x), labels))(model))

    model.train()
    for x, labels in batches:
        step(model, optimizer, x, labels)
    model.eval()
    path.write_bytes(pickle.dumps(nnx.to_pure_dict(nnx.state(model))))
    plain = CNN(nnx.Rngs(1))
    nnx.update(plain, pickle.loads(path.read_bytes()))
    plain.eval()
    return nnx.to_pure_dict(nnx.state(plain)), model(x), plain(x)


class EquinoxCNN(eqx.Module):
    body: eqx.nn.Sequential
    head: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        layers = [
            eqx.nn.Conv2d(7, 4, (3, 2), key=first),
            eqx.nn.BatchNorm(4, "batch", mode="batch"),
        ]
        self.body = eqx.nn.Sequential([*layers, eqx.nn.Dropout(0.2), eqx.nn.Lambda(jax.nn.relu)])
        self.head = eqx.nn.Linear(24, 3, key=second)

    def __call__(self, x, state, key):
        x, state = self.body(x, state, key=key)
        return self.head(x.ravel()), state


def equinox_loop(one_line, batches, path, around_loss=lambda f: f):
    def predict(model, state, x):
        keys = jax.random.split(jax.random.key(2), len(x))
        return jax.vmap(model, (0, None, 0), (0, None), "batch")(x, state, keys)

    @around_loss
    def loss(model, state, x, labels):
        logits, state = predict(model, state, x)
        return cross_entropy(logits, labels), state

    model, state = eqx.nn.make_with_state(EquinoxCNN)(jax.random.key(0))
    model = one_line(model)
    moments = SGD.init(eqx.filter(model, eqx.is_inexact_array))
    gradient = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))
    for x, labels in batches:
        grads, state = gradient(model, state, x, labels)
        updates, moments = SGD.update(grads, moments, model)
        model = eqx.apply_updates(model, updates)
    eqx.tree_serialise_leaves(path, (model, state))
    fresh = eqx.nn.make_with_state(EquinoxCNN)(jax.random.key(1))
    loaded = eqx.tree_deserialise_leaves(path, fresh)
    pairs = (model, state), loaded
    outputs = [eqx.filter_jit(predict)(eqx.nn.inference_mode(m), s, x)[0] for m, s in pairs]
    return jax.tree.leaves(eqx.filter(loaded, eqx.is_array)), *outputs


def equinox_loop_by_its_loss(one_line, batches, path):
    return equinox_loop(lambda model: model, batches, path, one_line)


def haiku_loop(one_line, batches, path):
    def forward(x, train):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(4, (3, 2))(x), train)
        x = hk.dropout(hk.next_rng_key(), 0.2 * train, jax.nn.relu(hk.Conv2D(4, 2, 2)(x)))
        return hk.Linear(3)(hk.Flatten()(x))

    model, key = hk.transform_with_state(one_line(forward)), jax.random.key(0)
    params, state = jax.jit(model.init, static_argnums=2)(key, batches[0][0], True)

    @jax.jit
    def step(params, state, moments, x, labels):
        def loss(params):
            logits, after = model.apply(params, state, key, x, True)
            return cross_entropy(logits, labels), after

        grads, after = jax.grad(loss, has_aux=True)(params)
        updates, moments = SGD.update(grads, moments)
        return optax.apply_updates(params, updates), after, moments

    moments = SGD.init(params)
    for x, labels in batches:
        params, state, moments = step(params, state, moments, x, labels)
    path.write_bytes(pickle.dumps((params, state)))
    loaded, plain = pickle.loads(path.read_bytes()), hk.transform_with_state(forward)
    return (
        loaded,
        model.apply(params, state, key, x, False)[0],
        plain.apply(*loaded, key, x, False)[0],
    )


def keras_loop(one_line, batches, path):
    def build(seed):
        keras.utils.set_random_seed(seed)
        layers = [keras.layers.Conv2D(4, (3, 2)), keras.layers.BatchNormalization()]
        layers += [keras.layers.MaxPooling2D(), keras.layers.Dropout(0.2), keras.layers.Flatten()]
        return keras.Sequential([keras.Input((7, 8, 2)), *layers, keras.layers.Dense(3)])

    x, labels = map(np.concatenate, zip(*batches))
    model = build(0)
    model.call = one_line(model.call)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.05), loss)
    model.fit(x, labels, batch_size=4, shuffle=False, verbose=0)
    model.save(whole := path.with_suffix(".keras"))
    model.save_weights(weights := path.with_suffix(".weights.h5"))
    loaded, plain = keras.saving.load_model(whole), build(1)
    plain.load_weights(weights)
    np.testing.assert_equal(plain.get_weights(), loaded.get_weights())
    return plain.get_weights(), model.predict(x, verbose=0), loaded.predict(x, verbose=0)


@pytest.mark.by_version
@pytest.mark.sweep
@pytest.mark.parametrize("line", ["swap", "install"])
@pytest.mark.parametrize(
    "loop", [linen_loop, nnx_loop, equinox_loop, equinox_loop_by_its_loss, haiku_loop, keras_loop]
)
def test_one_line_changes_no_result(rng, tmp_path, ran, loop, line):
    batches = [
        (random(rng, (4, 7, 8, 2)), rng.integers(3, size=4, dtype="int32")) for _ in range(3)
    ]
    loop = functools.partial(loop, batches=batches, path=tmp_path / "model.saved")
    expected = loop(lambda unchanged: unchanged)
    assert not ran
    with installed(algorithm="im2col") if line == "install" else contextlib.nullcontext():
        actual = loop(swap if line == "swap" else lambda unchanged: unchanged)
    assert {"forward", "kernel gradient"} <= {plan.task.op.value for plan in ran}
    assert_same_state(actual, expected)
    assert_same_state(actual[1], actual[2])


def small_keras_model():
    keras.utils.set_random_seed(0)
    image = keras.Input((7, 8, 2))
    features = keras.layers.Conv2D(4, (3, 2), name="features")(image)
    return keras.Model(image, keras.layers.DepthwiseConv2D(2)(features))


def reloaded(model, path):
    model.save(path / "model.keras")
    return keras.saving.load_model(path / "model.keras")


def cloned(model, _):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


DERIVED = {
    "itself": lambda model, _: model,
    "extractor": lambda model, _: keras.Model(model.input, model.get_layer("features").output),
    "base": lambda model, _: keras.Sequential([keras.Input((7, 8, 2)), model, keras.layers.ReLU()]),
    "clone": cloned,
    "copy": lambda model, _: copy.deepcopy(model),
    "loaded": reloaded,
}


@pytest.mark.by_version
@pytest.mark.sample(2)
@pytest.mark.parametrize("name", DERIVED)
def test_install_reaches_any_keras_model_that_has_run(rng, tmp_path, ran, name):
    model, x = DERIVED[name](small_keras_model(), tmp_path), random(rng, (4, 7, 8, 2))
    expected = model.predict(x, verbose=0)
    assert not ran
    with installed():
        assert_close(jax.numpy.asarray(model.predict(x, verbose=0)), expected)
    assert len(ran) == (1 if name == "extractor" else 2)


def test_swap_says_where_keras_stays_plain(rng):
    model = small_keras_model()
    with pytest.warns(UserWarning, match=r"new model that Keras builds.*install\(\)"):
        DERIVED["base"](swap(model), None)
    model.predict(random(rng, (4, 7, 8, 2)), verbose=0)
    with pytest.warns(UserWarning, match=r"Keras has compiled.*install\(\)") as caught:
        swap(model.call)
    assert caught[0].filename == __file__
    with installed():
        swap(model.call)
