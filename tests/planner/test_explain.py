"""`explain` says what the compiled program does."""

import functools
import math
import re

import jax
import pytest

from jaxconv import conv, conv_kernel_grad, conv_transpose, explain
from tests.helpers import cpu_mesh, on_cpu, shaped

LAYERS = [
    ((8, 56, 60, 64), (3, 3, 64, 96), {}),
    ((8, 56, 60, 64), (3, 3, 64, 96), {"algorithm": "im2col", "workspace": 2**20}),
    ((4, 64, 60, 96), (3, 3, 96, 8), {"algorithm": "im2col"}),
    ((4, 120, 100, 3), (7, 6, 3, 64), {"stride": 2}),
    ((4, 120, 100, 3), (7, 6, 3, 64), {"stride": 2, "algorithm": "planar"}),
    ((4, 60, 50, 96), (4, 3, 32, 120), {"groups": 3, "stride": 2, "algorithm": "im2col"}),
    ((4, 60, 50, 96), (3, 3, 1, 96), {"groups": 96}),
    ((4, 60, 50, 96), (2, 2, 96, 64), {"stride": 2}),
    ((4, 60, 50, 48), (5, 4, 48, 64), {"stride": 2, "algorithm": "polyphase"}),
    ((8, 30, 28, 96), (3, 3, 96, 128), {"algorithm": "winograd"}),
    ((8, 32, 30, 128), (3, 3, 128, 64), {"dilation": 128}),
    ((8, 32, 30, 64), (3, 3, 64, 64), {"dilation": 100, "padding_mode": "reflect"}),
    ((2, 16000, 32), (2, 32, 48), {"algorithm": "xla"}),
]


def passes(x, kernel, options):
    """Each pass as a function and its operands, in the order of the table."""
    forward, x, kernel = functools.partial(conv, **options), shaped(*x), shaped(*kernel)
    y = jax.eval_shape(forward, x, kernel)
    return [
        (forward, x, kernel),
        (functools.partial(conv_transpose, output_shape=x.shape[1:-1], **options), y, kernel),
        (functools.partial(conv_kernel_grad, kernel_size=kernel.shape[:-2], **options), x, y),
    ]


def gemms(text):
    """The sizes above 1 in each matrix product: those of both operands, then of the result."""
    products = (line for line in text.splitlines() if re.search(r"dot_general|\$matmul", line))
    lines = (line.split(" : ")[-1] for line in products)
    return [sorted(int(n) for n in re.findall(r"(\d+)x", line) if n != "1") for line in lines]


def assert_describes(step, text):
    assert ("stablehlo.convolution" in text) == (step.lowering == "xla")
    assert ("__onednn" in text) == step.lowering.startswith("onednn")
    if step.gemm is None:
        assert not gemms(text)
    else:
        count, m, k, n = step.gemm
        assert sorted(size for size in (*[count] * 3, *[m, k, n] * 2) if size > 1) in gemms(text)
    assert step.reason


@pytest.mark.sample(2)
@on_cpu
@pytest.mark.parametrize(("x", "kernel", "options"), LAYERS)
def test_against_the_compiled_program(each_cpu_plan, x, kernel, options):
    options = {"padding": "SAME"} | options
    steps = explain(shaped(*x), shaped(*kernel), **options).steps
    for step, (f, *operands) in zip(steps, passes(x, kernel, options), strict=True):
        lowered = jax.jit(f).lower(*operands)
        assert_describes(step, lowered.as_text())
        compiled = lowered.compile()
        text, memory = compiled.as_text(), compiled.memory_analysis()
        if step.gemm and "mirrored if finite" not in step.rewrites:
            trips = re.findall(r'"known_trip_count":\{"n":"(\d+)"', text)
            assert math.prod(map(int, trips)) == step.blocks
        if step.gemm and step.blocks > 1:
            assert step.workspace <= memory.temp_size_in_bytes + memory.output_size_in_bytes
        # A block's columns, its result and their neighbours in the loop are alive together.
        assert memory.temp_size_in_bytes <= 4 * step.workspace + 2 * step.copies + 2**20


@pytest.mark.sample(8)
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize(("x", "kernel", "options"), [LAYERS[i] for i in (0, 3, 5, 6, 7)])
def test_for_another_platform(without_onednn, platform, x, kernel, options):
    steps = explain(shaped(*x), shaped(*kernel), platform=platform, **options).steps
    for step, (f, *operands) in zip(steps, passes(x, kernel, options), strict=True):
        exported = jax.export.export(jax.jit(f), platforms=[platform])(*operands)
        assert_describes(step, exported.mlir_module())


@pytest.mark.parametrize("size", [{}, {"output_padding": 1}, {"output_shape": (32, 27)}])
def test_transposed(size):
    y, kernel, options = shaped(4, 16, 14, 64), shaped(3, 3, 24, 64), {"stride": 2, "padding": 1}
    first, *rest = explain(y, kernel, transposed=True, **size, **options).steps
    f = functools.partial(conv_transpose, **size, **options)
    assert_describes(first, jax.jit(f).lower(y, kernel).as_text())
    forward, input_grad, kernel_grad = explain(
        jax.eval_shape(f, y, kernel), kernel, **options
    ).steps
    assert [first, *rest] == [input_grad, forward, kernel_grad]


def test_rewrites_are_listed_outermost_first():
    x, kernel = shaped(2, 9, 40, 24), shaped(3, 3, 12, 4)
    options = {"padding": "SAME", "dilation": (10, 1), "padding_mode": ("zeros", "reflect")}
    plan = explain(x, kernel, groups=2, algorithm="im2col", platform="cpu", **options)
    assert plan.steps[1].rewrites == ("padding mode", "live taps", "group by group", "mirrored")
    assert "padding mode, live taps, group by group, mirrored" in repr(plan)


def test_a_pass_that_the_named_lowering_lacks_follows_the_rules():
    x, kernel = shaped(2, 20, 24, 3), shaped(3, 3, 3, 8)
    named, auto = (explain(x, kernel, stride=2, algorithm=a).steps for a in ("planar", "auto"))
    assert (named[1].lowering, named[1].reason) == ("planar", "it was named")
    for i in (0, 2):
        assert named[i].lowering == auto[i].lowering != "planar"
        assert named[i].reason == f"'planar' lacks this pass; {auto[i].reason}"


def test_a_sharded_operand_is_planned_by_the_shard():
    def plan(spec):
        sharding = jax.NamedSharding(cpu_mesh({"a": 4}), spec)
        x = jax.ShapeDtypeStruct((8, 16, 12, 32), "float32", sharding=sharding)
        return explain(x, shaped(1, 1, 32, 48), platform="cpu").steps[2]

    assert plan(jax.P("a")).gemm == (1, 32, 2 * 16 * 12, 48)
    assert plan(jax.P(None, "a")).lowering == "xla"


def test_errors():
    x, kernel = shaped(2, 9, 4), shaped(3, 4, 4)
    with pytest.raises(ValueError, match="are for transposed=True"):
        explain(x, kernel, output_shape=(11,))
    with pytest.raises(ValueError, match="platform must be one of"):
        explain(x, kernel, platform="abacus")
