"""An image split by rows, or a kernel by features, stays split."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxconv
from jaxconv.compat import lax as compat_lax
from jaxconv.compat import signal
from tests.helpers import assert_close, cpu_mesh, random, with_gradients
from tests.reference import lax_conv

NUMBERS = ("NHWC", "HWIO", "NHWC")
ENTRANCES = {
    "conv": lambda s, groups: functools.partial(
        jaxconv.conv, stride=s, padding="SAME", groups=groups
    ),
    "swap": lambda s, groups: jaxconv.swap(by_lax(s, groups)),
    "compat": lambda s, groups: (
        lambda x, w: compat_lax.conv_general_dilated(x, w, s, "SAME", None, None, NUMBERS, groups)
    ),
}
# The kernel, the stride and the groups.
LAYERS = [
    ((3, 3, 32, 64), (1, 1), 1),
    ((3, 2, 96, 16), (1, 1), 1),
    ((4, 3, 32, 64), (2, 2), 1),
    ((1, 1, 32, 64), (1, 1), 1),
    ((4, 4, 3, 64), (2, 2), 1),
    ((3, 3, 1, 32), (1, 1), 32),
    ((3, 3, 16, 128), (1, 1), 4),
]
CASES = [("conv", *layer) for layer in LAYERS] + [(name, *LAYERS[0]) for name in ("swap", "compat")]


def by_lax(stride, groups):
    return functools.partial(lax_conv, stride=stride, padding="SAME", groups=groups)


def run_split(rng, name, kernel, stride, groups, axis_type, specs):
    """The results, and how many all-gathers our step and lax's have."""
    x, w = random(rng, (4, 32, 20, kernel[2] * groups)), random(rng, kernel)
    ours, theirs = (
        with_gradients(ENTRANCES[name](stride, groups)),
        with_gradients(by_lax(stride, groups)),
    )
    dy = random(rng, jax.eval_shape(by_lax(stride, groups), x, w).shape)
    expected = theirs(x, w, dy)
    with jax.set_mesh(cpu_mesh({"a": 4}, axis_type)):
        arrays = list(map(jax.device_put, (x, w, dy), specs))
        programs = [f.lower(*arrays).compile() for f in (ours, theirs)]
        actual = programs[0](*arrays)
    assert_close(actual, expected)
    return actual, [each.as_text().count(" all-gather") for each in programs]


@pytest.mark.by_version
@pytest.mark.sample(2)
@pytest.mark.parametrize(("name", "kernel", "stride", "groups"), CASES)
def test_rows_on_an_explicit_mesh(rng, name, kernel, stride, groups):
    specs = jax.P(None, "a"), jax.P(), jax.P(None, "a")
    (y, dx, _), (ours, theirs) = run_split(
        rng, name, kernel, stride, groups, AxisType.Explicit, specs
    )
    assert ours <= theirs
    for a in (y, dx):
        assert a.sharding.shard_shape(a.shape)[1] == a.shape[1] // 4


@pytest.mark.by_version
@pytest.mark.sample(1)
@pytest.mark.parametrize(("name", "kernel", "stride", "groups"), CASES)
def test_features_on_an_automatic_mesh(rng, name, kernel, stride, groups):
    features = jax.P(None, None, None, "a")
    specs = features if groups > 1 else jax.P(), features, features
    (y, _, dkernel), (ours, _) = run_split(rng, name, kernel, stride, groups, AxisType.Auto, specs)
    assert ours == 0
    for a in (y, dkernel):
        assert a.sharding.shard_shape(a.shape)[-1] == a.shape[-1] // 4


def test_rows_that_the_result_cannot_split_are_joined(rng):
    x, w = random(rng, (2, 8, 5, 3)), random(rng, (3, 2, 3, 4))
    dy = random(rng, (2, 6, 4, 4))
    expected = with_gradients(lax_conv)(x, w, dy)
    with jax.set_mesh(cpu_mesh({"a": 4})):
        actual = with_gradients(jaxconv.conv)(jax.device_put(x, jax.P(None, "a")), w, dy)
    assert_close(actual, expected)


def test_a_nan_stays_in_its_group_when_rows_are_split(rng):
    x, dy = random(rng, (2, 16, 6)), random(rng, (2, 16, 9))
    x[0, 5, 0] = np.nan
    with jax.set_mesh(cpu_mesh({"a": 4})):
        x, dy = jax.device_put((x, dy), jax.P(None, "a"))
        grad = jaxconv.conv_kernel_grad(x, dy, (3,), padding="SAME", groups=3)
    assert np.isnan(np.asarray(grad)).any((0, 1)).tolist() == [True] * 3 + [False] * 6


IDS = np.array([[0, 0, 0, 1, 1, 1, 1, 1], [2, 2, 2, 2, 2, 2, 3, 3]])
JOINING = {
    "no state": (lambda x, k, _: jaxconv.causal_conv_step(x, k), jax.P(None, "a")),
    "state": (jaxconv.causal_conv_step, jax.P(None, "a")),
    "transposed": (jaxconv.causal_conv_transpose_step, jax.P(None, "a")),
    "packed": (lambda *a: jaxconv.causal_conv_step(*a, segment_ids=IDS), jax.P(None, "a")),
    "fill": (lambda x, k, _: signal.convolve2d(x[..., 0], k[0], "same", fillvalue=2), jax.P("a")),
}


@pytest.mark.sample(3)
@pytest.mark.by_version
@pytest.mark.parametrize("name", JOINING)
def test_a_state_or_a_fill_joins_an_axis_that_is_split(rng, name):
    f, spec = JOINING[name]
    x, kernel, state = (random(rng, shape) for shape in [(2, 8, 3), (4, 3, 3), (2, 3, 3)])

    @jax.jit
    def step(x, kernel, state):
        return f(x, kernel, state), jax.grad(
            lambda x: jax.tree.leaves(f(x, kernel, state))[0].var()
        )(x)

    expected = step(x, kernel, state)
    with jax.set_mesh(cpu_mesh({"a": 2})):
        assert_close(step(jax.device_put(x, spec), kernel, state), expected)


def test_a_nan_in_a_split_image_stays_in_its_group(rng):
    x, dy = random(rng, (3, 8, 6, 4)), random(rng, (3, 8, 6, 6))
    dy[1, 3, 2, 0] = np.nan
    with jax.set_mesh(cpu_mesh({"rows": 2})):
        split = jax.device_put((x, dy), jax.P(None, "rows"))
        grad = jaxconv.conv_kernel_grad(*split, (3, 2), padding="SAME", groups=2)
    assert np.isnan(grad).any((0, 1, 2)).tolist() == [True] + [False] * 5


@pytest.mark.by_version
def test_a_pool_of_a_large_image_keeps_the_rows_of_an_automatic_mesh(rng):
    f = functools.partial(jaxconv.max_pool, kernel_size=(3, 2), stride=1, padding="SAME")
    x, step = random(rng, (4, 256, 200, 8)), jax.jit(jax.grad(lambda x: (f(x) ** 2).sum()))
    expected = step(x)
    with jax.set_mesh(cpu_mesh({"a": 4}, AxisType.Auto)):
        split = jax.device_put(x, jax.P(None, "a"))
        program = step.lower(split).compile()
        assert_close(program(split), expected)
    assert " all-gather" not in program.as_text()
