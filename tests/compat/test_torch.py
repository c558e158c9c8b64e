"""`jaxconv.compat.torch` against the real PyTorch, on random calls."""

import functools
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxconv.compat import torch as ours
from tests import reference
from tests.cases import pick
from tests.helpers import assert_close, random, with_gradients


@pytest.fixture
def compare(rng):
    torch = pytest.importorskip("torch")

    def run(name, operands, *args):
        tensors = [torch.tensor(a, requires_grad=True) for a in operands]
        result = getattr(torch.nn.functional, name)(*tensors, *args)
        cotangent = random(rng, result.shape)
        expected = result.detach(), *torch.autograd.grad(result, tensors, torch.tensor(cotangent))
        actual = with_gradients(lambda *a: getattr(ours, name)(*a, *args))(*operands, cotangent)
        assert_close(actual, [t.numpy() for t in expected])
        return np.asarray(actual[0])

    return run


def ints(rng, low, high, rank):
    """An option as PyTorch users write it: one int, or one per axis."""
    values = tuple(map(int, rng.integers(low, high + 1, rank)))
    return pick(rng, [values, values, values[0]])


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(9))
def test_conv(compare, seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    groups, padding = pick(rng, [1, 2]), pick(rng, ["same", "valid", ints(rng, 0, 3, rank), (1,)])
    x = random(rng, (*pick(rng, [(), (2,)]), 2 * groups, *rng.integers(7, 10, rank)))
    operands = (
        x,
        random(rng, (3 * groups, 2, *rng.integers(1, 5, rank))),
        random(rng, (3 * groups,)),
    )
    stride = 1 if padding == "same" else ints(rng, 1, 3, rank)
    compare(f"conv{rank}d", operands, stride, padding, ints(rng, 1, 2, rank), groups)


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(9))
def test_conv_transpose(compare, seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    groups, stride, dilation = pick(rng, [1, 2]), ints(rng, 1, 3, rank), ints(rng, 1, 3, rank)
    extra = rng.integers(0, np.maximum(stride, dilation), rank).tolist()
    x = random(rng, (*pick(rng, [(), (2,)]), 2 * groups, *rng.integers(5, 7, rank)))
    operands = (
        x,
        random(rng, (2 * groups, 3, *rng.integers(1, 4, rank))),
        random(rng, (3 * groups,)),
    )
    compare(
        f"conv_transpose{rank}d", operands, stride, ints(rng, 0, 2, rank), extra, groups, dilation
    )


def test_a_wholly_cropped_result_is_empty(rng):
    operands = random(rng, (2, 2, 3)), random(rng, (2, 3, 2)), random(rng, (3,))
    f = functools.partial(ours.conv_transpose1d, padding=2)
    y, *grads = with_gradients(f)(*operands, np.zeros((2, 3, 0), np.float32))
    assert y.shape == (2, 3, 0)
    assert_close(grads, list(map(np.zeros_like, operands)))
    with pytest.raises(ValueError, match="crops the whole result"):
        f(*operands, padding=3)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_planning_options_are_passed_on(name):
    def text(**options):
        return jax.jit(functools.partial(getattr(ours, name), **options)).lower(X, W).as_text()

    assert "stablehlo.convolution" in text(algorithm="xla")
    assert "stablehlo.while" in text(algorithm="im2col", workspace=1)
    assert "stablehlo.while" not in text(algorithm="im2col")


def test_output_padding_may_reach_the_dilation(compare, rng):
    operands = random(rng, (1, 2, 5)), random(rng, (2, 3, 2))
    assert compare("conv_transpose1d", operands, None, 1, 0, 2, 1, 3).shape == (1, 3, 10)


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(4))
def test_unfold_and_fold(compare, seed):
    rng = np.random.default_rng(seed)
    window = [ints(rng, low, high, 2) for low, high in [(1, 4), (1, 2), (0, 2), (1, 3)]]
    columns = compare("unfold", [random(rng, (*[(), (2,)][seed % 2], 3, 7, 9))], *window)
    compare("fold", [random(rng, columns.shape)], (7, 9), *window)


@pytest.mark.parametrize(("size", "kernel"), [((9,), (4,)), ((4, 5, 6), 2)])
def test_unfold_and_fold_in_other_ranks(rng, size, kernel):
    rank, x = len(size), random(rng, (2, *size, 3))
    taps = tuple(np.broadcast_to(kernel, rank))
    w = reference.Windows(size, taps, (2,) * rank, (1,) * rank, ((1, 1),) * rank, ("zeros",) * rank)
    expected = reference.im2col(x, w)
    columns = ours.unfold(np.moveaxis(x, -1, 1), kernel, padding=1, stride=2)
    flat = expected.reshape(2, np.prod(w.out), -1, 3).transpose(0, 3, 2, 1)
    np.testing.assert_array_equal(columns, flat.reshape(2, -1, np.prod(w.out)))
    image = ours.fold(columns, size, kernel, padding=1, stride=2)
    assert_close(image, np.moveaxis(reference.col2im(expected, w), -1, 1))


X, W = np.ones((1, 2, 5, 5), np.float32), np.ones((2, 2, 3, 3), np.float32)
P = functools.partial
ERRORS = {
    "needs stride 1": P(ours.conv2d, X, W, stride=2, padding="same"),
    "padding must be from 0": P(ours.conv2d, X, W, padding=-1),
    "bias must have shape": P(ours.conv2d, X, W, np.ones(1)),
    "input must have 2 or 3 axes": P(ours.conv1d, X, W[0]),
    "output_padding must be below": P(ours.conv_transpose2d, X, W, output_padding=1),
    "workspace must be from 1": P(ours.conv1d, X[0], X[0], workspace=0),
    "input has 5 windows": P(ours.fold, X[0], (4, 4), 1),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


@pytest.mark.sweep
def test_importing_needs_no_other_library():
    code = "import sys, jaxconv.compat.torch; assert not {'torch', 'flax'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", range(12))
def test_pools(compare, seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    kernel = tuple(map(int, rng.integers(2, 5, rank)))
    padding = tuple(int(rng.integers(k // 2 + 1)) for k in kernel)
    window = kernel, pick(rng, [None, ints(rng, 1, 3, rank), ints(rng, 2, 4, rank)]), padding
    x = np.round(2 * random(rng, (*pick(rng, [(), (2,)]), 2, *rng.integers(7, 11, rank))))
    ceil_mode, override = seed % 4 > 0, [5] * (rank > 1 and seed > 9)
    compare(f"max_pool{rank}d", [x], *window, ints(rng, 1, 2, rank), ceil_mode)
    compare(f"avg_pool{rank}d", [x], *window, ceil_mode, seed % 2 > 0, *override)


def test_ceil_mode_keeps_a_window_larger_than_the_input():
    x = np.float32([[1, 5, 3]])
    assert ours.max_pool1d(x, 4, ceil_mode=True).tolist() == [[5]]
    assert ours.avg_pool1d(x, 4, ceil_mode=True).tolist() == [[3]]
    with pytest.raises(ValueError, match="no room for a window"):
        ours.max_pool1d(x, 4)
    with pytest.raises(ValueError, match="at most half of kernel_size"):
        ours.max_pool1d(x, 3, padding=2)
