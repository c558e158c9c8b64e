"""`deform_conv` is a windowed operation, so it knows its target, its lanes and its shards."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from jaxconv import deform_conv
from tests.helpers import assert_close, cpu_mesh, random, shaped, with_gradients

SHAPES = [(8, 6, 7, 4), (3, 2, 4, 5), (8, 4, 6, 12), (8, 4, 6, 6), (8, 4, 6, 5)]


@pytest.mark.sweep
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(rng, axis_type):
    step = with_gradients(functools.partial(deform_conv, workspace=3000))
    arrays, mesh = [random(rng, shape) for shape in SHAPES], cpu_mesh({"data": 4}, axis_type)
    expected = step(*arrays)
    with jax.set_mesh(mesh):
        placed = [
            jax.device_put(a, jax.P() if i == 1 else jax.P("data")) for i, a in enumerate(arrays)
        ]
        compiled = step.lower(*placed).compile()
        assert_close(compiled(*placed), expected)
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()


@pytest.mark.sample(1)
@pytest.mark.parametrize("mapped", [(0,), (1,), (2,), (0, 2, 3), (0, 1, 2, 3)])
def test_vmap_over_any_operands(rng, mapped):
    f = deform_conv
    arrays = [random(rng, (3,) * (i in (*mapped, 4)) + shape) for i, shape in enumerate(SHAPES)]

    def by_loop(*operands):
        lanes = ([a[n] if i in mapped else a for i, a in enumerate(operands)] for n in range(3))
        return jnp.stack([deform_conv(*lane) for lane in lanes])

    by_vmap = jax.vmap(f, [0 if i in mapped else None for i in range(4)])
    assert_close(with_gradients(by_vmap)(*arrays), with_gradients(by_loop)(*arrays))


@pytest.mark.parametrize(("platform", "loops"), [("cpu", True), ("cuda", False)])
def test_an_export_gets_the_program_of_its_platform(platform, loops):
    operands = shaped(8, 56, 56, 64), shaped(3, 3, 64, 64), shaped(8, 54, 54, 18)
    text = jax.export.export(jax.jit(deform_conv), platforms=[platform])(*operands).mlir_module()
    assert ("stablehlo.while" in text) == ("inlineable" in text) == loops
