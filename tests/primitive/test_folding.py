"""`vmap` over one operand of a pass, which joins the mapped axis to the channels."""

import functools

import jax
import numpy as np
import pytest

import jaxconv
from tests import reference
from tests.helpers import assert_close, random, with_gradients

W = reference.Windows((7, 6), (3, 2), (2, 1), (1, 2), ((1, 1), (0, 1)), ("zeros", "reflect"))
OPTIONS = {
    "stride": W.stride,
    "padding": W.padding,
    "dilation": W.dilation,
    "padding_mode": W.modes,
}
# The function, then the places of its operands and result among (x, kernel, y).
PASSES = {
    "forward": (jaxconv.conv, 0, 1, 2),
    "input gradient": (functools.partial(jaxconv.conv_transpose, output_shape=W.size), 2, 1, 0),
    "kernel gradient": (functools.partial(jaxconv.conv_kernel_grad, kernel_size=W.kernel), 0, 2, 1),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize(("groups", "algorithm"), [(1, "auto"), (2, "auto"), (4, "depthwise")])
@pytest.mark.parametrize(
    ("name", "mapped"),
    [("forward", 1), ("input gradient", 1), ("kernel gradient", 0), ("kernel gradient", 1)],
)
def test_against_a_loop(rng, name, mapped, groups, algorithm):
    f, *places = PASSES[name]
    f = functools.partial(f, groups=groups, algorithm=algorithm, **OPTIONS)
    shapes = [(2, *W.size, 4), (*W.kernel, 4 // groups, 12), (2, *W.out, 12)]
    stacks = [random(rng, (5, *shape)) for shape in shapes]
    shared = places[1 - mapped]
    stacks[shared][:] = stacks[shared][0]
    # Each array's derivative of the trilinear form, lane by lane.
    lanes = [reference.passes(*arrays, W, groups) for arrays in zip(*stacks)]
    y, dx, dkernel = map(np.stack, zip(*lanes))
    expected = [dx, dkernel, y]
    expected[shared], stacks[shared] = expected[shared].sum(0), stacks[shared][0]
    for arrays in (stacks, expected):
        arrays[places[mapped]] = np.moveaxis(arrays[places[mapped]], 0, 2)
    step = with_gradients(jax.vmap(f, [2 if i == mapped else None for i in range(2)]))
    actual = step(*(stacks[i] for i in places))
    assert_close(actual, [expected[i] for i in (places[2], *places[:2])])


def test_inside_lanes(rng):
    f = functools.partial(jaxconv.conv, groups=2)
    by_lax = functools.partial(reference.lax_conv, groups=2)
    x, kernels = random(rng, (3, 2, 9, 4)), random(rng, (5, 3, 2, 2, 6))
    ours, theirs = (jax.vmap(jax.vmap(g), (None, 0)) for g in (f, by_lax))
    assert_close(ours(x, kernels), theirs(x, kernels))
