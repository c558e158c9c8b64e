"""Temporary memory and program size stay bounded. Nothing here is run, only compiled."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

import jaxconv
from tests.helpers import compiled_text, cpu_mesh, shaped

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="bounds are the CPU's")


def compile_training_step(f, x, kernel):
    step = jax.value_and_grad(lambda x, kernel: jnp.sum(f(x, kernel) ** 2), (0, 1))
    return jax.jit(step).lower(shaped(*x), shaped(*kernel)).compile()


def assert_bounded_memory(f, x, kernel):
    temporary = compile_training_step(f, x, kernel).memory_analysis().temp_size_in_bytes
    assert temporary <= 3 * 4 * math.prod(x) + 64e6


@pytest.mark.sweep
@pytest.mark.parametrize("algorithm", ["auto", "im2col"])
@pytest.mark.parametrize(
    ("x", "k", "mapped"),
    [
        ((80, 56, 56, 64), 3, False),
        ((80, 56, 56, 64), 3, True),
        ((1, 2800, 2800, 32), 3, False),
        ((1, 96, 96, 96, 16), 5, False),
    ],
)
def test_memory(algorithm, x, k, mapped):
    f = functools.partial(jaxconv.conv, padding="SAME", algorithm=algorithm)
    kernel = (*[k] * (len(x) - 2), x[-1], x[-1])
    assert_bounded_memory(jax.vmap(f, (0, None)) if mapped else f, x, kernel)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((7, 7, 1, 32), {"algorithm": "depthwise", "groups": 32}),
        ((2, 2, 32, 64), {"algorithm": "reshape", "stride": 2}),
        ((5, 5, 32, 64), {"algorithm": "im2col", "stride": 2}),
        ((3, 3, 4, 32), {"algorithm": "grouped", "groups": 8}),
        ((3, 3, 32, 32), {"algorithm": "planar"}),
        ((3, 3, 32, 4), {"algorithm": "planar"}),
        ((3, 3, 32, 16), {"algorithm": "im2col"}),
        ((3, 3, 16, 32), {"algorithm": "im2col", "groups": 2}),
        ((3, 3, 32, 32), {"algorithm": "winograd"}),
        ((3, 3, 32, 32), {"algorithm": "onednn"}),
        ((4, 4, 32, 32), {"algorithm": "onednn", "stride": 2}),
    ],
)
def test_memory_of_every_lowering(kernel, options):
    f = functools.partial(jaxconv.conv, padding="SAME", **options)
    assert_bounded_memory(f, (1, 2800, 2800, 32), kernel)


def test_lanes_that_run_side_by_side_share_the_workspace():
    """On several devices, `vmap` over kernels is not a loop."""
    f = jax.vmap(functools.partial(jaxconv.conv, algorithm="im2col", workspace=2**22))
    lanes = jax.NamedSharding(cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto), jax.P("a"))
    x, kernels = (
        jax.ShapeDtypeStruct(shape, "float32", sharding=lanes)
        for shape in [(64, 64, 64, 16), (64, 5, 5, 16, 16)]
    )
    temporary = jax.jit(f).lower(x, kernels).compile().memory_analysis().temp_size_in_bytes
    assert temporary <= 3 * 4 * x.size // 2 + 2 * 2**22


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("x", "kernel", "groups"),
    [
        ((2, 64, 64, 32), (31, 31, 1, 32), 32),
        ((2, 4096, 16), (1024, 16, 32), 1),
        ((2, 4096, 16), (1024, 1, 16), 16),
        ((2, 4096, 1), (1024, 1, 16), 1),
    ],
)
def test_large_kernels_are_not_unrolled(x, kernel, groups):
    f = functools.partial(jaxconv.conv, padding="SAME", groups=groups)
    assert compile_training_step(f, x, kernel).as_text().count("\n") < 5000


@pytest.mark.parametrize(("x", "kernel"), [((6, 36, 40), (20, 1)), ((60, 20, 40), (20, 1))])
def test_columns_with_an_axis_of_size_one_are_not_copied_again(x, kernel):
    f = functools.partial(jaxconv.conv, algorithm="im2col")
    text = compiled_text(f, shaped(*x, 5), shaped(*kernel, 5, 16))
    assert " gather(" in text and not re.search(r",5\]\S* copy\(", text)


@pytest.mark.parametrize("size", [(300,), (20, 17)])
def test_xla_gets_the_one_axis_order_that_it_runs_fast_inside_a_loop(size):
    def loss(kernels, x):
        layer = functools.partial(jaxconv.conv, padding="SAME", algorithm="xla")
        return jax.lax.scan(lambda x, k: (jnp.tanh(layer(x, k)), None), x, kernels)[0].sum()

    kernels, x = shaped(2, *[3] * len(size), 12, 12), shaped(4, *size, 12)
    orders = re.findall(r"dim_labels=([\w>-]+)", compiled_text(jax.grad(loss), kernels, x))
    axes = "01"[: len(size)]
    assert orders == [f"b{axes}f_{axes}io->b{axes}f"] * 3


def test_a_kernel_gradient_by_xla_copies_each_operand_once():
    x, dy = shaped(4, 8000, 64), shaped(4, 7998, 128)
    f = jax.jit(functools.partial(jaxconv.conv_kernel_grad, kernel_size=(3,), algorithm="xla"))
    temporaries = f.lower(x, dy).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 1.1 * 4 * (x.size + dy.size)
