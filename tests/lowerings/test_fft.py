"""The FFT where an input takes many frames, and when the planner picks it."""

import functools

import jax
import numpy as np
import pytest

from jaxconv import conv, explain
from jaxconv._lowerings.fft.frames import fast_length
from tests import reference
from tests.helpers import assert_close, cpu_mesh, on_cpu, random, shaped, with_gradients

PHOTO, BLUR = shaped(1, 1024, 1024, 1), shaped(65, 65, 1, 1)


def steps(x=PHOTO, kernel=BLUR, **options):
    options = {"precision": "default"} | options
    return explain(x, kernel, padding="SAME", platform="cpu", **options).steps


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilation", "padding", "groups", "dtype"),
    [
        ((3001,), (10, 2, 6), (3,), (2,), ((7, -2),), 2, "complex64"),
        ((2500,), (6, 7, 5), (1,), (1,), ((0, 9),), 1, "float32"),
        ((75, 260), (4, 3, 1, 3), (2, 1), (1, 2), ((-1, 4), (3, 0)), 3, "float32"),
    ],
)
def test_many_frames_in_blocks(rng, size, kernel, stride, dilation, padding, groups, dtype):
    w = reference.Windows(size, kernel[:-2], stride, dilation, padding, ("zeros",) * len(size))
    x, k = random(rng, (3, *size, groups * kernel[-2]), dtype), random(rng, kernel, dtype)
    dy = random(rng, (3, *w.out, kernel[-1]), dtype)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    options |= {"algorithm": "fft", "workspace": 30_000}
    assert min(step.blocks for step in explain(x, k, **options).steps) > len(x)
    actual = with_gradients(functools.partial(conv, **options))(x, k, dy)
    assert_close(actual, reference.passes(x, k, dy, w, groups))


def test_lengths_have_small_factors_and_little_to_spare():
    for least in [*range(2, 300), 1087, 10239, 131_101]:
        assert least <= fast_length(least) <= 1.15 * least + 2
        assert 30**20 % fast_length(least) == 0


def test_it_is_picked_for_large_kernels_where_that_is_allowed():
    signal = shaped(4, 8192, 64), shaped(2048, 1, 64)
    picked = steps(exact=False) + steps(*signal, groups=64, exact=False)
    assert {step.lowering for step in picked} == {"fft"}
    others = steps(kernel=shaped(5, 5, 1, 1), exact=False) + steps(exact=False, precision="highest")
    others += steps(*(shaped(*a.shape, dtype="int32") for a in (PHOTO, BLUR)), exact=False)
    assert not any("fft" in step.lowering + step.reason for step in others)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_memory_bound_does_not_buy_a_quadratic_time(dtype):
    x, kernel = shaped(10**7, 1, dtype=dtype), shaped(10**7, 1, 1, dtype=dtype)
    assert {step.lowering for step in steps(x, kernel, exact=False)} == {"fft"}


def test_explain_tells_what_exact_forbids():
    for step in steps():
        assert step.lowering != "fft"
        assert step.reason.endswith("'fft' should be faster, with exact=False")
    assert not any("exact" in step.reason for step in steps(precision="highest"))


def test_integers_are_refused():
    with pytest.raises(ValueError, match="cannot be exact in int32"):
        conv(np.ones((9, 1), "int32"), np.ones((2, 1, 1), "int32"), algorithm="fft")


@on_cpu
def test_it_is_picked_for_a_sharded_batch_only_where_xla_gathers_nothing():
    mesh = cpu_mesh({"batch": 2})
    sharding = jax.NamedSharding(mesh, jax.P("batch"))
    x = jax.ShapeDtypeStruct((2, 1024, 1024, 1), "float32", sharding=sharding)
    picked = "fft" in {step.lowering for step in steps(x, exact=False)}
    assert picked == (jax.__version_info__ >= (0, 12))
