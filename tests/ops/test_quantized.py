import functools

import jax
import numpy as np
import pytest

from jaxconv import quantized_conv
from tests import reference
from tests.cases import Case, pick
from tests.helpers import assert_close, cpu_mesh, planned_for, random


def expected(x, kernel, x_zero, kernel_zero, w, groups=1):
    x, kernel = reference.widen(x) - x_zero, reference.widen(kernel) - kernel_zero
    dy = np.zeros((len(x), *w.out, kernel.shape[-1]), int)
    return reference.passes(x, kernel, dy, w, groups)[0]


@pytest.mark.sample(8)
@pytest.mark.parametrize("seed", range(20))
def test_against_the_loop(strict, seed):
    rng = np.random.default_rng(seed)
    case = Case.draw(rng, pick(rng, [1, 2, 2, 3]))
    groups, c, o = pick(rng, [1, 1, 3]), pick(rng, [1, 2, 17]), pick(rng, [1, 4])
    types = ["int8", "uint8"][seed % 2], ["int8", "uint8"][seed // 2 % 2]
    x = case.values(rng, case.windows.size, groups * c, types[0])
    kernel = random(rng, (*case.windows.kernel, c, groups * o), types[1])
    zeros = [
        pick(rng, [0, random(rng, (), types[0]), random(rng, (), types[0])]),
        pick(rng, [0, random(rng, (), types[1]), random(rng, (groups * o,), types[1])]),
    ]
    f = functools.partial(quantized_conv, **case.options, groups=groups)
    actual = (jax.jit(f) if seed % 3 else f)(case.image(x), case.kernel(kernel), *zeros)
    assert_close(actual, case.image(expected(x, kernel, *zeros, case.windows, groups)))


WINDOWS = reference.Windows((5, 6), (2, 3), (1, 2), (1, 1), ((1, 0), (2, 1)), ("zeros",) * 2)
LAYER = functools.partial(quantized_conv, stride=WINDOWS.stride, padding=WINDOWS.padding)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_sums_that_float32_would_round(rng, platform):
    if platform != "gpu" == jax.default_backend():
        pytest.skip("a GPU cannot run another platform's plan for bytes")
    x, kernel = (random(rng, s, "uint8") | 224 for s in [(2, 5, 6, 5000), (2, 3, 5000, 3)])
    with planned_for(platform):
        jax.clear_caches()
        actual = LAYER(x, kernel, 1, [0, 2, 3])
    jax.clear_caches()
    assert actual.max() > 2**30
    assert_close(actual, expected(x, kernel, 1, np.array([0, 2, 3]), WINDOWS))


def test_a_zero_point_for_each_example_of_a_sharded_batch(rng):
    x, kernel = random(rng, (4, 5, 6, 4), "uint8"), random(rng, (2, 3, 2, 6), "int8")
    zeros, mesh = random(rng, (4,), "uint8"), cpu_mesh({"data": 4})
    layer = functools.partial(LAYER, groups=2)
    with jax.set_mesh(mesh):
        shards = jax.device_put((x, zeros), jax.NamedSharding(mesh, jax.P("data")))
        f = jax.jit(
            lambda x, z: (
                jax.vmap(lambda x, z: layer(x, kernel, z, 5))(x, z),
                layer(x, kernel, 3, 5),
            )
        )
        compiled = f.lower(*shards).compile()
    assert "all-gather" not in compiled.as_text()
    wanted = [expected(x, kernel, z, 5, WINDOWS, 2) for z in (zeros[:, None, None, None], 3)]
    assert_close(compiled(*shards), wanted)


@pytest.mark.parametrize(
    ("dtype", "zeros", "error", "message"),
    [
        ("float32", (), TypeError, "must be int8 or uint8"),
        ("int8", (0.5,), TypeError, "x_zero_point must hold integers"),
        ("int8", (128,), ValueError, "x_zero_point must be from -128 to 127"),
        ("uint8", (0, [0, -1, 0]), ValueError, "kernel_zero_point must be from 0 to 255"),
        ("int8", ([1, 2],), ValueError, r"must be one integer, got shape \(2,\)"),
        ("int8", (0, [1, 2]), ValueError, r"one per feature in shape \(3,\)"),
    ],
)
def test_errors(dtype, zeros, error, message):
    with pytest.raises(error, match=message):
        quantized_conv(np.ones((5, 2), dtype), np.ones((2, 2, 3), dtype), *zeros)
