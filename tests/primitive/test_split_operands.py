"""An image split by rows, or a kernel by features, stays split."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxconv
from jaxconv.compat import lax as compat_lax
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


@pytest.mark.parametrize(("name", "kernel", "stride", "groups"), CASES)
def test_rows_on_an_explicit_mesh(rng, name, kernel, stride, groups):
    specs = jax.P(None, "a"), jax.P(), jax.P(None, "a")
    (y, dx, _), (ours, theirs) = run_split(
        rng, name, kernel, stride, groups, AxisType.Explicit, specs
    )
    assert ours <= theirs
    for a in (y, dx):
        assert a.sharding.shard_shape(a.shape)[1] == a.shape[1] // 4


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
