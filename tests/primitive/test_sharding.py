"""A batch-sharded training step on four devices is right, and gathers nothing."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxconv
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import autotune
from tests.helpers import assert_close, cpu_mesh, random
from tests.layers import layer
from tests.reference import lax_conv

BY_BATCH = P("data"), P()


def training_step(f):
    return jax.value_and_grad(lambda x, w: jnp.sum(jnp.tanh(f(x, w)) ** 2), (0, 1))


def check(ours, theirs, x, w, mesh, specs=BY_BATCH, context=jax.set_mesh, gathers=False):
    expected = jax.jit(theirs)(x, w)
    with context(mesh):
        arrays = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip((x, w), specs)]
        compiled = jax.jit(ours).lower(*arrays).compile()
        actual = compiled(*arrays)
    assert_close(actual, expected)
    if not gathers:
        for collective in ("all-gather", "all-to-all", "collective-permute"):
            assert collective not in compiled.as_text()
    return actual


def operands(rng, shapes):
    return random(rng, shapes[0]), random(rng, shapes[1]) / 3


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("algorithm", ["autotune", *LOWERINGS])
def test_training_step(rng, algorithm, kind):
    ours, theirs, shapes = layer(algorithm, batch=8, workspace=1000)
    mesh = cpu_mesh({"data": 4}, AxisType.Auto if kind == "auto" else AxisType.Explicit)
    if kind == "shard_map":
        ours = jax.shard_map(ours, mesh=mesh, in_specs=BY_BATCH, out_specs=P("data"))
    # There the rules avoid the FFT, as the docs say.
    gathers = algorithm == "fft" and kind != "shard_map" and jax.__version_info__ < (0, 12)
    steps = training_step(ours), training_step(theirs)
    _, (dx, _) = check(*steps, *operands(rng, shapes), mesh, gathers=gathers)
    assert gathers or dx.sharding.shard_shape(dx.shape)[0] == 2


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
class TestOtherArrangements:
    def test_part_of_a_mesh_that_is_not_set(self, rng, axis_type):
        ours, theirs, shapes = layer("auto", batch=6)
        mesh = cpu_mesh({"model": 2, "data": 2}, axis_type)
        steps = training_step(ours), training_step(theirs)
        check(*steps, *operands(rng, shapes), mesh, context=contextlib.nullcontext)

    @pytest.mark.sample(1)
    def test_per_example_gradients(self, rng, axis_type):
        ours, theirs, (x, w) = layer("auto", workspace=1000)
        steps = (jax.vmap(training_step(f), (0, None)) for f in (ours, theirs))
        check(*steps, *operands(rng, ((4, *x), w)), cpu_mesh({"data": 4}, axis_type))

    @pytest.mark.sample(1)
    def test_second_of_two_batch_axes(self, rng, axis_type):
        ours, theirs, (x, w) = layer("auto", batch=4)
        steps = training_step(ours), training_step(jax.vmap(theirs, (0, None)))
        mesh = cpu_mesh({"data": 4}, axis_type)
        check(*steps, *operands(rng, ((2, *x), w)), mesh, (P(None, "data"), P()))

    @pytest.mark.sample(1)
    def test_sharded_channels_are_right_too(self, rng, axis_type):
        ours, theirs, shapes = layer("auto", batch=4)
        mesh = cpu_mesh({"data": 2, "model": 2}, axis_type)
        specs = P("data", None, None, "model"), P(None, None, None, "model")
        steps = training_step(ours), training_step(theirs)
        check(*steps, *operands(rng, shapes), mesh, specs, gathers=True)

    @pytest.mark.sweep
    @pytest.mark.parametrize("algorithm", ["xla", "autotune"])
    def test_groups_that_xla_gathers(self, rng, axis_type, algorithm, monkeypatch):
        """Asked for by name it runs as in lax. Autotuning passes it over, even where it wins."""
        if algorithm == "autotune":

            def xla_wins(plans):
                return {plan.lowering: 2 - (plan.lowering == "xla") for plan in plans}

            monkeypatch.setattr(autotune, "measure", xla_wins)
        options = {"padding": "SAME", "groups": 2}
        ours = functools.partial(jaxconv.conv, algorithm=algorithm, **options)
        steps = training_step(ours), training_step(functools.partial(lax_conv, **options))
        arrays = operands(rng, ((8, 5, 7, 4), (2, 3, 2, 6)))
        check(*steps, *arrays, cpu_mesh({"data": 4}, axis_type), gathers=algorithm == "xla")

    @pytest.mark.sweep
    @pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
    def test_patches(self, rng, axis_type, layout):
        options = {"padding": 1, "padding_mode": ("reflect", "zeros"), "layout": layout}

        def f(x, w):
            columns = jaxconv.im2col(x, (2, 3), fill_value=1, **options) * w
            return jaxconv.col2im(columns, (5, 5), (2, 3), reduce="mean", **options)

        arrays = operands(rng, ((8, 5, 5, 5), ()))
        check(training_step(f), training_step(f), *arrays, cpu_mesh({"data": 4}, axis_type))
