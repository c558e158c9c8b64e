"""`grid_sample` and `affine_grid`, against PyTorch and a NumPy loop."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv.compat import torch as F
from tests.cases import pick
from tests.helpers import assert_close, budget, planned_for, random, shaped, with_gradients
from tests.reference import widen

P = functools.partial
KINDS = [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear"), (3, "nearest")]
PADDINGS = ["zeros", "border", "reflection"]
OPTIONS = [(*kind, *rest) for kind, *rest in itertools.product(KINDS, PADDINGS, [False, True])]
every_option = pytest.mark.parametrize(("rank", "mode", "padding", "align"), OPTIONS)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def by_torch(torch, name, arrays, *options):
    *operands, dy = (torch.tensor(widen(a), requires_grad=True) for a in arrays)
    y = getattr(torch.nn.functional, name)(*operands, *options)
    return [a.detach().numpy() for a in (y, *torch.autograd.grad(y, operands, dy))]


def draw(rng, rank, dtype="float32", least=1):
    (n, c), size, out = rng.integers(1, 4, 2), *rng.integers(least, 8, (2, rank))
    return [random(rng, s, dtype) for s in [(n, c, *size), (n, *out, rank), (n, c, *out)]]


@pytest.mark.sample(6)
@every_option
def test_seeded_calls(torch, strict, rank, mode, padding, align):
    rng = np.random.default_rng([rank, align, *mode.encode(), *padding.encode()])
    for dtype in ("float32", "float64", "float64"):
        x, grid, dy = draw(rng, rank, dtype)
        grid *= pick(rng, [0.5, 1, 4])
        if dtype == "float64" and rng.random() < 0.5:  # On pixels, on ties and on the edges.
            grid = np.round(grid * 4) / 4
        f = P(F.grid_sample, mode=mode, padding_mode=padding, align_corners=align)
        with jax.enable_x64(dtype == "float64"), planned_for(pick(rng, ["cpu", "gpu"])):
            actual = with_gradients(f)(x, grid, dy)
        expected = by_torch(torch, "grid_sample", (x, grid, dy), mode, padding, align)
        for a, e in zip(actual, expected, strict=True):  # A slope can cancel to zero.
            assert (a.shape, a.dtype) == (e.shape, dtype)
            np.testing.assert_allclose(a, e, 0, 200 * np.finfo(dtype).eps * max(abs(e).max(), 1))


def by_loop(x, grid, mode, padding, align):
    def weights(point, n):
        at = (point + 1) * (n - align) / 2 - (not align) / 2
        margin = 8 * n + 8
        edge = {"zeros": "constant", "border": "edge"}.get(padding, ["symmetric", "reflect"][align])
        pixels, d = (
            np.pad(np.eye(n), [(margin, margin), (0, 0)], edge),
            abs(np.arange(-margin, n + margin) - at),
        )
        cubic = np.where(
            d < 1, np.polyval([1.25, -2.25, 0, 1], d), np.polyval([-0.75, 3.75, -6, 3], d)
        )
        return {"nearest": d < 0.5, "bilinear": (1 - d).clip(0), "bicubic": cubic * (d < 2)}[
            mode
        ] @ pixels

    y = np.zeros((*grid.shape[:-1], x.shape[1]))
    for at in np.ndindex(grid.shape[:-1]):
        y[at] = functools.reduce(np.dot, map(weights, grid[at], x.shape[:1:-1]), x[at[0]])
    return np.moveaxis(y, -1, 1)


@pytest.mark.sample(6)
@every_option
def test_against_a_loop_in_every_dtype(rank, mode, padding, align):
    rng = np.random.default_rng([rank, align, *padding.encode()])
    for dtype in ("float32", pick(rng, ["bfloat16", "float16"])):
        x, grid, _ = draw(rng, rank, dtype, least=2)
        grid = random(rng, grid.shape, dtype if mode != "nearest" else "float32")
        expected = by_loop(widen(x), widen(grid), mode, padding, align)
        assert_close(F.grid_sample(x, grid, mode, padding, align), expected, dtype=dtype)


WILD = [np.nan, np.inf, -np.inf, 3e38, -1e30, 2.0**31, -(2.0**32), 1e9]


@pytest.mark.by_version
@pytest.mark.sample(5)
@every_option
def test_a_wild_coordinate_stays_in_its_example(rng, optimized, rank, mode, padding, align):
    x = np.ones((3, 2, *(5, 4, 3)[:rank]), "float32") * np.reshape(
        [1e6, 1, 1e6], (3, *[1] * (rank + 1))
    )
    grid = np.zeros((3, *[1] * (rank - 2), len(WILD), rank, rank), "float32")
    grid[1] = np.where(np.eye(rank), np.reshape(WILD, (-1, 1, 1)), 0.1)
    dy = np.zeros((3, 2, *grid.shape[1:-1]), "float32")
    dy[1] = 1
    f = P(F.grid_sample, mode=mode, padding_mode=padding, align_corners=align)
    y, dx, dgrid = map(np.asarray, with_gradients(f)(x.astype("float32"), grid, dy))
    np.testing.assert_allclose(y[1, ..., 1:, :], padding != "zeros", atol=1e-6)
    spreads = mode == "bicubic" or (rank, mode, padding) == (2, "bilinear", "zeros")
    np.testing.assert_allclose(
        y[1, ..., 0, :], np.nan if spreads else padding != "zeros", atol=1e-6
    )
    assert not dx[::2].any() and not dgrid[::2].any() and np.isfinite(dgrid[1, ..., 1:, :, :]).all()


@pytest.mark.sample(1)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_nan_reaches_only_the_samples_that_read_it(rng, mode):
    x, grid = random(rng, (2, 1, 9, 8)), random(rng, (2, 30, 20, 2))
    x[0, 0, 0, 0] = np.nan
    reads = by_loop(1.0 * np.isnan(x), grid, mode, "zeros", False) != 0
    np.testing.assert_array_equal(np.isnan(F.grid_sample(x, grid, mode)), reads)


@pytest.mark.by_version
@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_blocks_that_overlap_and_slices(torch, rng, optimized, dtype):
    x, dy = random(rng, (2, 3, 7, 211, 199), dtype)
    grid = (rng.integers(-300, 300, (3, 211, 199, 2)) / 256).astype("float32")  # Exact in float32.
    expected = by_torch(torch, "grid_sample", (x, grid, dy), "bilinear", "zeros", False)
    for size in (2**40, 10**6):
        with budget(size):
            assert_close(
                with_gradients(F.grid_sample)(x, grid, dy), expected, dtype=[dtype, dtype, "f4"]
            )


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.sample(3)
@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("size", [(2, 3, 5, 4), (1, 1, 1, 6), (3, 2, 2, 5, 4), (2, 1, 3, 1, 2)])
def test_affine_grid(torch, rng, strict, size, align):
    rank = len(size) - 2
    arrays = random(rng, (size[0], rank, rank + 1)), random(rng, (size[0], *size[2:], rank))
    actual = with_gradients(P(F.affine_grid, size=size, align_corners=align))(*arrays)
    assert_close(actual, by_torch(torch, "affine_grid", arrays, size, align))


@pytest.mark.parametrize("align", [False, True])
def test_the_identity_and_a_mirror(rng, align):
    x, theta = random(rng, (2, 3, 5, 6)), np.float32([np.eye(2, 3), np.eye(2, 3) * [-1, 1, 1]])
    y = F.grid_sample(x, F.affine_grid(theta, x.shape, align), align_corners=align)
    assert_close(y, np.stack([x[0], x[1, ..., ::-1]]))


@pytest.mark.parametrize("shapes", [[(0, 2, 3, 4), (0, 5, 6, 2)], [(1, 2, 3, 4), (1, 0, 6, 2)]])
def test_empty_results(shapes):
    x, grid = map(jnp.ones, shapes)
    assert F.grid_sample(x, grid).shape == (len(x), 2, *grid.shape[1:3])


X, GRID, THETA = np.ones((2, 3, 5, 4), "f"), np.ones((2, 6, 7, 2), "f"), np.ones((2, 2, 3), "f")
ERRORS = {
    "must have 4 or 5 axes": ("grid_sample", X[0], GRID[0]),
    "a batch of 2": ("grid_sample", X, GRID[:1]),
    "2 coordinates last": ("grid_sample", X, GRID[..., :1]),
    "grid must have 4 axes": ("grid_sample", X, GRID[:, 0]),
    "no empty spatial axis": ("grid_sample", X[..., :0], GRID),
    "mode must be one of": ("grid_sample", X, GRID, "linear"),
    "'nearest'], got 'bicubic'": ("grid_sample", X[None], np.ones((1, 2, 2, 2, 3), "f"), "bicubic"),
    "padding_mode must be one of": ("grid_sample", X, GRID, "nearest", "wrap"),
    "input must hold floats": ("grid_sample", X.astype("uint8"), GRID),
    "grid must hold floats": ("grid_sample", X, GRID.astype("complex64")),
    "theta must hold floats": ("affine_grid", THETA.astype("int32"), X.shape),
    "got .2, 2, 3. for .3, 1, 5, 4.": ("affine_grid", THETA, (3, 1, 5, 4)),
    "got .2, 2, 3. for .2, 1, 5, 4, 3.": ("affine_grid", THETA, (2, 1, 5, 4, 3)),
    "got .2, 2, 3. for .2, 1, 5.": ("affine_grid", THETA, (2, 1, 5)),
    "size must be from 1": ("affine_grid", THETA, (2, 1, 0, 4)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    name, *arguments = ERRORS[message]
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(F, name)(*arguments)


@pytest.mark.parametrize("message", ERRORS)
def test_pytorch_refuses_them_too(torch, message):
    name, *arguments = (
        torch.tensor(a) if isinstance(a, np.ndarray) else a for a in ERRORS[message]
    )
    with pytest.raises((ValueError, RuntimeError, IndexError)):
        getattr(torch.nn.functional, name)(*arguments, align_corners=False)


def test_absurd_sizes_are_refused():
    with pytest.raises(ValueError, match="fewer than 2"):
        F.affine_grid(THETA, (2, 1, 10**6, 10**6))
    with pytest.raises(ValueError, match="fewer than 2"):
        jax.eval_shape(F.grid_sample, shaped(2, 1, 2**15, 2**15), GRID)


def test_export_with_a_symbolic_batch(rng):
    (n,), x, grid = jax.export.symbolic_shape("n"), random(rng, X.shape), random(rng, GRID.shape)
    types = shaped(n, *x.shape[1:]), shaped(n, *grid.shape[1:])
    exported = jax.export.export(jax.jit(F.grid_sample))(*types)
    assert_close(exported.call(x, grid), by_loop(x, grid, "bilinear", "zeros", False))


@pytest.mark.by_version
def test_bfloat16_has_forward_and_second_derivatives_in_several_blocks(rng):
    x, grid = random(rng, (1, 64, 9, 8), "bfloat16"), random(rng, (1, 170, 171, 2))

    @jax.jit
    def derivatives(x):
        grad = jax.grad(lambda grid, x: F.grid_sample(x, grid).astype("float32").sum())
        return [jax.jvp(f, (x,), (x,)) for f in (P(F.grid_sample, grid=grid), P(grad, grid))]

    for value, tangent in derivatives(x):  # Both functions are linear in `x`.
        assert_close(tangent, value)
        assert value.any()
