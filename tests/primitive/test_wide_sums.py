"""Sums of 16-bit floats are in float32: over taps, blocks, padding, halos, lanes and devices.

In bfloat16, 256 + 1 is 256. In float16, parts of 80,000 and -80,000 are infinities, and add to NaN.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxconv
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv.compat import torch as compat_torch
from tests.helpers import assert_close, budget, cpu_mesh, on_cpu, shaped, with_gradients

P = functools.partial


def half(values, *shape):
    return jnp.asarray(values, "float16").reshape(shape)


def assert_zero(a):
    np.testing.assert_array_equal(a, np.zeros(a.shape, "float16"), strict=True)


@pytest.mark.sample(3)
@pytest.mark.parametrize("algorithm", LOWERINGS)
def test_across_blocks(algorithm):
    x, kernel = jnp.ones((1, 2048, 1), "bfloat16"), jnp.ones((2, 1, 1), "bfloat16")
    stride = 2 if algorithm == "reshape" else 1
    f = P(jaxconv.conv, stride=stride, padding="SAME", algorithm=algorithm, workspace=1)
    grad = with_gradients(f)(x, kernel, x[:, ::stride])[2]
    assert_close(grad, np.full(kernel.shape, 2048 // stride), dtype="bfloat16")


@on_cpu
def test_across_slices_of_the_batch():
    f = P(jaxconv.conv, padding=(1,), padding_mode="reflect")
    with budget(24):
        plan = jaxconv.explain(X, KERNEL, **f.keywords)
        assert "batch slices" in plan.steps[2].rewrites
        assert_zero(with_gradients(f)(X, KERNEL, jnp.pad(DY, [(0, 0), (1, 1), (0, 0)]))[2])


@pytest.mark.sample(6)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("algorithm", ["im2col", "depthwise", "grouped", "planar", "xla"])
def test_across_taps_and_features(algorithm, stride):
    """Each half of the taps overflows, and so does each of the two features."""
    signs = np.repeat([1, -1], 8)
    options = {"stride": stride, "algorithm": algorithm, "workspace": 64}
    assert_zero(jaxconv.conv(half([400] * 40, 40, 1), half(200 * signs, 16, 1, 1), **options))
    for kernel in (np.outer(signs, [200, 200]), np.outer(signs**2, [200, -200])):
        x = jaxconv.conv_transpose(half([400] * 80, 40, 2), half(kernel, 16, 1, 2), **options)
        assert_zero(x[16:-16])


@pytest.mark.sample(1)
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_across_overlaps(layout):
    cols = jnp.ones((1024, 1024), "bfloat16")
    image = jaxconv.col2im(cols, (2047,), (1024,), layout=layout)
    assert image.max() == 1024
    mean = jaxconv.col2im(half([6e4] * 9, 3, 3), (5,), (3,), reduce="mean", layout=layout)
    np.testing.assert_array_equal(mean, 6e4)


@pytest.mark.parametrize("function", ["conv", "deform_conv"])
def test_across_padding(function):
    f = P(getattr(jaxconv, function), padding=[(1, 0)], padding_mode="replicate")
    f = P(f, offsets=jnp.zeros((2, 1))) if function == "deform_conv" else f
    assert_zero(with_gradients(f)(half(1, 1, 1), half(400, 1, 1, 1), half([200, -200], 2, 1))[1])


@pytest.mark.sample(2)
@pytest.mark.parametrize("workspace", [None, 1])
def test_deformable_samples_that_meet(workspace):
    x, kernel = jnp.ones((1000, 1), "bfloat16"), jnp.ones((1, 1, 1), "bfloat16")
    to_first = -jnp.arange(1000.0)[:, None]
    f = P(jaxconv.deform_conv, offsets=to_first, workspace=workspace)
    _, dx, dkernel = with_gradients(f)(x, kernel, x)
    assert (dx.dtype, dkernel.dtype) == ("bfloat16", "bfloat16")
    assert (dx[0, 0], dkernel[0, 0, 0]) == (1000, 1000)


X, DY = half([400] * 200, 2, 100, 1), half(np.repeat([2, -2], 100), 2, 100, 1)
KERNEL = half(1, 1, 1, 1)
LAYERS = {
    "conv": jaxconv.conv,
    "conv_transpose": jaxconv.conv_transpose,
    "deform_conv": lambda x, *a, **options: jaxconv.deform_conv(x, *a, 0 * x, **options),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", LAYERS)
def test_across_lanes(name):
    f = LAYERS[name]
    assert_zero(with_gradients(jax.vmap(f, (0, None)))(X, KERNEL, DY)[2])
    kernels = half([4e4, 4e4], 2, 1, 1, 1)
    assert_zero(with_gradients(jax.vmap(f, (None, 0)))(X[0] / 400, kernels, DY)[1])


@pytest.mark.parametrize("name", LAYERS)
def test_across_the_devices_of_shard_map(name):
    mesh, f = cpu_mesh({"a": 2}, AxisType.Auto), LAYERS[name]
    f = jax.shard_map(f, mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
    assert_zero(with_gradients(f)(X, KERNEL, DY)[2])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("algorithm", ["auto", "xla"])
def test_across_a_sharded_batch(algorithm, axis_type):
    x, dy = jax.device_put((X, DY), NamedSharding(cpu_mesh({"a": 2}, axis_type), jax.P("a")))
    step = with_gradients(P(jaxconv.conv, algorithm=algorithm))
    assert_zero(step(x, KERNEL, dy)[2])
    # Devices add what their products return, so the kernel's gradient must come out wide.
    for platform in ("cpu", "cuda"):
        grad = jax.jit(P(jaxconv.conv_kernel_grad, kernel_size=(1,), algorithm=algorithm))
        text = jax.export.export(grad, platforms=[platform])(x, dy).mlir_module()
        assert set(re.findall(r"(?:dot_general|convolution).* -> tensor<\S*x(\w+)>", text)) == {
            "f32"
        }


@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "float16"), ("cuda", "float32")])
def test_xla_gets_float32_unless_it_would_widen_by_itself(platform, dtype):
    f = jax.jit(P(jaxconv.conv, algorithm="xla", preferred_element_type="float16"))
    text = jax.export.export(f, platforms=[platform])(X.astype(dtype), KERNEL).mlir_module()
    assert re.search(r"convolution.* -> tensor<2x100x1xf32>", text)


@pytest.mark.sample(4)
@pytest.mark.parametrize("spec", [jax.P("a"), jax.P(None, "a")])
@pytest.mark.parametrize("function", [jaxconv.sharded_conv, jaxconv.sharded_conv_transpose])
def test_across_the_devices_of_sharded_conv(function, spec):
    f = P(function, mesh=cpu_mesh({"a": 2}, AxisType.Auto), spec=spec)
    shape = X.shape if spec[0] else (1, 200, 1)
    assert_zero(with_gradients(f)(X.reshape(shape), KERNEL, DY.reshape(shape))[2])


def test_across_halos():
    """Each pixel's two terms cancel, and for one pixel in four they are on different devices."""
    options = {"padding": [(1, 0)], "padding_mode": "circular"}
    options |= {"mesh": cpu_mesh({"a": 2}, AxisType.Auto), "spec": jax.P("a")}
    kernel, y = half([400, -400], 2, 1, 1), half([200] * 8, 8, 1)
    assert_zero(jaxconv.sharded_conv_transpose(y, kernel, **options))
    assert_zero(with_gradients(P(jaxconv.sharded_conv, **options))(y / 200, kernel, y)[1])


def test_two_kinds_of_16_bit_float_meet_in_float32():
    """The cotangent is beyond float16, and the kernel finer than bfloat16."""
    kernel, dy = half(1025 / 2**20, 1, 1, 1), jnp.full((1, 1), 2**20, "bfloat16")
    f = P(jaxconv.conv, preferred_element_type="bfloat16")
    assert with_gradients(f)(half(0, 1, 1), kernel, dy)[1] == 1025


def test_offsets_that_lanes_share():
    def f(offsets, kernels):
        return jax.vmap(lambda k: jaxconv.deform_conv(half([0, 400], 2, 1), k, offsets))(kernels)

    dy = half([1, 0, -1, 0], 2, 2, 1)
    assert_zero(with_gradients(f)(half([0.5, 0], 2, 1), half([200, 200], 2, 1, 1, 1), dy)[1])


def test_the_gradient_of_a_bias():
    dy = half(np.repeat([400, -400], 1000), 1, 1, 2000)
    assert_zero(with_gradients(compat_torch.conv1d)(dy, KERNEL, half(0, 1), dy)[3])


def test_products_and_residuals_stay_narrow():
    x, kernel = shaped(2, 9, 32, dtype="bfloat16"), shaped(3, 32, 32, dtype="bfloat16")
    f = P(jaxconv.conv, padding="SAME", algorithm="xla")
    text = jax.export.export(with_gradients(f), platforms=["cuda"])(x, kernel, x).mlir_module()
    passes = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert [line.count("xbf16>") for line in passes] == [3, 3, 3]
    split = P(jaxconv.sharded_conv, mesh=cpu_mesh({"a": 3}, AxisType.Auto), spec=jax.P(None, "a"))
    for g in (f, P(split, padding="SAME")):
        saved = jax.tree.leaves(jax.eval_shape(lambda *a, g=g: jax.vjp(g, *a)[1], x, kernel))
        assert {a.dtype.name for a in saved if a.size > 100} == {"bfloat16"}
