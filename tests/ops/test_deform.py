"""Deformable convolution against a NumPy loop, finite differences and ONNX."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import conv, deform_conv
from tests.helpers import assert_close, budget, cpu_mesh, on_cpu, random, shaped, with_gradients
from tests.onnx_cases import node_cases
from tests.reference import Windows, widen


def by_loop(x, kernel, offsets, mask, w, groups):
    x, kernel, offsets, mask = map(widen, (x, kernel, offsets, mask))
    mask = mask.reshape(*mask.shape[:-1], -1, *w.kernel)
    offsets = offsets.reshape(*mask.shape, len(w.size))
    count, y = mask.shape[len(w.size) + 1], np.zeros((len(x), *w.out, kernel.shape[-1]))
    for n, at, tap in itertools.product(range(len(x)), np.ndindex(w.out), np.ndindex(w.kernel)):
        sample = np.zeros((count, x.shape[-1] // count))
        base = (
            np.multiply(at, w.stride) + np.multiply(tap, w.dilation) - [lo for lo, _ in w.padding]
        )
        for g in range(count):
            point = base + offsets[n, *at, g, *tap]
            for pixel in itertools.product(*((math.floor(v), math.floor(v) + 1) for v in point)):
                if all(0 <= i < size for i, size in zip(pixel, w.size)):
                    share = np.prod(1 - np.abs(point - pixel)) * mask[n, *at, g, *tap]
                    sample[g] += share * x[n, *pixel].reshape(count, -1)[g]
        weights = kernel[tap].reshape(kernel.shape[-2], groups, -1)
        y[n, *at] += np.einsum("gc,cgo->go", sample.reshape(groups, -1), weights).ravel()
    return y


WINDOWS = {
    1: Windows((13,), (4,), (2,), (1,), ((3, 0),), ("zeros",)),
    2: Windows((6, 7), (2, 3), (1, 2), (2, 1), ((1, 0), (2, 1)), ("zeros",) * 2),
    3: Windows(
        (3, 4, 4), (2, 1, 2), (1, 2, 1), (1, 1, 2), ((0, 1), (0, 0), (1, 0)), ("zeros",) * 3
    ),
}


def problem(rng, rank, groups=2, offset_groups=3, dtype="float32", batch=2):
    w = WINDOWS[rank]
    samples = offset_groups * math.prod(w.kernel)
    shapes = [(batch, *w.size, 6), (*w.kernel, 6 // groups, 4)]
    shapes += [(batch, *w.out, samples * rank), (batch, *w.out, samples)]
    options = {"stride": w.stride, "padding": w.padding, "dilation": w.dilation, "groups": groups}
    return [random(rng, shape, dtype) for shape in shapes], functools.partial(
        deform_conv, **options
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("rank", "groups", "offset_groups", "workspace"),
    [(1, 1, 2, 1000), (2, 2, 3, 2000), (2, 2, 1, 4000), (3, 1, 1, None)],
)
def test_values_and_finite_differences(rng, x64, strict, rank, groups, offset_groups, workspace):
    operands, f = problem(rng, rank, groups, offset_groups, "float64")
    loop = functools.partial(by_loop, w=WINDOWS[rank], groups=groups)
    expected = loop(*operands)
    dy = random(rng, expected.shape, "float64")
    f = functools.partial(f, workspace=workspace)
    y, *grads = with_gradients(f)(*operands, dy)
    assert_close(y, expected, dtype="float64")
    for i, grad in enumerate(grads):
        step = 1e-6 * random(rng, grad.shape, "float64")
        up, down = (loop(*operands[:i], operands[i] + s, *operands[i + 1 :]) for s in (step, -step))
        np.testing.assert_allclose(
            np.sum(np.asarray(grad) * step), np.sum((up - down) * dy) / 2, rtol=1e-6
        )


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_zero_offsets_give_conv(rng, dtype):
    x, kernel = random(rng, (2, 3, 4, 6, 7), dtype), random(rng, (6, 2, 2, 3), dtype)
    options = {"padding": [(2, -1), (-2, 3)], "padding_mode": ["zeros", "reflect"], "groups": 2}
    plain = functools.partial(conv, layout="channels_first", **options)
    offsets, dy = np.zeros((2, 3, 12, 6, 6), np.float32), random(rng, (2, 3, 6, 6, 6), dtype)
    deformed = functools.partial(deform_conv, offsets=offsets, layout="channels_first", **options)
    assert_close(with_gradients(deformed)(x, kernel, dy), with_gradients(plain)(x, kernel, dy))


def test_wild_offsets_read_nothing(rng):
    (x, kernel, offsets, mask), f = problem(rng, 2)
    wild = rng.choice([np.inf, -np.inf, 1e30, -3e9, 2.0**31, 2.0**32], offsets.shape).astype(
        "float32"
    )
    step, dy = with_gradients(f), np.ones((2, *WINDOWS[2].out, 4), np.float32)
    for result in step(x, kernel, wild, mask, dy):
        np.testing.assert_array_equal(result, 0)
    offsets[1, 2, 3] = np.nan
    y = step(x, kernel, offsets, mask, dy)[0]
    assert np.argwhere(np.isnan(y).any(-1)).tolist() == [[1, 2, 3]]


@pytest.mark.sweep
def test_vmap_empty_batch_and_meshes(rng):
    (x, kernel, offsets, mask), f = problem(rng, 1, batch=4)
    f = functools.partial(f, workspace=2000)

    def grads(f):
        return jax.jit(jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1, 2, 3)))

    expected = grads(f)(x, kernel, offsets, mask)
    assert_close(grads(jax.vmap(f, (0, None, 0, 0)))(x, kernel, offsets, mask), expected)
    assert f(x[:0], kernel, offsets[:0]).shape == (0, 7, 4)
    specs = jax.P("data"), jax.P(), jax.P("data"), jax.P("data")
    with jax.set_mesh(cpu_mesh({"data": 4})):
        arrays = jax.device_put((x, kernel, offsets, mask), specs)
        for g in (f, jax.shard_map(f, in_specs=specs, out_specs=specs[0])):
            assert_close(grads(g)(*arrays), expected)


@pytest.mark.sweep
@on_cpu
def test_memory_is_bounded_backward_too():
    step = with_gradients(functools.partial(deform_conv, padding=2))
    x, kernel = shaped(4, 256, 256, 32), shaped(5, 5, 32, 32)
    compiled = step.lower(x, kernel, shaped(4, 256, 256, 50), shaped(4, 256, 256, 25), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 4 * x.size + 64e6


@on_cpu
@pytest.mark.by_version
def test_the_step_of_a_usual_layer_pays_no_page_faults():
    """glibc maps a buffer of 32 MiB or more afresh on each call."""
    step = with_gradients(functools.partial(deform_conv, padding=1))
    x, kernel, offsets = shaped(4, 56, 56, 64), shaped(3, 3, 64, 64), shaped(4, 56, 56, 18)
    program = step.lower(x, kernel, offsets, shaped(4, 56, 56, 9), x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**25


def test_errors(rng):
    (x, kernel, offsets, mask), f = problem(rng, 2)
    with pytest.raises(ValueError, match=r"offsets must be real and of shape \(2, 5, 4, 12\)"):
        f(x, kernel, offsets, offset_groups=1)
    with pytest.raises(ValueError, match="mask must be real and of shape"):
        f(x, kernel, offsets, mask[:1])
    with pytest.raises(ValueError, match="offset_groups=4 must divide the 6 channels"):
        f(x, kernel, np.zeros((2, 5, 4, 48), np.float32))
    with pytest.raises(ValueError, match="got complex64"):
        f(x, kernel, offsets * np.complex64(1j))
    with pytest.raises(ValueError, match="1 to 3 spatial axes"):
        deform_conv(*(np.ones(s) for s in [(1,) * 5, (1,) * 6, (1, 1, 1, 1, 4)]))
    with pytest.raises(ValueError, match="pixels or more in one example"):
        jax.eval_shape(deform_conv, shaped(2**29, 4), shaped(1, 4, 1), shaped(2**29, 4))


def test_overlapping_blocks_count_each_sample_once(rng):
    x, kernel, dy = (abs(random(rng, s)) for s in [(102, 1), (2, 1, 2), (101, 2)])
    offsets = np.full((101, 2), 0.25, np.float32)
    step, whole = (
        with_gradients(functools.partial(deform_conv, workspace=size)) for size in (512, None)
    )
    assert_close(step(x, kernel, offsets, dy), whole(x, kernel, offsets, dy))
    np.testing.assert_array_equal(step(x * np.inf, kernel, offsets, dy)[2], np.inf)
    np.testing.assert_array_equal(step(x, kernel, offsets, dy * np.inf)[2], np.inf)


@pytest.mark.sample(2)
@pytest.mark.parametrize("case", node_cases("DeformConv"), ids=lambda case: case.name)
def test_onnx(case):
    x, kernel, offsets, bias, mask = (*case.inputs, None, None)[:5]
    pads, groups = case.attributes["pads"], case.attributes.get("offset_group", 1)
    options = {"padding": list(zip(pads[:2], pads[2:])), "offset_groups": groups}
    y = deform_conv(x, kernel, offsets, mask, layout="channels_first", **options)
    assert_close(y if bias is None else y + bias[:, None, None], case.outputs[0])


@on_cpu
@pytest.mark.sweep
def test_slices_of_the_rows_of_one_large_example(rng, optimized):
    """Its offsets have over 2**22 values."""
    f = functools.partial(deform_conv, padding=[(2, 1), (1, 0)], padding_mode="reflect")
    shapes = [(700, 601, 1), (3, 2, 1, 2), (701, 601, 12), (701, 601, 6), (701, 601, 2)]
    operands = [random(rng, shape) for shape in shapes]
    with budget(2**40):
        expected = with_gradients(f)(*operands)
    with budget(10**7):
        assert_close(with_gradients(f)(*operands), expected, 1e-4)  # Some sum 400,000 terms.
