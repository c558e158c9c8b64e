"""What is exported for an accelerator. `make h100` looks at what XLA then makes of it."""

import functools
import re
from collections import Counter

import jax
import pytest

import jaxconv
from benchmarks import contenders
from tests.helpers import cpu_mesh, shaped, with_gradients
from tests.reference import lax_conv

P = functools.partial
SUITE = {layer.name: contenders.sized(layer, 16) for layer in contenders.read_layers()}
CPU_TRICKS = {"while", "case", "gather", "scatter"}


def exported(f, *operands, platform="cuda"):
    return jax.export.export(jax.jit(f), platforms=[platform])(*operands).mlir_module()


def operations(text):
    return Counter(re.findall(r"(?<!#)stablehlo\.(\w+)", text))


def convolutions(text):
    text = text.replace(', mhlo.frontend_attributes = {jaxconv = "own"}', "")
    return Counter(re.findall(r"stablehlo.convolution\(.*?\) (.*) loc", text))


def operands(layer, dtype="bfloat16", sharding=None):
    pairs = zip(layer.shapes(), (sharding, None, sharding))
    return [jax.ShapeDtypeStruct(shape, dtype, sharding=each) for shape, each in pairs]


@pytest.mark.sample(7)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", SUITE)
def test_the_suite_has_the_convolutions_of_lax_or_else_no_loop(name, platform):
    layer = SUITE[name]
    forward = layer if layer.op == "conv" else layer.transposed()
    ours = exported(
        with_gradients(contenders.by_jaxconv(layer)), *operands(layer), platform=platform
    )
    theirs = exported(with_gradients(contenders.by_lax(forward)), *operands(forward))
    assert convolutions(ours) <= convolutions(theirs)
    dilated = max(layer.dilation) > 1  # A GPU gathers the columns for its kernel gradient.
    assert operations(ours).keys() & CPU_TRICKS <= ({"gather"} if dilated else set())
    if platform == "tpu" or (layer.groups == 1 and layer.kernel != layer.stride and not dilated):
        assert convolutions(ours) == convolutions(theirs) and convolutions(ours).total() == 3
        assert not operations(ours).keys() & {"pad", "slice"}
        assert "optimization_barrier" not in ours or jax.__version_info__ < (0, 12)


@pytest.mark.parametrize(
    ("dtype", "platform", "results"),
    [
        ("bfloat16", "cuda", ["bf16", "bf16", "bf16"]),
        ("float16", "cuda", ["f16", "f16", "f32"]),
        ("bfloat16", "tpu", ["bf16", "bf16", "f32"]),
    ],
)
def test_only_cudnn_rounds_the_parts_of_a_sum_and_only_to_bfloat16(dtype, platform, results):
    layer = SUITE["resnet_3x3_s2"]
    sharding = jax.NamedSharding(cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto), jax.P("a"))
    step = with_gradients(contenders.by_jaxconv(layer))
    text = exported(step, *operands(layer, dtype, sharding), platform=platform)
    assert sorted(re.findall(r"convolution.* -> tensor<\S*x(\w+)>", text)) == results


def test_the_input_gradient_of_lax_needs_no_pad_for_an_unread_tail():
    def f(x, kernel, dy):
        return jax.vjp(P(lax_conv, kernel=kernel, stride=(2, 2)), x)[1](dy)

    text = exported(jaxconv.swap(f), shaped(2, 8, 6, 3), shaped(1, 1, 3, 4), shaped(2, 4, 3, 4))
    assert "pad = [[0, 1], [0, 1]]" in text and "pad" not in operations(text)


def test_taps_that_read_only_padding_stay_in_the_call():
    f = P(jaxconv.conv, padding=12, dilation=12)
    assert "tensor<3x3x8x4xf32>) ->" in exported(f, shaped(2, 9, 30, 8), shaped(3, 3, 8, 4))


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_passes_are_slices_and_one_reduction(stride):
    f = P(jaxconv.conv, stride=stride, padding=3, groups=8, algorithm="depthwise")
    shapes = shaped(2, 20, 24, 8), shaped(7, 7, 1, 8), shaped(2, 20 // stride, 24 // stride, 8)
    text = exported(with_gradients(f), *shapes)
    found = operations(text)
    assert not found.keys() & {*CPU_TRICKS, "dot_general", "convolution"}
    # JAX 0.10 also writes out the sum over a channel multiplier of 1, which adds nothing.
    empty = re.findall(r"across dimensions = \[4\] : \(tensor<(?:\d+x){4}1xf32>", text)
    assert found["reduce"] - len(empty) == 1


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (16, 16), (31, 1)])
def test_patches_need_no_gather_unless_their_taps_are_too_many_to_slice(layout, kernel, stride):
    f = P(jaxconv.im2col, kernel_size=(kernel,) * 2, stride=stride, layout=layout)
    x = shaped(2, 64, 64, 64)
    text = exported(with_gradients(f), x, jax.eval_shape(f, x))
    assert not operations(text).keys() & (CPU_TRICKS if kernel == 3 else {"case", "scatter"})
    assert text.count("\n") < (400 if kernel == 3 else 2000)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_im2col_is_the_gather_and_the_gemm(platform):
    layer = SUITE["resnet_3x3_28"]
    step = with_gradients(contenders.by_jaxconv(layer, algorithm="im2col"))
    found = operations(exported(step, *operands(layer), platform=platform))
    assert [found[name] for name in ("gather", "dot_general", "convolution")] == [3, 3, 0]
    assert not found.keys() & {"while", "case"}


def test_older_jax_fuses_nothing_into_a_gpu_gemm():
    layer = SUITE["vit_patch16"]
    step = with_gradients(contenders.by_jaxconv(layer, algorithm="reshape"))
    found = operations(exported(step, *operands(layer, "float32")))
    assert found["dot_general"] == 3
    assert found["optimization_barrier"] == (6 if jax.__version_info__ < (0, 12) else 0)


@pytest.mark.parametrize(
    ("options", "axes"), [({}, 3), ({"exact": False}, 2), ({"algorithm": "xla"}, 2)]
)
def test_a_strided_axis_keeps_cudnn_from_its_fft(options, axes):
    shapes = shaped(2, 12, 13, 3), shaped(9, 8, 3, 4), shaped(2, 4, 6, 4)
    calls = convolutions(exported(with_gradients(P(jaxconv.conv, **options)), *shapes))
    assert len(calls) == 3
    for call in calls:
        assert re.findall(r"tensor<([^>]*)>", call)[-1].count("x") == axes + 2
        assert bool(re.search(r"(stride|dilate) = \[2, ", call)) == (axes == 3)


def test_a_grouped_layer_gives_up_the_fft_only_where_an_operand_is_not_finite():
    shapes = shaped(2, 12, 13, 6), shaped(9, 9, 3, 4), shaped(2, 4, 5, 4)
    text = exported(with_gradients(P(jaxconv.conv, groups=2)), *shapes)
    guarded = [bool(re.search(r"(stride|dilate) = \[2, ", call)) for call in convolutions(text)]
    assert sorted(guarded) == [False] * 3 + [True] * 3 and operations(text)["case"] == 3
