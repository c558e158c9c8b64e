"""Every public function and option runs with x64 on, with no transfer, and on a sharded batch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from tests.calls import CALLS, operands_for
from tests.functions import COMPUTING
from tests.helpers import assert_close, cpu_mesh, planned_for

pytestmark = pytest.mark.by_version


def test_every_public_function_has_a_call():
    public = COMPUTING - {"compat"}
    for module in jaxconv.compat.__all__:
        public |= {f"{module}.{name}" for name in getattr(jaxconv.compat, module).__all__}
    assert {name.split()[0] for name in CALLS} == public - {"ndimage.generate_binary_structure"}


def with_gradients(name):
    def loss(*operands):
        results = CALLS[name][0](*operands)
        return sum(jnp.sin(a.real).sum() for a in jax.tree.leaves(results)), results

    def step(*operands):
        floats = [i for i, a in enumerate(operands) if a.dtype.kind == "f"]
        return jax.grad(loss, floats, has_aux=True)(*operands) if floats else loss(*operands)[1]

    return jax.jit(step)


@pytest.mark.sample(12)
@pytest.mark.parametrize("name", CALLS)
def test_x64_and_the_guard_on_transfers_change_nothing(rng, name):
    operands = jax.device_put(operands_for(name, rng))
    if name.startswith("sharded"):  # Otherwise `jit` would move them to the mesh.
        operands = jax.device_put(
            operands, jax.NamedSharding(CALLS[name][0].keywords["mesh"], jax.P())
        )
    with jax.transfer_guard("disallow"):
        expected = with_gradients(name)(*operands)
        with jax.enable_x64():
            actual = with_gradients(name)(*operands)
    assert_close(actual, expected)


@pytest.mark.sample(12)
@pytest.mark.parametrize("name", [name for name in CALLS if "onednn" not in name])
def test_64_bit_operands_on_every_plan(rng, x64, name):
    operands = operands_for(name, rng, "float64")
    operands = [a.astype(np.int64) if a.dtype == np.int32 else a for a in operands]
    for platform in ("cpu", "gpu"):
        with planned_for(platform, needed=False):
            results = with_gradients(name).lower(*operands).out_info
        assert np.float32 not in {a.dtype.type for a in jax.tree.leaves(results)}


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", [name for name in CALLS if re.search("ndimage|grid", name)])
def test_filters_and_grids_under_vmap_on_a_sharded_batch(rng, name):
    examples = [operands_for(name, rng) for _ in range(2)]
    step, kind = with_gradients(name), ["Auto", "Explicit"][len(name) % 2]
    expected = jax.tree.map(lambda *a: jnp.stack(a), *(step(*each) for each in examples))
    with jax.set_mesh(cpu_mesh({"a": 2}, getattr(jax.sharding.AxisType, kind))):
        operands = jax.device_put(list(map(np.stack, zip(*examples))), jax.P("a"))
        program = jax.jit(jax.vmap(step)).lower(*operands).compile()
        assert_close(program(*operands), expected)
    assert "all-gather" not in program.as_text()


@pytest.mark.sample(12)
@pytest.mark.parametrize("name", [name for name in CALLS if "sharded" not in name])
def test_inside_shard_map_with_no_automatic_casts(rng, name):
    """Casts change only types, so a trace shows whether a constant meets a varying operand."""
    f, operands = CALLS[name][0], operands_for(name, rng)
    each = jax.shard_map(
        lambda *arrays: jax.tree.map(lambda y: y[None], f(*(a.squeeze(0) for a in arrays))),
        mesh=cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto),
        in_specs=jax.P("a"),
        out_specs=jax.P("a"),
    )
    with jax.auto_pcast(False):
        results = jax.eval_shape(each, *(np.stack([a, a]) for a in operands))
    pairs = zip(*map(jax.tree.leaves, (results, jax.eval_shape(f, *operands))), strict=True)
    assert all((a.shape, a.dtype) == ((2, *e.shape), e.dtype) for a, e in pairs)
