"""What `swap` returns can stand wherever its argument could."""

import copy
import dataclasses
import functools
import inspect
import pickle
import sys
import types

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import custom_partitioning, pallas
from jax.extend import core

import jaxconv
from tests.helpers import assert_close, has_xla_convolution, random, swap
from tests.swap.test_swap import NESTED, assert_same_without_xla, grads, layer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(flax|equinox|haiku|keras)")
KEY = jax.random.key


@pytest.fixture
def operands(rng):
    return jnp.asarray(random(rng, (4, 3, 7))), jnp.asarray(random(rng, (3, 3, 2)) / 2)


@jaxconv.swap(algorithm="im2col", exact=False)
def decorated(x, w, *, scale: float = 2.0):
    """A docstring."""
    return scale * layer(x, w)


def test_a_function_is_one_to_inspect_and_pickle(operands):
    assert_same_without_xla(lambda *a: 2 * layer(*a), decorated, *operands)
    for f in (decorated, jax.tree.map(lambda a: a, decorated)):
        assert inspect.isfunction(f) and f.__wrapped__ is decorated.__wrapped__
        assert (f.__name__, f.__module__, f.__doc__) == ("decorated", __name__, "A docstring.")
        assert str(inspect.signature(f)) == "(x, w, *, scale: float = 2.0)"
        assert inspect.getfullargspec(f).kwonlydefaults == {"scale": 2.0}
        assert "A docstring" in inspect.getsource(f)
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    for f in (swap(layer), swap(functools.partial(layer))):
        assert_same_without_xla(layer, pickle.loads(pickle.dumps(f)), *operands)
    with pytest.raises(ValueError, match="algorithm must be one of"):
        jaxconv.swap(algorithm="fast")


class Plain:
    def __init__(self, weight):
        self.weight, self.training = weight, True

    def __call__(self, x):
        return layer(x, self.weight) * (1 + self.training)

    def encode(self, x, log):
        log.append(type(x))
        return layer(x, self.weight)

    def eval(self):
        self.training = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tree(Plain):
    weight: jax.Array
    training: bool = dataclasses.field(default=True, metadata={"static": True})


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [Plain, Tree])
def test_a_model_keeps_its_attributes(operands, kind):
    x, w = operands
    swapped, log = swap(model := kind(w)), []
    assert swapped.__wrapped__ is model and swapped.weight is w and isinstance(swapped, kind)
    assert "encode" in dir(swapped) and not hasattr(swapped, "decode")
    swapped.eval()
    swapped.weight = 2 * w
    assert not model.training
    for each in (swapped, pickle.loads(pickle.dumps(swapped)), copy.deepcopy(swapped)):
        assert_same_without_xla(lambda x: layer(x, 2 * w), each, x)
    assert not has_xla_convolution(lambda x: swapped.encode(x, []), x)
    assert_close(swapped.encode(np.asarray(x), log), layer(x, 2 * w))
    assert log == [np.ndarray]
    method = swap(model.encode)
    assert inspect.ismethod(method) and list(inspect.signature(method).parameters) == ["x", "log"]


def test_a_pickle_names_nothing_private(operands):
    for f in (layer, Plain(operands[1]), Autoencoder()):
        assert b"jaxconv." not in pickle.dumps(swap(f))


def paths(tree):
    return [path for path, _ in jax.tree.leaves_with_path(tree)]


@pytest.mark.sweep
def test_an_equinox_model_comes_back_after_an_update(operands):
    x, model = operands[0][0], eqx.nn.Sequential([eqx.nn.Conv1d(3, 2, 2, key=KEY(0))])
    swapped = swap(model)
    assert paths(swapped) == paths(model) and len(swapped) == 1 and swapped[0] is model[0]
    for change in (
        lambda m: jax.tree.map(jnp.sin, m),
        lambda m: eqx.tree_at(lambda m: m.layers[0].weight, m, replace_fn=jnp.cos),
        lambda m: pickle.loads(pickle.dumps(m)),
    ):
        changed, expected = change(swapped), change(model)
        assert eqx.tree_equal(changed.__wrapped__, expected)
        assert_same_without_xla(lambda x, m=expected: m(x), changed, x)
    assert_close(jax.jit(lambda m: m(x))(swapped), model(x))


def test_a_block_with_state_inside_an_equinox_model(operands):
    def outputs(wrap):
        def build():
            norm = eqx.nn.BatchNorm(2, "batch", mode="batch")
            block = eqx.nn.Sequential([eqx.nn.Conv1d(3, 2, 2, key=KEY(0)), norm])
            return eqx.nn.Sequential([wrap(block), eqx.nn.Lambda(jnp.tanh)])

        model, state = eqx.nn.make_with_state(build)()
        return lambda x: jax.vmap(model, (0, None), (0, None), "batch")(x, state)

    assert_same_without_xla(outputs(lambda block: block), outputs(swap), operands[0])


def test_a_method_of_an_equinox_module(operands):
    class Model(eqx.Module):
        weight: jax.Array

        @swap
        def encode(self, x):
            return layer(x, self.weight)

    x, w = operands
    grad = eqx.filter_jit(eqx.filter_grad(lambda f: f(x).sum()))(Model(w).encode)
    assert_close(grad, jax.grad(lambda w: layer(x, w).sum())(w))
    assert not has_xla_convolution(lambda x: Model(w).encode(x), x)


def test_haiku_modules_keep_their_own_parameters(operands):
    def model(wrap):
        class Layer(hk.Module):
            @wrap
            def __call__(self, x):
                return layer(
                    x, hk.get_parameter("w", (3, 3, 2), init=hk.initializers.RandomNormal())
                )

        return hk.transform(lambda x: Layer("b")(Layer("a")(x)))

    x, plain, swapped = operands[0], model(lambda f: f), model(swap)
    params = swapped.init(KEY(0), x)
    assert list(params) == ["a", "b"]
    assert_close(params, plain.init(KEY(0), x))
    assert_same_without_xla(plain.apply, swapped.apply, params, None, x)


class Autoencoder(nn.Module):
    def setup(self):
        self.down, self.up = nn.Conv(5, (2,)), nn.ConvTranspose(7, (2,))

    def encode(self, x):
        return self.down(x)

    def __call__(self, x):
        return self.up(self.encode(x))


@pytest.mark.sweep
def test_a_linen_module(operands):
    x, model = operands[0], Autoencoder()
    swapped, variables = swap(model), model.init(KEY(0), x)
    assert swapped.__wrapped__ is model
    assert len(swapped.explain(variables, x).convolutions) == 2
    assert_same_without_xla(model.apply, pickle.loads(pickle.dumps(swapped)).apply, variables, x)
    encoders = (functools.partial(m.apply, method=m.encode) for m in (model, swapped))
    assert_same_without_xla(*encoders, variables, x)

    class Outer(nn.Module):
        wrap: object

        def setup(self):
            self.block = nn.Sequential([self.wrap(nn.Conv(2, (2,)))])

        @nn.compact
        def __call__(self, x):
            return self.wrap(Autoencoder())(self.block(x))

    variables = Outer(lambda m: m).init(KEY(0), x)
    assert paths(Outer(swap).init(KEY(0), x)) == paths(variables)
    assert_same_without_xla(Outer(lambda m: m).apply, Outer(swap).apply, variables, x)


def test_an_nnx_module(nnx, operands):
    def build():
        return nnx.Sequential(
            nnx.Conv(7, 2, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        )

    x, swapped = operands[0], swap(model := build())
    swapped.eval()
    assert swapped.__wrapped__ is model and model.layers[1].deterministic
    assert paths(nnx.state(swapped)) == paths(nnx.state(build()))
    assert paths(nnx.state(nnx.Sequential(swapped))) == paths(nnx.state(nnx.Sequential(model)))
    for each in (nnx.merge(*nnx.split(swapped)), nnx.clone(swapped), copy.deepcopy(swapped)):
        assert type(each.__wrapped__) is nnx.Sequential
        assert_same_without_xla(lambda x: model(x), lambda x, m=each: m(x), x)
    made = swap(build)()
    made.layers[0].bias[...] = 1  # It belongs to the caller, who may change it.

    class Loose(nnx.Module, pytree=False):
        def __call__(self, x):
            return x

    assert jax.tree_util.all_leaves([swap(Loose())])


def test_flax_is_not_called_unless_its_objects_appear(monkeypatch, operands):
    absent = type("Absent", (), {})
    kinds = dict.fromkeys(["Module", "Pytree", "Variable", "NodeStates"], absent)
    monkeypatch.setitem(sys.modules, "flax.nnx", types.SimpleNamespace(**kinds))
    assert_close(swap(layer)(*operands), layer(*operands))
    assert len(swap(layer).explain(*operands).convolutions) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["jit", "scan", "custom_vjp"])
def test_without_jit(operands, name):
    expected = grads(NESTED[name])(*operands)
    with jax.disable_jit():
        assert_close(grads(swap(NESTED[name]))(*operands), expected)
        assert swap(NESTED[name]).explain(*operands).convolutions


def test_arrays_that_jax_cannot_hold_are_passed_as_they_are(operands):
    others = np.array(["2020-02-29"], "datetime64[D]"), np.array([2**40]), np.array(["a"])

    def f(x, w, *rest):
        assert all(a is b for a, b in zip(rest, others))
        return layer(x, w)

    assert_close(swap(f)(*operands, *others), layer(*operands))
    assert swap(f).explain(*operands, *others).convolutions


def test_explain_names_its_caller_for_a_model_of_library_layers(operands):
    model = eqx.nn.Conv1d(3, 2, 2, key=KEY(0))
    (found,) = swap(model).explain(operands[0][0]).convolutions
    assert found.source == f"test_wrappers.py:{inspect.currentframe().f_lineno - 1}"


def test_a_primitive_that_holds_a_program_under_any_name_is_reached(operands):
    renamed = core.Primitive("renamed")
    renamed.multiple_results = True
    seen = []

    @renamed.def_abstract_eval
    def result_types(*types, bodies, later, rule):
        seen.extend([bodies[0][0], later()[0], jax.make_jaxpr(rule)(*types)])
        return bodies[0][0].out_avals

    def f(x, w):
        body = jax.make_jaxpr(layer)(x, w)
        return renamed.bind(x, w, bodies=((body,),), later=lambda: (body,), rule=layer)

    jax.eval_shape(swap(f), *operands)
    assert [("jaxconv" in str(each), "conv_general" in str(each)) for each in seen] == [
        (True, False)
    ] * 3


def as_a_kernel(x, w):
    def kernel(x, w, y):
        y[...] = layer(x[...], w[...])

    return pallas.pallas_call(kernel, jax.typeof(x), interpret=True)(x, w)


def as_partitioned(x, w):
    f = custom_partitioning.custom_partitioning(layer)
    f.def_partition(lambda *_: None, sharding_rule="n c t, o c k -> n o t")
    return f(x, w)


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (as_a_kernel, "pallas_call"),
        (as_partitioned, "custom_partitioning"),
        (lax.composite(layer, "test.layer"), "composite"),
    ],
)
def test_a_program_that_may_not_run_as_written_is_warned_of(operands, f, name):
    with pytest.warns(UserWarning, match=f"it is inside {name}"):
        assert "jaxconv" not in str(jax.make_jaxpr(swap(f))(*operands))


def test_a_host_callback_is_left_alone(operands):
    def f(x, w):
        return jax.pure_callback(lambda a: np.sin(np.asarray(a)), jax.typeof(x), layer(x, w))

    assert_same_without_xla(f, swap(jax.jit(f)), *operands)
