"""Every lowering against the NumPy loop and lax, on random problems."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings

import jaxconv
from jaxconv._lowerings.registry import LOWERINGS
from tests import reference
from tests.cases import Case, pick, seeds
from tests.helpers import assert_close, planned_for, random, with_gradients

pytestmark = pytest.mark.usefixtures("strict")


def draw(rng, rank, algorithm, dtype):
    case = Case.draw(rng, rank, algorithm)
    w, groups = case.windows, 1 if "winograd" in algorithm else pick(rng, [1, 1, 2, 3])
    widths = {"depthwise": [1], "grouped": [1, 2, 3]}.get(algorithm, [1, 2, 3, 17])
    c, o = pick(rng, widths), pick(rng, [1, 2, 4])
    x, dy = case.values(rng, w.size, groups * c, dtype), case.values(rng, w.out, groups * o, dtype)
    kernel = random(rng, (*w.kernel, c, groups * o), dtype)
    workspace = pick(rng, [1, 700, 5000, 2**30])
    case.options.update(groups=groups, algorithm=algorithm, workspace=workspace)
    return case, x, kernel, dy


def three_passes(case, x, kernel, dy, **options):
    @jax.jit
    def run(x, kernel, dy):
        return (
            jaxconv.conv(x, kernel, **case.options, **options),
            jaxconv.conv_transpose(
                dy, kernel, output_shape=case.windows.size, **case.options, **options
            ),
            jaxconv.conv_kernel_grad(x, dy, case.windows.kernel, **case.options, **options),
        )

    return run(case.image(x), case.kernel(kernel), case.image(dy))


@pytest.mark.sample(10)
@pytest.mark.parametrize("rank", [1, 2, 3, 4])
@pytest.mark.parametrize("algorithm", ["auto", *LOWERINGS])
@settings(max_examples=2)
@given(seed=seeds)
def test_values_and_gradients(algorithm, rank, seed):
    rng = np.random.default_rng([seed, rank, *algorithm.encode()])
    case, x, kernel, dy = draw(rng, rank, algorithm, "float32")
    groups = case.options["groups"]
    conv = functools.partial(jaxconv.conv, **case.options)
    actual = with_gradients(conv)(case.image(x), case.kernel(kernel), case.image(dy))
    assert_close(actual, case.passes(reference.passes(x, kernel, dy, case.windows, groups)))
    by_lax = functools.partial(reference.lax_conv_on, w=case.windows, groups=groups)
    with jax.default_device("cpu"):  # On a GPU, lax has no fourth axis.
        assert_close(actual, case.passes(with_gradients(by_lax)(x, kernel, dy)))


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("platform", "algorithm"), [("tpu", "auto"), *(("gpu", name) for name in ["auto", *LOWERINGS])]
)
@settings(max_examples=3)
@given(seed=seeds)
def test_the_accelerators_forms(platform, algorithm, seed):
    rng = np.random.default_rng([seed, *platform.encode(), *algorithm.encode()])
    case, x, kernel, dy = draw(rng, pick(rng, [1, 2, 2, 3]), algorithm, "float32")
    with planned_for(platform):
        actual = three_passes(case, x, kernel, dy)
    expected = reference.passes(x, kernel, dy, case.windows, case.options["groups"])
    assert_close(actual, case.passes(expected))


@pytest.mark.sample(2)
@pytest.mark.parametrize("workspace", [900, 2**30])
@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("algorithm", ["im2col", "planar"])
def test_few_features_at_unit_stride(rng, algorithm, groups, workspace):
    """Here the forward pass runs as a GEMM and then col2im."""
    w = reference.Windows((9, 11), (4, 2), (1, 1), (1, 3), ((5, -1), (-1, 3)), ("zeros",) * 2)
    x, dy = random(rng, (2, *w.size, 9 * groups)), random(rng, (2, *w.out, 2 * groups))
    kernel = random(rng, (*w.kernel, 9, 2 * groups))
    options = {"padding": w.padding, "dilation": w.dilation, "groups": groups}
    conv = functools.partial(jaxconv.conv, algorithm=algorithm, workspace=workspace, **options)
    assert_close(with_gradients(conv)(x, kernel, dy), reference.passes(x, kernel, dy, w, groups))


DTYPES = ["float16", "bfloat16", "float64", "complex64", "int8"]


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("algorithm", "dtype"),
    [(a, d) for a in LOWERINGS for d in DTYPES if LOWERINGS[a].exact or d != "int8"],
)
@settings(max_examples=1)
@given(seed=seeds)
def test_dtypes(x64, algorithm, dtype, seed):
    rng = np.random.default_rng([seed, *dtype.encode(), *algorithm.encode()])
    case, x, kernel, dy = draw(rng, pick(rng, [1, 2]), algorithm, dtype)
    result = "int32" if dtype == "int8" else dtype
    actual = three_passes(case, x, kernel, dy, preferred_element_type=result)
    expected = reference.passes(x, kernel, dy, case.windows, case.options["groups"])
    assert_close(actual, case.passes(expected), dtype=result)


@settings(max_examples=4)
@given(seed=seeds)
def test_adjoint_identity(x64, seed):
    rng = np.random.default_rng(seed)
    case, x, kernel, dy = draw(rng, pick(rng, [1, 2, 3]), "auto", "complex128")
    y, dx, dk = map(np.asarray, three_passes(case, x, kernel, dy))
    form = (y * case.image(dy)).sum()
    np.testing.assert_allclose((dx * case.image(x)).sum(), form, rtol=1e-10)
    np.testing.assert_allclose((dk * case.kernel(kernel)).sum(), form, rtol=1e-10)


@pytest.mark.sample(1)
@pytest.mark.parametrize("algorithm", ["im2col", "depthwise", "grouped"])
@pytest.mark.parametrize("stride", [1, 2])
def test_kernels_with_too_many_taps_to_unroll(rng, algorithm, stride):
    w = reference.Windows((19, 23), (17, 14), (stride, 1), (1, 1), ((3, 1), (0, 2)), ("zeros",) * 2)
    x, kernel = random(rng, (2, *w.size, 3)), random(rng, (*w.kernel, 1, 6))
    dy = random(rng, (2, *w.out, 6))
    conv = functools.partial(
        jaxconv.conv, stride=w.stride, padding=w.padding, groups=3, algorithm=algorithm
    )
    assert_close(with_gradients(conv)(x, kernel, dy), reference.passes(x, kernel, dy, w, 3))
