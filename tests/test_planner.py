"""What "auto" and "autotune" pick, what `explain` reports, and what those picks compute."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import _autotune, conv, explain
from tests import reference
from tests.helpers import assert_close, compiled_text, random, shaped, with_gradients

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a rule for the CPU")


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
        ((3, 3, 1, 32), {"groups": 16}, "depthwise"),
        ((1, 1, 16, 8), {}, "reshape"),
        ((4, 4, 16, 8), {"stride": 4}, "reshape"),
    ],
)
def test_auto_picks(kernel, options, lowering):
    x, kernel = shaped(2, 12, 12, 16), shaped(*kernel)
    plan = explain(x, kernel, **options)
    assert {step.lowering for step in plan.steps} == {lowering}
    assert f"<td>{lowering}</td>" in plan._repr_html_()
    grad = jax.value_and_grad(lambda *a: jnp.sum(conv(*a, **options) ** 2), (0, 1))
    absent = {"depthwise": "dot_general", "reshape": "gather"}[lowering]
    assert f"stablehlo.{absent}" not in jax.jit(grad).lower(x, kernel).as_text()


@on_cpu
def test_winograd_is_picked_only_where_its_rounding_is_acceptable():
    x, kernel = (8, 30, 30, 96), (3, 3, 96, 96)
    assert lowerings(x, kernel) == {"winograd"}
    assert "winograd" not in (
        lowerings(x, kernel, precision="highest")
        | lowerings(x, kernel, precision=("default", "highest"))
        | lowerings(x, kernel, "bfloat16")
        | lowerings((8, 30, 30, 1024), (3, 3, 1024, 96))
        | lowerings((8, 30, 30, 16), (3, 3, 16, 96))
    )


@on_cpu
@pytest.mark.parametrize(
    ("size", "kernel", "options", "expected"),
    [
        ((31, 36), (3, 3, 64, 80), {}, "winograd"),
        ((27, 24), (3, 4, 128, 96), {}, "winograd"),
        ((800,), (3, 192, 160), {"dilation": (7,)}, "winograd"),
        ((45, 38), (7, 6, 3, 24), {"stride": (2, 2)}, "planar"),
        ((17, 20), (3, 3, 4, 64), {"groups": 16}, "grouped"),
        ((33, 29), (5, 4, 2, 3), {}, "grouped"),
        ((23, 26), (4, 3, 48, 3), {"dilation": (1, 2)}, "planar"),
        ((19, 22), (2, 5, 48, 10), {}, "im2col"),
        ((90,), (14, 24, 60), {"groups": 3}, "im2col"),
        ((21, 18), (3, 4, 1, 40), {"groups": 40, "stride": (2, 1)}, "depthwise"),
        ((21, 18), (3, 2, 24, 40), {"stride": (2, 2)}, "im2col"),
    ],
)
def test_layers_of_realistic_width(rng, optimized, size, kernel, options, expected):
    """Within 1e-5 of float64, on inputs with a mean, as after a ReLU."""
    x = np.maximum(random(rng, (3, *size, kernel[-2] * options.get("groups", 1))), 0)
    w, f = random(rng, kernel), functools.partial(conv, padding="SAME", **options)
    assert expected in lowerings(x.shape, kernel, padding="SAME", **options)
    dy = random(rng, jax.eval_shape(f, x, w).shape)
    actual = with_gradients(f)(x, w, dy)
    with jax.enable_x64():
        exact = with_gradients(functools.partial(reference.lax_conv, padding="SAME", **options))
        assert_close(actual, exact(*map(reference.widen, (x, w, dy))), 1e-5)


def test_columns_hold_the_narrower_side():
    def forward_gemm(size):
        return explain(shaped(size, 64), shaped(9, 64, 2), algorithm="im2col").steps[0].gemm

    assert forward_gemm(40) == (1, 40, 64, 9 * 2)
    # Unless that takes far more windows.
    assert forward_gemm(10) == (1, 2, 9 * 64, 2)


@on_cpu
def test_a_plan_counts_the_blocks_of_every_group():
    plan = explain(shaped(2, 30, 120), shaped(3, 24, 200), groups=5)
    assert (plan.steps[0].gemm, plan.steps[0].blocks) == ((1, 56, 72, 40), 5)


@pytest.mark.parametrize(
    ("algorithm", "groups"), [("im2col", 2), ("planar", 2), ("grouped", 2), ("depthwise", 4)]
)
def test_a_nan_reaches_only_the_results_that_read_it(rng, algorithm, groups):
    w = reference.Windows((7, 9), (3, 2), (2, 1), (1, 2), ((1, 1), (0, 2)), ("zeros",) * 2)
    x, dy = random(rng, (2, *w.size, 4)), random(rng, (2, *w.out, 8))
    kernel = random(rng, (*w.kernel, 4 // groups, 8))
    x[1, 3, 4, 0] = dy[0, 2, 5, 7] = np.nan
    options = {"stride": w.stride, "dilation": w.dilation, "padding": w.padding, "groups": groups}
    f = functools.partial(conv, algorithm=algorithm, workspace=1500, **options)
    for a, e in zip(with_gradients(f)(x, kernel, dy), reference.passes(x, kernel, dy, w, groups)):
        np.testing.assert_array_equal(np.isnan(a), np.isnan(e))


@pytest.mark.parametrize(
    ("dtype", "result", "name"), [("bfloat16", "float32", "bf16"), ("int8", "int32", "i8")]
)
def test_narrow_operands_reach_the_gemm(dtype, result, name):
    f = functools.partial(conv, preferred_element_type=result)
    text = jax.jit(f).lower(shaped(2, 9, 32, dtype=dtype), shaped(3, 32, 8, dtype=dtype)).as_text()
    (dot,) = (line for line in text.splitlines() if "dot_general" in line)
    assert dot.count(f"x{name}>") == 2


def test_accelerators_get_one_block_and_no_tricks():
    step = with_gradients(functools.partial(conv, padding="SAME"))
    shapes = shaped(8, 56, 56, 64), shaped(3, 3, 64, 64), shaped(8, 56, 56, 64)
    text = jax.export.export(step, platforms=["cuda"])(*shapes).mlir_module()
    assert text.count("stablehlo.dot_general") == 3
    assert "stablehlo.while" not in text
    assert "stablehlo.case" not in text


def test_autotune_measures_each_pass_once_and_explains_itself(rng):
    x, kernel, dy = random(rng, (2, 11, 5)), random(rng, (3, 5, 4)), random(rng, (2, 9, 4))
    before = _autotune.measure.cache_info().misses
    actual = with_gradients(functools.partial(conv, algorithm="autotune"))(x, kernel, dy)
    assert_close(actual, with_gradients(reference.lax_conv)(x, kernel, dy))
    plan = explain(x, kernel, algorithm="autotune")
    assert _autotune.measure.cache_info().misses == before + 3
    assert "measured, ms" in repr(plan)
    for step in plan.steps:
        assert {"xla", "im2col"} <= step.seconds.keys()
        assert step.seconds[step.lowering] == min(step.seconds.values())


@on_cpu
def test_autotune_skips_hopeless_candidates():
    plan = explain(shaped(1, 64, 32), shaped(4, 1, 32), groups=32, algorithm="autotune")
    assert not any({"xla", "im2col"} & step.seconds.keys() for step in plan.steps)


def test_autotune_follows_the_rules_where_it_cannot_measure(monkeypatch):
    f = jax.jit(functools.partial(conv, algorithm="autotune"))
    x, kernel = shaped(2, 13, 5), shaped(3, 5, 4)
    before = _autotune.measure.cache_info()
    jax.export.export(f, platforms=["tpu"])(x, kernel)
    jax.export.export(f)(shaped(*jax.export.symbolic_shape("n, 13, 5")), kernel)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert explain(x, kernel, algorithm="autotune") == explain(x, kernel)
    assert _autotune.measure.cache_info() == before


def test_xla_is_xla():
    f = functools.partial(conv, algorithm="xla")
    assert "convolution(" in compiled_text(f, shaped(2, 9, 9, 16), shaped(3, 3, 16, 16))
