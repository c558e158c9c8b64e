"""A kernel is read as it is stored, in any order of axes and flipped or not."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv._ops.arguments import Compute, layer_problem
from jaxconv._ops.conv import run_pass
from jaxconv._spec.kernel_form import KernelForm
from jaxconv.compat import lax as compat_lax
from tests import reference
from tests.helpers import (
    assert_close,
    compiled_text,
    on_cpu,
    planned_for,
    random,
    shaped,
    with_gradients,
)
from tests.layers import LAYERS

ORDERS = list(map("".join, itertools.permutations("KCO")))


def stored(kernel, form):
    """From `(*K, C, O)`, by NumPy."""
    kernel = kernel[::-1, ::-1] if form.flipped else kernel
    return np.einsum("hwCO->" + form.order.replace("K", "hw"), kernel)


def check(rng, form, algorithm, kernel, stride, groups, batch):
    w = reference.Windows((5, 7), kernel[:2], stride, (1, 1), ((1, 0), (1, 1)), ("zeros",) * 2)
    x, dy = random(rng, (batch, 5, 7, kernel[2] * groups)), random(rng, (batch, *w.out, kernel[3]))
    kernel = random(rng, kernel)
    compute = Compute.parse(groups, None, None, algorithm, None, True)
    p, axes = layer_problem(x, kernel, (stride, w.padding, 1, "zeros"), "channels_last", compute)
    # The outer `jit` would hide a change of platform.
    f = functools.partial(run_pass.__wrapped__, p.replace(kernel_form=form), axes)
    y, dx, dw = reference.passes(x, kernel, dy, w, groups)
    assert_close(with_gradients(f)(x, stored(kernel, form), dy), (y, dx, stored(dw, form)))


@pytest.mark.sample(6)
@pytest.mark.parametrize("algorithm", sorted(LAYERS.keys() - {"autotune"}))
@pytest.mark.parametrize("form", [KernelForm("OCK"), KernelForm("KOC", True)])
def test_every_lowering_takes_an_unusual_kernel(rng, form, algorithm):
    check(rng, form, algorithm, *LAYERS[algorithm], 2)


@pytest.mark.sample(12)
@pytest.mark.parametrize("algorithm", ["im2col", "xla", "onednn"])
@pytest.mark.parametrize("stride", [(1, 1), (2, 3)])
@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_a_kernel_larger_than_the_images(rng, order, flipped, stride, algorithm):
    check(rng, KernelForm(order, flipped), algorithm, (2, 6, 48, 40), stride, 1, 1)


@pytest.mark.sample(2)
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("form", [KernelForm("OCK"), KernelForm("KOC", True)])
def test_an_accelerators_plans(rng, form, groups):
    with planned_for("gpu"):
        check(rng, form, "auto", (2, 3, 4, 6), (2, 1), groups, 2)


@pytest.mark.sample(2)
@pytest.mark.parametrize("in_axes", [(None, 2, 0), (1, None, 0), (0, 3, 0)])
@pytest.mark.parametrize("kernel", ["HWIO", "OIHW"])
def test_vmap_of_a_transposed_layer_and_its_gradients(rng, kernel, in_axes):
    shapes = [(2, 3, 4, 5), [{"H": 2, "W": 3, "I": 5, "O": 6}[c] for c in kernel], (2, 6, 8, 6)]
    arrays = [
        random(rng, shape if axis is None else np.insert(shape, axis, 3))
        for shape, axis in zip(shapes, in_axes)
    ]
    options = {"strides": (2, 2), "padding": "SAME", "dimension_numbers": ("NHWC", kernel, "NHWC")}
    ours, theirs = (
        jax.vmap(with_gradients(functools.partial(m.conv_transpose, **options)), in_axes)(*arrays)
        for m in (compat_lax, lax)
    )
    assert_close(ours, theirs)


def copies_of(kernel, f, x):
    """The operations in the compiled program that store as many elements as the kernel has."""
    text = re.sub(r"^%(fused|wrapped)_.*?^}", "", compiled_text(f, x, kernel), flags=re.M | re.S)
    found = re.findall(r"= f32\[([\d,]+)\]\S* (?:fusion|copy)\(", text)
    return [shape for shape in found if np.int64(shape.split(",")).prod() >= kernel.size // 4]


def upsampling(module, **options):
    return functools.partial(module.conv_transpose, strides=(2, 2), padding="SAME", **options)


OIHW = functools.partial(lax.conv, window_strides=(1, 1), padding="SAME")
ONE_EXAMPLE = {
    "Flax's ConvTranspose": (jaxconv.swap(upsampling(lax)), (1, 4, 4, 1024), (4, 4, 1024, 512)),
    "a vocoder's": (
        jaxconv.swap(functools.partial(lax.conv_transpose, strides=(8,), padding="SAME")),
        (1, 32, 512),
        (16, 512, 256),
    ),
    "transpose_kernel": (
        upsampling(compat_lax, transpose_kernel=True),
        (1, 4, 4, 512),
        (4, 4, 256, 512),
    ),
    "two flips under swap": (
        jaxconv.swap(upsampling(lax, transpose_kernel=True)),
        (1, 4, 4, 512),
        (4, 4, 256, 512),
    ),
    "OIHW under swap": (jaxconv.swap(OIHW), (1, 512, 4, 4), (512, 512, 3, 3)),
    "PyTorch's": (jaxconv.compat.torch.conv2d, (1, 512, 6, 6), (512, 512, 3, 3)),
    "PyTorch's transposed": (
        functools.partial(jaxconv.compat.torch.conv_transpose2d, stride=2),
        (1, 512, 4, 4),
        (512, 256, 4, 4),
    ),
}


@on_cpu
@pytest.mark.by_version
@pytest.mark.sample(7)
@pytest.mark.parametrize("name", ONE_EXAMPLE)
def test_one_example_costs_no_copy_of_a_large_kernel(name, each_cpu_plan):
    f, x, kernel = ONE_EXAMPLE[name]
    assert not copies_of(shaped(*kernel), lambda *a: f(*a), shaped(*x))


@on_cpu
@pytest.mark.by_version
@pytest.mark.parametrize("dilation", [(1,), (8,)])
def test_xla_gets_one_copy_of_a_channels_first_kernel(dilation):
    def f(x, kernel):
        options = {"lhs_dilation": dilation, "algorithm": "xla"}
        return compat_lax.conv_general_dilated(x, kernel, (1,), [(11, 11)], **options)

    assert len(copies_of(shaped(256, 512, 16), f, shaped(1, 512, 32))) == 1


def test_explain_counts_the_copies_of_channels_first():
    x, kernel = jnp.ones((2, 8, 5, 7)), jnp.ones((8, 1, 3, 2))
    options = {"layout": "channels_first", "groups": 8, "algorithm": "depthwise", "platform": "cpu"}
    for step in jaxconv.explain(x, kernel, **options).steps:
        assert step.rewrites == ("images transposed", "kernel reordered")
        assert step.copies == x.nbytes + kernel.nbytes + 4 * 2 * 8 * 3 * 6
