"""What the seeded calls of `test_ndimage.py` do not reach: large footprints, heights and floods."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import skimage.data

from jaxconv.compat import ndimage
from tests.helpers import (
    assert_close,
    assert_same_bits,
    budget,
    compilations,
    cpu_mesh,
    planned_for,
    random,
    shaped,
    with_gradients,
)

P = functools.partial


def ball(radius, rank=2):
    return ((np.indices((2 * radius + 1,) * rank) - radius) ** 2).sum(0) <= radius**2


def dilated_by_loop(x, footprint, heights, dy):
    """A dilation that wraps round, and the gradients of its input and its heights."""
    y, dx, dheights = np.empty(x.shape), np.zeros(x.shape), np.zeros(heights.shape)
    taps = np.argwhere(footprint)
    for at in np.ndindex(x.shape):
        pixels = (at - taps + np.array(footprint.shape) // 2) % x.shape
        values = x[*pixels.T] + heights[*taps.T]
        y[at], best = values.max(), values.argmax()
        dx[*pixels[best]] += dy[at]
        dheights[*taps[best]] += dy[at]
    return y, dx, dheights


@pytest.mark.sample(3)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("shape", [(3, 4), (10, 9), (2, 3, 2)])
def test_the_input_and_the_heights_have_gradients(rng, strict, shape, platform):
    x, dy = random(rng, (2, *(23, 14, 5)[: len(shape)]))
    footprint, heights = rng.random(shape) < 0.9, random(rng, shape)

    def f(x, heights):
        return ndimage.grey_dilation(x, None, footprint, heights, mode="wrap")

    def by_erosion(x, heights):
        options = {"mode": "wrap", "origin": [n % 2 - 1 for n in shape]}
        return -ndimage.grey_erosion(-x, None, np.flip(footprint), jnp.flip(heights), **options)

    with planned_for(platform):
        for each in (f, by_erosion):
            actual = with_gradients(each)(x, heights, dy)
            assert_close(actual, dilated_by_loop(x, footprint, heights, dy))


def test_the_gradient_of_a_height_sums_many_windows_accurately():
    x, heights = jnp.zeros((1500, 1000)), jnp.array([[0.0, 1.0]])
    grad = jax.grad(lambda h: ndimage.grey_dilation(x, structure=h).mean())(heights)
    assert_close(grad, np.array([[0.0, 1.0]]), 1e-4)


FOOTPRINTS = {
    "disk": ball(9),
    "ring": ball(11) & ~np.pad(ball(6), 5),
    "wide": np.tri(6, 70, 64, bool) & (np.arange(70) != 3),
    "speckled": np.random.default_rng(0).random((12, 14)) < 0.7,
    "ball": ball(3, 3),
}


@pytest.mark.sample(3)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("name", FOOTPRINTS)
def test_a_large_flat_footprint_is_read_in_runs(rng, name, platform):
    footprint = FOOTPRINTS[name]
    x, dy = random(rng, (2, *((31, 83) if footprint.ndim == 2 else (9, 8, 11))))
    f = P(ndimage.grey_dilation, footprint=footprint, mode="wrap")
    with planned_for(platform):
        step = with_gradients(f)
        assert_close(step(x, dy), dilated_by_loop(x, footprint, 0.0 * footprint, dy)[:2])
        # Ties give each window's gradient to one pixel.
        assert set(np.ravel(step(0 * x, 1 * (dy == dy.max()).astype("float32"))[1])) == {0, 1}
        x.flat[40] = np.nan
        covered = scipy.ndimage.grey_dilation(np.isnan(x), footprint=footprint, mode="wrap")
        np.testing.assert_array_equal(np.isnan(step(x, dy)[0]), covered)


@pytest.mark.sample(2)
@pytest.mark.parametrize("size", [11, 12, 16, 47, 64, 333])
def test_a_long_line_is_read_in_runs(rng, size):
    x, line = random(rng, (2, 400, 3)), np.ones((1, size, 1), bool)
    f = P(ndimage.grey_dilation, footprint=line, mode="wrap")
    expected = dilated_by_loop(x, line, 0.0 * line, x)
    assert_close([f(jnp.asarray(x)), with_gradients(f)(x, x)[1]], expected[:2])


def test_a_disk_reads_taps_in_proportion_to_its_diameter():
    def reads(radius):
        f = P(ndimage.grey_erosion, footprint=ball(radius))
        return jax.jit(f).lower(shaped(300, 200)).as_text().count("stablehlo.minimum")

    assert 17 < reads(8) < 5 * 17 and 27 < reads(13) < 5 * 27


@pytest.mark.by_version
@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["white_tophat", "grey_closing", "morphological_gradient"])
@pytest.mark.parametrize("window", [{"footprint": ball(12)}, {"structure": 2.5 * ball(2)}])
def test_a_photograph_gets_the_same_bytes(optimized, name, window):
    photo, options = skimage.data.astronaut()[:201, :333], {"axes": (0, 1), **window}
    actual = getattr(ndimage, name)(jnp.asarray(photo), **options)
    assert_same_bits(actual, getattr(scipy.ndimage, name)(photo, **options))


@pytest.mark.sample(2)
@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
@pytest.mark.parametrize(
    "name", ["white_tophat", "gaussian_laplace", "gaussian_gradient_magnitude"]
)
def test_a_chain_of_filters_in_slices_is_the_whole(rng, optimized, name, mode):
    def f(module, x, a):
        options = {"structure": a, "origin": (0, -1, 1)} if "hat" in name else {"radius": 3}
        return getattr(module, name)(x, *[a] * ("hat" not in name), mode=mode, cval=1.5, **options)

    x, dy = random(rng, (2, 2, 1500, 701))
    a = random(rng, (1, 4, 3)) if "hat" in name else np.float32([0, 1.2, 0.8])
    with budget(10**6):
        y, dx, da = with_gradients(P(f, ndimage))(x, a, dy)
    with mock.patch("jaxconv._ops.filters.chains.MIB", 2**40):
        _, *expected = with_gradients(P(f, ndimage))(x, a, dy)
    assert_close([y, dx], [f(scipy.ndimage, x, a), expected[0]])
    assert_close(da, expected[1], 1e-3)  # It sums millions of terms.


def snake(rows, columns):
    """One winding path."""
    mask = np.ones((rows, columns), bool)
    mask[1::4, :-1] = mask[3::4, 1:] = False
    return mask


@pytest.mark.by_version
@pytest.mark.sample(4)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("structure", ["cross", "full", "lopsided"])
@pytest.mark.parametrize("shape", [(2, 300, 217), (2, 33, 41, 20), (2, 100_001)])
def test_floods_under_vmap(rng, optimized, shape, structure, platform):
    smooth = scipy.ndimage.gaussian_filter(rng.standard_normal(shape), 2, axes=range(1, len(shape)))
    masks, seeds, rank = smooth > 0, rng.random(shape) < 0.002, len(shape) - 1
    lopsided = rng.random((4, 3, 2)[:rank]) < 0.5
    lopsided[(2, 1, 1)[:rank]] = True
    taps = {"cross": None, "full": np.ones((3,) * rank), "lopsided": lopsided}[structure]

    def f(module, seeds, mask):
        spread = module.binary_propagation(seeds, taps, mask)
        worn = module.binary_erosion(mask, taps, 0, ~spread, border_value=1)
        return spread, worn, module.binary_fill_holes(mask, taps)

    with planned_for(platform):
        actual = jax.jit(jax.vmap(P(f, ndimage)))(seeds, masks)
    for a, e in zip(actual, zip(*map(P(f, scipy.ndimage), seeds, masks))):
        assert_same_bits(a, np.stack(e))


def test_a_flood_follows_a_winding_path_and_stays_in_its_image():
    mask, seeds = np.stack([snake(61, 50)] * 3), np.zeros((3, 61, 50), bool)
    seeds[1, 0, 0] = True
    actual = ndimage.binary_propagation(jnp.array(seeds), mask=mask, axes=(1, 2))
    assert_same_bits(actual, mask & seeds.any((1, 2), keepdims=True))


@pytest.mark.parametrize("iterations", [-1, 10**12])
def test_a_structure_without_its_centre_runs_to_its_end(rng, iterations):
    x, options = rng.random((2, 9, 8)) < 0.5, {"structure": [[0, 1, 0], [1, 0, 0], [0, 0, 0]]}
    options["mask"] = rng.random((9, 8)) < 0.9
    actual = jax.vmap(P(ndimage.binary_dilation, iterations=iterations, **options))(x)
    expected = [scipy.ndimage.binary_dilation(a, iterations=-1, **options) for a in x]
    assert_same_bits(actual, np.stack(expected))


def test_an_image_that_would_never_settle_is_refused():
    with pytest.raises(Exception, match="would never stop changing"):  # JAX wraps the error.
        np.asarray(ndimage.binary_dilation(jnp.eye(40)[3], [1, 0, 1], -1))


def test_an_eager_loop_compiles_once(rng):
    def f():
        x = jnp.asarray(rng.random((9, 8)) < 0.5)
        ndimage.grey_opening(jnp.zeros((2200, 1000)), footprint=np.tri(3), cval=jnp.array(1))
        return ndimage.binary_fill_holes(ndimage.binary_opening(x, iterations=2, mask=x))

    f()
    with compilations() as found:
        f()
    assert not found


def test_a_flat_region_has_a_finite_gradient_of_its_magnitude():
    grad = jax.grad(lambda x: ndimage.gaussian_gradient_magnitude(x, 1).sum())(jnp.zeros((9, 8)))
    np.testing.assert_array_equal(grad, 0)


@pytest.mark.parametrize(("rank", "connectivity"), [(0, 1), (2, 1), (3, 2)])
def test_a_generated_structure_is_static(rank, connectivity):
    actual = ndimage.generate_binary_structure(rank, jnp.array(connectivity))
    expected = scipy.ndimage.generate_binary_structure(rank, connectivity)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert isinstance(actual, np.ndarray)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ndimage.binary_erosion(x, mask=x[1:]), RuntimeError, "shape of input, (4, 3)"),
        (lambda x: jax.jit(ndimage.binary_erosion)(x, x), TypeError, "structure must be static"),
        (lambda x: jax.jit(ndimage.binary_opening)(x, None, 2), TypeError, "iterations must be"),
        (lambda x: ndimage.grey_erosion(x, None, x, x[1:]), ValueError, "got 12 in (4, 3)"),
        (lambda x: ndimage.grey_erosion(x, None, 0 * x, x), ValueError, "got 0 in (4, 3)"),
        (lambda x: ndimage.white_tophat(x, 10**9), ValueError, "the limit is"),
        (lambda x: ndimage.rank_filter(x, 1, 10**5), ValueError, "10,000,000,000 taps"),
        (lambda x: ndimage.gaussian_laplace(x, 1, truncate=1e9), ValueError, "the limit is"),
    ],
)
def test_errors_of_our_own(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call(jnp.ones((4, 3)))


@pytest.mark.by_version
@pytest.mark.parametrize("specs", [(jax.P(None, "a"), jax.P()), (jax.P("a"), jax.P(None, "a"))])
def test_an_image_and_its_mask_may_be_split_in_any_way(rng, specs):
    def f(module, x, mask):
        return module.binary_opening(x, iterations=2, mask=mask, axes=(1, 2))

    arrays = tuple(rng.random((2, 4, 12, 10)) < 0.8)
    with jax.set_mesh(cpu_mesh({"a": 2})):
        actual = jax.jit(P(f, ndimage))(*jax.device_put(arrays, specs))
    assert_same_bits(actual, f(scipy.ndimage, *arrays))
