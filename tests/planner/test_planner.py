"""What "auto" and "autotune" pick, what `explain` reports, and what those picks compute."""

import functools

import jax
import jax.numpy as jnp
import pytest

from jaxconv import conv, explain
from jaxconv.compat import lax as compat_lax
from tests.helpers import has_onednn, has_xla_convolution, on_cpu, random, shaped


def lowerings(x, kernel, dtype="float32", **options):
    plan = explain(shaped(*x, dtype=dtype), shaped(*kernel, dtype=dtype), **options)
    return {step.lowering for step in plan.steps}


@pytest.mark.parametrize("positions", [10007, 10008, 10240])
def test_awkward_lengths_get_full_blocks(positions):
    plan = explain(
        shaped(positions + 2, 32), shaped(3, 32, 32), algorithm="im2col", workspace=2**20
    )
    for step in plan.steps:
        assert step.blocks <= 5
        assert 0.7 * 2**20 < step.workspace <= 2**20


@pytest.mark.parametrize(
    ("kernel", "options", "lowering"),
    [
        ((3, 3, 1, 16), {"groups": 16}, "depthwise"),
        ((1, 1, 16, 24), {}, "reshape"),
        ((1, 1, 16, 24), {"stride": 2}, "reshape"),
    ],
)
@on_cpu
def test_auto_picks(without_onednn, kernel, options, lowering):
    x, kernel = shaped(2, 12, 12, 16), shaped(*kernel)
    plan = explain(x, kernel, **options)
    assert {step.lowering for step in plan.steps} == {lowering}
    assert f"<td>{lowering}</td>" in plan._repr_html_()
    grad = jax.value_and_grad(lambda *a: jnp.sum(conv(*a, **options) ** 2), (0, 1))
    absent = {"depthwise": "dot_general", "reshape": "gather"}[lowering]
    assert f"stablehlo.{absent}" not in jax.jit(grad).lower(x, kernel).as_text()


@on_cpu
def test_winograd_is_picked_only_where_its_rounding_is_acceptable(without_onednn):
    x, kernel = (8, 30, 30, 96), (3, 3, 96, 96)
    loose = functools.partial(lowerings, exact=False)
    assert "winograd" in loose(x, kernel)
    assert "winograd" not in (
        lowerings(x, kernel)
        | loose(x, kernel, precision="highest")
        | loose(x, kernel, precision=("default", "highest"))
        | loose(x, kernel, "bfloat16")
        | loose((8, 30, 30, 1024), (3, 3, 1024, 96))
        | loose((8, 6, 30, 30, 256), (3, 3, 3, 256, 96))
        | loose((8, 30, 30, 24), (3, 3, 24, 96))
        | loose(
            (1, 4, 4, 512), (3, 3, 512, 512)
        )  # Transforming the kernel costs more than it saves.
    )


@on_cpu
@pytest.mark.parametrize(
    ("x", "kernel", "options", "expected"),
    [
        # XLA takes narrow dense layers, but not their 2-D kernel gradients, nor 3-D ones.
        ((2, 16000, 32), (2, 32, 32), {}, "xla xla im2col|xla"),
        ((4, 60, 50, 48), (3, 3, 48, 64), {}, "xla xla im2col"),
        ((1, 20, 24, 28, 16), (3, 3, 3, 16, 24), {}, "im2col im2col|planar im2col"),
        # Nor a kernel that is larger than the input.
        ((23, 38, 15), (51, 15, 93), {"padding": "SAME"}, "im2col im2col im2col"),
        # Its strided input gradient would hold all the columns.
        ((16, 60, 50, 96), (3, 3, 96, 128), {"stride": 2}, "xla im2col im2col"),
        # A step of a stream would spend its time on calling XLA.
        ((1, 2, 64), (2, 64, 128), {}, "reshape reshape reshape"),
        # Small groups need no GEMM, but a large channel multiplier does.
        ((4, 30, 26, 128), (3, 3, 4, 128), {"groups": 32}, "grouped grouped grouped"),
        ((4, 224, 224, 3), (16, 16, 1, 768), {"groups": 3, "stride": 12}, "im2col planar im2col"),
        ((4, 120, 100, 3), (7, 6, 3, 64), {"stride": 2}, "xla planar im2col"),
        ((1, 500, 400, 1), (9, 7, 1, 1), {}, "grouped grouped banded"),
        # Three groups of two features fill no vector.
        ((5, 1100, 3), (170, 1, 6), {"groups": 3}, "im2col grouped im2col"),
        # XLA's 1x1 layers are one GEMM too, or else slower.
        ((5, 60, 48, 160), (1, 1, 160, 2), {"dilation": 13}, "reshape reshape reshape|im2col"),
        # ResNeXt's kernel gradient is not sliced group by group.
        ((6, 40, 44, 256), (3, 3, 8, 256), {"groups": 32}, "grouped|im2col grouped|im2col grouped"),
        # XLA has fast forms only for real floats.
        ((2, 16000, 32), (2, 32, 32), {"dtype": "complex64"}, "im2col im2col im2col"),
        ((2, 16000, 32), (2, 32, 32), {"dtype": "int16"}, "im2col im2col im2col"),
    ],
)
def test_kinds_of_layer(without_onednn, x, kernel, options, expected):
    """Where two lowerings are close, and new prices could pick either, both are listed."""
    options = dict(options)
    dtype = options.pop("dtype", "float32")
    plan = explain(shaped(*x, dtype=dtype), shaped(*kernel, dtype=dtype), **options)
    for step, allowed in zip(plan.steps, expected.split(), strict=True):
        assert step.lowering in allowed.split("|")


@has_onednn
@pytest.mark.parametrize(
    ("x", "kernel", "options", "expected"),
    [
        ((4, 60, 50, 48), (3, 3, 48, 64), {}, "y dx dw"),
        ((1, 20, 24, 28, 16), (3, 3, 3, 16, 32), {}, "y dx dw"),
        ((1, 400, 300, 32), (3, 3, 32, 32), {}, "y dx dw"),
        # The input gradient of a stem would fill 3 of a vector's 16 lanes.
        ((4, 200, 180, 3), (7, 6, 3, 64), {"stride": 2}, "y"),
        # A call costs more than a step of a stream.
        ((1, 2, 64), (2, 64, 128), {}, ""),
        ((1, 500, 400, 1), (9, 7, 1, 1), {}, ""),
        ((2, 16000, 32), (2, 32, 32), {"dtype": "complex64"}, ""),
    ],
)
def test_kinds_of_layer_for_onednn(x, kernel, options, expected):
    """The kernel gradient may go to oneDNN too where it is not listed."""
    options = dict(options)
    dtype = options.pop("dtype", "float32")
    steps = explain(shaped(*x, dtype=dtype), shaped(*kernel, dtype=dtype), **options).steps
    taken = {name for name, step in zip(("y", "dx", "dw"), steps) if step.lowering == "onednn"}
    assert set(expected.split()) <= taken <= {*expected.split(), "dw"}


@on_cpu
@pytest.mark.parametrize(
    ("x", "kernel", "dilation"),
    [((4, 64, 64, 256), (3, 3, 256, 32), 60), ((16, 256, 256, 32), (3, 3, 32, 32), 200)],
)
def test_xla_never_gets_a_wide_dilation(each_cpu_plan, x, kernel, dilation):
    """It would copy all the padding that the windows span."""
    assert "xla" not in lowerings(x, kernel, dilation=dilation, padding="SAME")


def test_columns_hold_the_narrower_side():
    def forward_gemm(size):
        return explain(shaped(size, 64), shaped(9, 64, 2), algorithm="im2col").steps[0].gemm

    assert forward_gemm(40) == (1, 40, 64, 9 * 2)
    # Unless that takes far more windows.
    assert forward_gemm(10) == (1, 2, 9 * 64, 2)


@on_cpu
def test_a_plan_counts_the_blocks_of_every_group():
    plan = explain(shaped(2, 30, 120), shaped(3, 24, 200), groups=5, algorithm="im2col")
    assert (plan.steps[0].gemm, plan.steps[0].blocks) == ((1, 56, 72, 40), 5)


def test_xla_is_xla():
    f = functools.partial(conv, algorithm="xla")
    assert has_xla_convolution(f, shaped(2, 9, 9, 16), shaped(3, 3, 16, 16))


def test_xla_gets_an_unread_tail_without_a_copy():
    f = jax.jit(functools.partial(conv, algorithm="xla", stride=6))
    assert "stablehlo.slice" not in f.lower(shaped(4, 68, 9), shaped(54, 9, 2)).as_text()


@on_cpu
@pytest.mark.parametrize("f", [conv, compat_lax.conv_general_dilated])
def test_an_eager_call_gets_the_plan_that_explain_shows(rng, ran, f):
    x, kernel = random(rng, (1, 300, 310, 1)), random(rng, (14, 15, 1, 1))
    jax.clear_caches()
    f(x, kernel, *(() if f is conv else ((1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))))
    assert [plan.lowering for plan in ran] == [explain(x, kernel).steps[0].lowering] != ["xla"]
