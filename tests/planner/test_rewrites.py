"""Each rewrite keeps the results of all three passes."""

import functools

import pytest

from jaxconv import conv, explain
from tests import reference
from tests.helpers import assert_close, budget, on_cpu, random, with_gradients

ZEROS = ("zeros",) * 2


def check(rng, w, batch, channels, features, rewrite, **options):
    groups = options.get("groups", 1)
    x, dy = random(rng, (batch, *w.size, channels)), random(rng, (batch, *w.out, features))
    kernel = random(rng, (*w.kernel, channels // groups, features))
    options |= {"stride": w.stride, "padding": w.padding, "dilation": w.dilation}
    options |= {"padding_mode": w.modes}
    assert all(rewrite in step.rewrites for step in explain(x, kernel, **options).steps)
    actual = with_gradients(functools.partial(conv, **options))(x, kernel, dy)
    assert_close(actual, reference.passes(x, kernel, dy, w, groups))


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "algorithm",
    ["im2col", *(pytest.param(name, marks=on_cpu) for name in ("auto", "grouped", "xla"))],
)
@pytest.mark.parametrize("stride", [(1, 1), (3, 2)])
def test_taps_that_read_only_padding(rng, algorithm, stride):
    w = reference.Windows((7, 5), (6, 9), stride, (5, 1), ((16, 11), (1, 6)), ZEROS)
    check(rng, w, 2, 4, 6, "live taps", groups=2, algorithm=algorithm)


@on_cpu
@pytest.mark.parametrize("algorithm", ["im2col", "depthwise"])
def test_slices_of_a_batch_that_they_do_not_divide(rng, algorithm):
    w = reference.Windows((7, 5), (2, 3), (1, 2), (30, 20), ((16, 15), (21, 20)), ("reflect",) * 2)
    with budget(120_000):  # Room for two or three examples.
        check(rng, w, 7, 3, 6, "batch slices", groups=3, algorithm=algorithm)


@pytest.mark.sample(1)
@on_cpu
@pytest.mark.parametrize("groups", [1, 6])
def test_slices_of_the_channels(rng, groups):
    modes = ("circular", "symmetric")
    w = reference.Windows((7, 5), (2, 3), (1, 2), (30, 20), ((16, 15), (21, 20)), modes)
    with budget(96_000):  # Room for half of an example.
        check(rng, w, 3, 12, 18, "channel slices", groups=groups, algorithm="im2col")


@pytest.mark.sample(1)
@pytest.mark.parametrize("algorithm", ["im2col", "planar", "depthwise"])
@pytest.mark.parametrize(
    ("stride", "dilation"), [((1, 1), (1, 1)), ((2, 1), (1, 3)), ((3, 2), (2, 2))]
)
def test_fewer_windows_than_taps(rng, algorithm, stride, dilation):
    size = tuple((k - 1) * d + 2 * s for k, d, s in zip((9, 8), dilation, stride))
    w = reference.Windows(size, (9, 8), stride, dilation, ((1, 0), (0, 1)), ZEROS)
    x, dy = random(rng, (2, *w.size, 3)), random(rng, (2, *w.out, 6))
    kernel = random(rng, (*w.kernel, 1, 6))
    options = {"stride": stride, "padding": w.padding, "dilation": dilation, "groups": 3}
    actual = with_gradients(functools.partial(conv, algorithm=algorithm, **options))(x, kernel, dy)
    assert_close(actual, reference.passes(x, kernel, dy, w, 3))
