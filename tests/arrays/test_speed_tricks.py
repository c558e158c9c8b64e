"""Each trick here changes no result, so only its compiled program can show that it is there."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from jaxconv.compat import ndimage, signal, torch
from tests.helpers import compiled_text, on_cpu, shaped

pytestmark = [on_cpu, pytest.mark.by_version]
P = functools.partial
LENGTH = 100_001


def shapes_of(operation, text):
    """The shape of each such operation that is about as large as the signal."""
    found = re.findall(rf"= \w+\[([\d,]+)\]\S* {operation}\(", text)
    shapes = [tuple(map(int, each.split(","))) for each in found]
    return [shape for shape in shapes if math.prod(shape) >= LENGTH]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jaxconv.conv(x[:, None], x[:3, None, None], algorithm="grouped", padding=1),
        lambda x: jaxconv.avg_pool(x[:, None], (3,), stride=1, padding=1),
        lambda x: ndimage.correlate(x, [1, 0, 2, 3]),
    ],
)
def test_a_lone_long_signal_is_added_up_in_short_rows(f):
    loops = re.findall(r"%add\w*fusion\S* = f32\[([\d,]+)\]", compiled_text(f, shaped(LENGTH)))
    assert [shape.removesuffix(",1") for shape in loops] == ["98,1024"]


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="its concatenation is fast")
@pytest.mark.parametrize(
    "f", [P(ndimage.uniform_filter, size=3), P(signal.upfirdn, [1.0, 2.0], up=2, mode="edge")]
)
def test_a_lone_long_signal_is_extended_without_a_concatenation(f):
    text = compiled_text(f, shaped(LENGTH))
    assert shapes_of("dynamic-update-slice", text) and not shapes_of("concatenate", text)


def test_a_lone_signal_is_padded_without_its_batch_axis():
    f = P(ndimage.correlate, weights=[1, 2, 3], mode="constant")
    assert shapes_of("pad", compiled_text(f, shaped(102_400))) == [(102_402,)]


def test_the_winners_of_windows_side_by_side_are_gathered():
    gradient = jax.grad(lambda x: jaxconv.max_pool(x, (2, 2)).sum())
    assert shapes_of("gather", compiled_text(gradient, shaped(4, 200, 160, 3)))


def test_a_long_band_counts_its_pixels_in_32_bits():
    f = P(torch.interpolate, scale_factor=1.5, mode="linear")
    assert not re.search(r"s64\[[\d,]*\d{4}", compiled_text(f, shaped(1, 1, 600_000)))


def test_a_long_pool_shares_runs_of_taps():
    def terms(taps):
        f = P(jaxconv.max_pool, kernel_size=(taps,), stride=1)
        text = compiled_text(f, shaped(LENGTH + 1024, 1))
        return " while(" in text, len(shapes_of("maximum", text))

    loops, count = terms(1024)
    assert not loops and 0 < count < 64


@pytest.mark.parametrize("carried", [1, 2])
def test_a_scan_takes_many_taps_in_one_pass(carried):
    def add(sums, pixels, tap):
        weight = jnp.exp(-pixels * tap)
        return (sums[0] + weight * pixels, sums[-1] + weight)[:carried], None

    def f(x):
        return jaxconv.scan_windows(add, (x,) * carried, x, (5, 5), padding="SAME")[0]

    program = jax.jit(f).lower(shaped(400, 300, 1)).compile()
    assert " while(" not in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 400 * 300 * 4  # No tap is stored.


def test_the_work_of_a_median_on_a_line_does_not_grow_with_its_window():
    def loops(taps):
        text = compiled_text(P(ndimage.median_filter, size=taps), shaped(LENGTH))
        return math.prod(map(int, re.findall(r"known_trip_count\W+n\W+(\d+)", text)))

    assert loops(1001) == np.finfo("float32").bits
