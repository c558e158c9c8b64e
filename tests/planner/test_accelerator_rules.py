"""What a GPU and a TPU pick, and that each pick is right. Any device can run their plans."""

import functools
import re

import jax
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv._planner import rules as all_rules
from jaxconv.compat import lax as compat_lax
from tests import reference
from tests.helpers import assert_close, cpu_mesh, planned_for, random, shaped, with_gradients

P = functools.partial
pytestmark = pytest.mark.usefixtures("strict")


def windows(size, kernel, stride=1, dilation=1, padding=(1, 1), mode="zeros"):
    stride, dilation = (v if isinstance(v, tuple) else (v,) * len(size) for v in (stride, dilation))
    return reference.Windows(
        size, kernel, stride, dilation, (padding,) * len(size), (mode,) * len(size)
    )


def options_of(w, groups):
    window = {"stride": w.stride, "padding": w.padding, "dilation": w.dilation}
    return window | {"padding_mode": w.modes, "groups": groups}


def arrays(rng, w, channels, features, groups=1, dtype="float32", batch=2):
    kernel = (*w.kernel, channels // groups, features)
    shapes = (batch, *w.size, channels), kernel, (batch, *w.out, features)
    return [random(rng, shape, dtype) for shape in shapes]


DENSE, PATCHES = windows((8, 7), (3, 2), 2), windows((8, 9), (4, 3), (4, 3), padding=(0, 0))
BOTH, RANK_4 = windows((17,), (3,), 2, 3), windows((3, 2, 4, 2), (2, 1, 3, 2), padding=(0, 1))
BY_XLA, DEPTHWISE, GATHER = "xla xla xla", "depthwise depthwise depthwise", "im2col im2col im2col"
BUT_THE_KERNEL = "depthwise depthwise xla"

# windows, channels, features, groups, dtype, a GPU's three lowerings, a TPU's
LAYERS = {
    "dense": (DENSE, 3, 4, 1, "float32", BY_XLA, BY_XLA),
    "grouped": (DENSE, 6, 4, 2, "bfloat16", BY_XLA, BY_XLA),
    "reflected": (windows((8,), (4,), mode="reflect"), 3, 4, 1, "float16", BY_XLA, BY_XLA),
    "complex": (DENSE, 3, 4, 1, "complex64", BY_XLA, BY_XLA),
    "float64": (DENSE, 3, 4, 1, "float64", BY_XLA, GATHER),
    "few patches": (PATCHES, 3, 4, 1, "float32", "xla reshape reshape", BY_XLA),
    "dilated": (windows((8, 7), (3, 2), 1, (2, 3)), 3, 4, 1, "float32", "xla xla im2col", BY_XLA),
    "large": (windows((12, 13), (9, 8)), 3, 4, 1, "float32", BY_XLA, BY_XLA),
    "depthwise": (DENSE, 32, 32, 32, "bfloat16", DEPTHWISE, BY_XLA),
    "depthwise 5x5": (windows((8, 7), (5, 5)), 32, 32, 32, "float32", BY_XLA, BY_XLA),
    "dilated 3x3": (windows((8, 7), (3, 3), 1, (2, 3)), 32, 32, 32, "float32", DEPTHWISE, BY_XLA),
    "causal": (windows((9,), (4,), padding=(3, 0)), 32, 32, 32, "float32", DEPTHWISE, BY_XLA),
    "few channels": (DENSE, 3, 3, 3, "float32", BUT_THE_KERNEL, BY_XLA),
    "multiplier": (windows((8, 7), (3, 3)), 32, 64, 32, "float32", BUT_THE_KERNEL, BY_XLA),
    "3-D": (windows((4, 3, 5), (2, 1, 3)), 32, 32, 32, "float32", BUT_THE_KERNEL, BY_XLA),
    "long": (windows((50,), (34,)), 32, 32, 32, "float32", BUT_THE_KERNEL, BY_XLA),
    "longer": (windows((90,), (74,)), 3, 3, 3, "float32", BY_XLA, BY_XLA),
    # What cuDNN refuses.
    "int8": (DENSE, 3, 4, 1, "int8", GATHER, BY_XLA),
    "int32 patches": (PATCHES, 6, 4, 2, "int32", "reshape reshape reshape", BY_XLA),
    "int16 long": (windows((90,), (76,), 3), 2, 4, 2, "int16", DEPTHWISE, BY_XLA),
    "4-D": (RANK_4, 3, 4, 1, "float32", GATHER, BY_XLA),
    "strided and dilated": (BOTH, 3, 4, 1, "bfloat16", GATHER, BY_XLA),
    "the same in float32": (BOTH, 3, 4, 1, "float32", "xla xla im2col", BY_XLA),
}


@pytest.mark.sample(7)
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("name", LAYERS)
def test_picks_and_results(rng, ran, name, platform):
    w, channels, features, groups, dtype, *expected = LAYERS[name]
    options, result = options_of(w, groups), "int32" if "int" in dtype else dtype
    options["preferred_element_type"] = result
    if platform == "tpu" and jax.default_backend() == "gpu" and expected[0] != BY_XLA:
        pytest.skip("cuDNN may refuse it")

    def passes(x, kernel, dy):
        return (
            jaxconv.conv(x, kernel, **options),
            jaxconv.conv_transpose(dy, kernel, output_shape=w.size, **options),
            jaxconv.conv_kernel_grad(x, dy, w.kernel, **options),
        )

    with jax.enable_x64(dtype == "float64"), planned_for(platform):
        operands = arrays(rng, w, channels, features, groups, dtype)
        actual = jax.jit(passes)(*operands)
    assert [plan.lowering for plan in ran] == expected[platform == "tpu"].split()
    wanted = reference.passes(*operands, w, groups)
    wanted = [a.astype(result) for a in wanted] if "int" in dtype else wanted
    assert_close(actual, wanted, dtype=result)


@pytest.mark.parametrize(
    ("w", "channels", "groups", "expected"),
    [
        (DENSE, 3, 1, "im2col"),
        (windows((8, 7), (1, 1), padding=(0, 0)), 3, 1, "reshape"),
        (windows((8, 7), (5, 4)), 36, 36, "depthwise"),
        (windows((8, 7), (3, 3)), 36, 36, "xla"),
    ],
)
def test_per_example_gradients(rng, ran, w, channels, groups, expected):
    x, kernel, dy = arrays(rng, w, channels, 36, groups, batch=3)
    step = jax.vmap(with_gradients(P(jaxconv.conv, **options_of(w, groups))), (0, None, 0))
    with planned_for("gpu"):
        actual = jax.jit(step)(x, kernel, dy)[2]
    assert ran[-1].lowering == expected
    each = (reference.passes(a[None], kernel, b[None], w, groups)[2] for a, b in zip(x, dy))
    assert_close(actual, np.stack(list(each)))


@pytest.mark.parametrize(
    ("platform", "holes", "padding", "expected"),
    [
        ("gpu", (2, 1), (2, 1), "xla"),
        ("gpu", (7, 5), (2, 1), "polyphase"),
        ("tpu", (7, 5), (2, 1), "xla"),
        ("tpu", (2, 3), (-1, 6), "polyphase"),  # XLA is wrong for some negative padding.
    ],
)
def test_an_input_with_holes(rng, ran, platform, holes, padding, expected):
    size = tuple((n - 1) * gap + 1 for n, gap in zip((5, 4), holes))
    w = windows(size, (4, 3), (3, 2), padding=padding)
    spread, kernel, dy = arrays(rng, w, 4, 6, 2)
    filled = np.s_[:, :: holes[0], :: holes[1]]
    x = spread[filled].copy()
    spread[:], spread[filled] = 0, x
    window = (w.stride, w.padding, holes, None, ("NHWC", "HWIO", "NHWC"), 2)
    step = with_gradients(lambda *a: compat_lax.conv_general_dilated(*a, *window))
    with planned_for(platform):
        program = step.lower(x, kernel, dy)
    assert [plan.lowering for plan in ran] == 3 * [expected]
    assert "stablehlo.while" not in program.as_text()
    y, dx, dkernel = reference.passes(spread, kernel, dy, w, 2)
    assert_close(program.compile()(x, kernel, dy), (y, dx[filled], dkernel))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_naming_the_gather_keeps_xla_from_an_input_with_holes(platform):
    window = {"window_strides": (3,), "padding": [(1, 1)], "lhs_dilation": (2,)}
    f = jax.jit(P(compat_lax.conv_general_dilated, **window, algorithm="im2col"))
    exported = jax.export.export(f, platforms=[platform])(shaped(2, 3, 9), shaped(4, 3, 5))
    assert "stablehlo.convolution" not in exported.mlir_module()


@pytest.mark.parametrize(
    ("batch", "spec", "channels", "groups", "expected"),
    [
        ((4,), ("a",), 3, 1, BY_XLA),
        ((2, 3), ("a",), 3, 1, BY_XLA),
        ((4,), ("a",), 6, 6, "depthwise depthwise xla"),
        # XLA would all-gather these.
        ((3, 2), (None, "a"), 3, 1, GATHER),
        ((4,), ("a",), 4, 2, "im2col im2col xla"),
    ],
)
def test_a_sharded_batch_stays_sharded(rng, ran, batch, spec, channels, groups, expected):
    x, kernel, dy = arrays(rng, DENSE, channels, 6, groups, batch=np.prod(batch))
    sharding = jax.NamedSharding(cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto), jax.P(*spec))
    images = jax.device_put([a.reshape(*batch, *a.shape[1:]) for a in (x, dy)], sharding)
    step = with_gradients(P(jaxconv.conv, **options_of(DENSE, groups)))
    with planned_for("gpu"):
        program = step.lower(images[0], kernel, images[1]).compile()
    assert sorted(plan.lowering for plan in ran) == sorted(expected.split())
    assert not re.search("all-gather|all-to-all", program.as_text())
    actual = program(images[0], kernel, images[1])
    wanted = reference.passes(x, kernel, dy, DENSE, groups)
    assert_close(actual, [e.reshape(a.shape) for a, e in zip(actual, wanted)])


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_a_dot_algorithm_goes_to_a_gemm(platform):
    options = {"precision": lax.DotAlgorithmPreset.F32_F32_F32, "platform": platform}
    plan = jaxconv.explain(shaped(2, 9, 4), shaped(3, 4, 5), **options)
    assert {step.lowering for step in plan.steps} == {"im2col"}


def test_what_cudnn_refuses_is_not_sent_to_it_by_name_either():
    x, kernel = shaped(2, 9, 4, dtype="int8"), shaped(3, 4, 5, dtype="int8")
    plan = jaxconv.explain(x, kernel, algorithm="xla", platform="gpu")
    assert {step.lowering for step in plan.steps} == {"im2col"}


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_the_gather_keeps_within_the_workspace(platform):
    x, kernel = shaped(512, 56, 56, 64), shaped(3, 3, 64, 64)
    for workspace, cap in [(None, 2**30), (2**24, 2**24)]:
        options = {"algorithm": "im2col", "platform": platform, "workspace": workspace}
        for step in jaxconv.explain(x, kernel, **options).steps:
            assert step.lowering == "im2col" and cap / 2 < step.workspace <= cap


@pytest.mark.parametrize("rules", [all_rules.GPU, all_rules.TPU])
def test_no_rule_picks_a_form_that_is_made_for_a_cpu(rules):
    assert not {rule.lowering for rule in rules} & {"planar", "grouped", "winograd"}
