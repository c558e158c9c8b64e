"""What `profile` builds and reports. No test depends on a time that was measured."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from benchmarks.contenders import installed
from jaxconv._planner import timing
from jaxconv._swap.costs import Cost, LayerCost
from tests.helpers import cpu_mesh, has_xla_convolution, on_cpu, random, shaped, swap
from tests.reference import lax_conv
from tests.swap.test_models import assert_same_state

P = functools.partial


def network(w, x):
    x = lax_conv(x, w["stem"], stride=(2, 2), padding="SAME")
    with jax.named_scope("body"):
        x, _ = lax.scan(lambda x, w: (lax_conv(x, w, padding="SAME"), ()), x, w["body"])
    return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID").var()


@pytest.fixture
def arguments(rng):
    w = {"stem": random(rng, (3, 2, 3, 4)), "body": random(rng, (5, 3, 3, 4, 4)) / 6}
    return w, random(rng, (2, 12, 8, 3))


@pytest.fixture
def races(monkeypatch):
    """Plain JAX takes the number of the race in seconds, and jaxconv half of that."""
    held = []

    def race(calls, rounds):
        held.append({name: call() for name, call in calls.items()})
        return {name: len(held) / i for i, name in enumerate(calls, 1)}

    monkeypatch.setattr(timing, "race", race)
    return held


@on_cpu
def test_each_distinct_layer_is_timed_once_and_the_dearest_is_first(arguments, races, capsys):
    found = jaxconv.profile(jax.grad(network), *arguments)
    body, stem = 2 * (2 * 6 * 4 * 4) * (3 * 3 * 4), 2 * (2 * 6 * 4 * 4) * (3 * 2 * 3)
    assert sorted((a.scope, a.operation, a.count, a.flops) for a in found.layers) == [
        ("", "forward", 1, stem),
        ("", "kernel gradient", 1, stem),
        ("", "max pool", 1, 0),
        ("", "max pool's transpose", 1, 0),
        ("body", "forward", 5, body),
        ("body", "input gradient", 5, body),
        ("body", "kernel gradient", 5, body),
    ]
    assert len(races) == 1 + len(found.layers) and found.speedup == 2
    totals = [a.count * a.lax_seconds for a in found.layers]
    assert totals == sorted(totals, reverse=True)
    assert all(a.lax_seconds == 2 * a.seconds and ".py:" in a.source for a in found.layers)
    for results in races:
        assert_same_state(*results.values())
    assert "layer 7 of 7" in capsys.readouterr().err


def one_layer(w, x):
    return lax_conv(x, w["stem"])


LINES = {
    "around": lambda: swap(one_layer),
    "inside jit": lambda: jax.jit(swap(one_layer)),
    "inside a function": lambda: lambda *a: 2 * swap(one_layer)(*a),
}


@pytest.mark.parametrize("name", LINES)
def test_a_swap_gives_its_options_and_is_off_for_the_plain_run(arguments, races, ran, name):
    f = LINES[name]()
    f(*arguments)  # JAX now has the swapped program in its caches.
    del ran[:]
    (layer,) = jaxconv.profile(f, *arguments).layers
    assert layer.lowering == "im2col" and [plan.lowering for plan in ran] == ["im2col"] * 2
    assert not has_xla_convolution(f, *arguments)


def test_so_does_install(arguments, races, ran):
    with installed(algorithm="im2col"):
        (layer,) = jaxconv.profile(one_layer, *arguments).layers
        assert layer.lowering == "im2col" and [plan.lowering for plan in ran] == ["im2col"] * 2
        assert not has_xla_convolution(one_layer, *arguments)


def test_a_step_that_returns_nothing_is_timed_but_changes_no_state(nnx, rng, races):
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(3, 4, (3, 2), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))

    def step(model, x):
        gradients = nnx.grad(lambda model: model(x).var())(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), gradients))

    before = jax.tree.map(jnp.copy, nnx.to_pure_dict(nnx.state(model)))
    found = jaxconv.profile(step, model, random(rng, (2, 6, 5, 3)))
    assert_same_state(nnx.to_pure_dict(nnx.state(model)), before)
    assert len(found.layers) == 2
    assert (3, 2, 3, 4) in [a.shape for a in races[0]["ours"]]


def test_references_and_donated_arrays_stay_as_they_were(arguments, races):
    def step(total, w, x, label):
        total[...] += jax.jit(one_layer, donate_argnums=1)(w, x).sum()
        return label

    total, x = jax.new_ref(jnp.zeros(())), jnp.asarray(arguments[1])
    jaxconv.profile(step, total, arguments[0], x, label="no array")
    assert total[...] == 0 and not x.is_deleted()
    with pytest.raises(TypeError, match=r"closes over a jax\.Ref"):
        jaxconv.profile(lambda *a: step(total, *a), *arguments, None)
    assert total[...] == 0


@pytest.mark.sweep
def test_a_split_batch(arguments, races):
    with jax.set_mesh(cpu_mesh({"data": 2})):
        split = jax.device_put(arguments, (jax.P(), jax.P("data")))
        found = jaxconv.profile(jax.grad(lambda *a: one_layer(*a).var()), *split)
    assert {a.operation for a in found.layers} == {"forward", "kernel gradient"}


def test_a_layer_that_is_left_and_a_call_with_none(arguments, races):
    with pytest.warns(UserWarning, match="does not apply"):
        (layer,) = jaxconv.profile(swap(one_layer, algorithm="depthwise"), *arguments).layers
    assert layer.lowering == "left to XLA" and layer.seconds == layer.lax_seconds
    assert "has none of lax's convolutions" in repr(jaxconv.profile(jnp.sin, arguments[1]))


def test_it_needs_a_function_and_real_arrays(arguments):
    with pytest.raises(TypeError, match="fn must be callable"):
        jaxconv.profile(*arguments)
    with pytest.raises(TypeError, match="needs real arrays"):
        jaxconv.profile(one_layer, arguments[0], shaped(2, 12, 8, 3))
    with pytest.raises(TypeError, match="outside jit and grad"):
        jax.jit(P(jaxconv.profile, one_layer))(*arguments)


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        (Cost(0.1, 3.9, 0), "on cpu. It repays its building by call 10."),
        (Cost(0.1, 1.0, 0), "by call 1."),
        (Cost(0.29, 3.0, 0), "no clear gain"),
        (Cost(0.6, 3.0, 0), "0.50 times"),
    ],
)
def test_the_table(ours, verdict):
    layer = LayerCost("a.py:1", "<b>", "forward", "f32[2]", 3, 2_000_000, "im2col", 0.004, 0.001)
    found = jaxconv.Profile("cpu", Cost(0.3, 2.0, 5_000_000), ours, (layer,) * 14)
    first, plain, *_, shown, rest = repr(found).splitlines()
    assert verdict in first
    assert plain == "plain JAX: 300 ms a call, 2.00 s to build, 5.0 MB of temporaries"
    assert shown.split()[-4:] == ["3", "6", "12", "3"]
    assert rest.split() == ["2", "more", "6", "12", "24", "6"]
    assert verdict in found._repr_html_() and "<td>&lt;b&gt;</td>" in found._repr_html_()
