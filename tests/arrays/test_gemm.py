import functools

import jax
import pytest

from jaxconv import conv, conv_kernel_grad, conv_transpose
from tests import reference
from tests.helpers import assert_close, random, shaped

MIXES = [("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8"), ("int8", "int8")]


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("algorithm", "first", "second"),
    [("im2col", *mix) for mix in MIXES]
    + [(name, *mix) for name in ("auto", "planar", "polyphase", "xla") for mix in MIXES[:2]],
)
def test_bytes_in_any_mix_are_exact(rng, algorithm, first, second):
    w = reference.Windows((9, 8), (3, 2), (2, 1), (1, 2), ((2, 1), (1, 0)), ("zeros",) * 2)
    x, kernel = random(rng, (2, *w.size, 40), first), random(rng, (*w.kernel, 20, 6), second)
    dy, other_dy = (random(rng, (2, *w.out, 6), dtype) for dtype in (first, second))
    options = {"stride": w.stride, "padding": w.padding, "dilation": w.dilation, "groups": 2}
    options |= {"preferred_element_type": "int32", "algorithm": algorithm, "workspace": 3000}
    y, dx = conv(x, kernel, **options), conv_transpose(dy, kernel, output_shape=w.size, **options)
    dkernel = conv_kernel_grad(x, other_dy, w.kernel, **options)
    assert_close((y, dx), reference.passes(x, kernel, dy, w, 2)[:2])
    assert_close(dkernel, reference.passes(x, kernel, other_dy, w, 2)[2])


def gemm_operands(platform, first, second, result, algorithm):
    f = functools.partial(conv, preferred_element_type=result, algorithm=algorithm)
    operands = shaped(4, 28, 28, 128, dtype=first), shaped(3, 3, 128, 128, dtype=second)
    text = jax.export.export(jax.jit(f), platforms=[platform])(*operands).mlir_module()
    products = ("stablehlo.dot_general", "stablehlo.convolution")
    (line,) = (line for line in text.splitlines() if any(name in line for name in products))
    return line.split(" : ")[-1].split("->")[0]


@pytest.mark.parametrize(("first", "second"), MIXES)
def test_bytes_in_any_mix_are_multiplied_as_int8(first, second):
    assert gemm_operands("cpu", first, second, "int32", "auto").count("xi8>") == 2


@pytest.mark.parametrize(("platform", "name"), [("cpu", "f32"), ("cuda", "bf16")])
def test_bfloat16_reaches_the_gemm_where_there_are_matrix_units(platform, name):
    operands = gemm_operands(platform, "bfloat16", "bfloat16", "float32", "im2col")
    assert operands.count(f"x{name}>") == 2


@pytest.mark.parametrize(("first", "second"), MIXES)
def test_bytes_stay_out_of_a_gpus_int8_gemm_which_can_be_wrong(first, second):
    assert gemm_operands("cuda", first, second, "int32", "auto").count("xi32>") == 2
