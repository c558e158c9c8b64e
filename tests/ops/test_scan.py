"""`scan_windows` against a NumPy loop, and against slices written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import stencils
from jaxconv import im2col, scan_windows
from tests.cases import Case, pick
from tests.helpers import (
    assert_close,
    compiled_text,
    cpu_mesh,
    on_cpu,
    random,
    shaped,
    with_gradients,
)

P = functools.partial


def by_loop(x, w, fill, taps):
    """What each tap reads in every window, channels last."""
    modes = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}
    for axis, ((low, high), mode) in enumerate(zip(w.padding, w.modes), x.ndim - len(w.size) - 1):
        amounts = [(max(low, 0), max(high, 0)) if i == axis else (0, 0) for i in range(x.ndim)]
        values = {"constant_values": fill} if mode == "zeros" else {}
        x = np.pad(x, amounts, modes.get(mode, mode), **values)
        x = x.take(range(max(-low, 0), x.shape[axis] - max(-high, 0)), axis)
    for tap in taps:
        corner = np.unravel_index(tap, w.kernel)
        at = (i * d + s * np.arange(n) for i, d, s, n in zip(corner, w.dilation, w.stride, w.out))
        yield x[..., *np.ix_(*at), :]


@pytest.mark.sample(5)
@pytest.mark.parametrize("seed", range(20))
def test_random_windows(strict, seed):
    rng = np.random.default_rng(seed)
    case = Case.draw(rng, pick(rng, [1, 2, 2, 3]), "auto")
    w, x = case.windows, case.values(rng, case.windows.size, 2, pick(rng, ["float32", "int32"]))
    footprint = rng.random(w.kernel) < pick(rng, [0.6, 1])
    footprint.flat[-1] = True
    taps = np.flatnonzero(footprint)
    expected = [case.image(a) for a in by_loop(x, w, 3, taps)]
    options = {name: v for name, v in case.options.items() if name != "algorithm"}
    scan = P(scan_windows, kernel_size=w.kernel, footprint=footprint, fill_value=3, **options)

    def halve_and_add(total, pixels, tap):
        return total // 2 + pixels if x.dtype == "int32" else total / 2 + pixels, None

    @jax.jit
    def run(x):
        outs = scan(lambda count, pixels, tap: (count + 1, (pixels, tap)), 0, x)
        return outs, scan(halve_and_add, np.zeros_like(expected[0]), x)

    total = functools.reduce(lambda a, b: halve_and_add(a, b, 0)[0], expected, 0)
    assert_close(run(case.image(x)), [np.int32(len(taps)), np.stack(expected), taps, total])


@pytest.mark.sample(3)
@pytest.mark.parametrize("size", [3, 7])
@pytest.mark.parametrize("name", ["bilateral", "cost_volume", "kernel_per_position"])
def test_values_and_gradients_are_those_of_slices(rng, name, size):
    arrays = [random(rng, shape) for shape in shapes(name, size, (11, 9, 2))]
    ours, theirs = stencils.scanned(getattr(stencils, name), size)
    dy = random(rng, jax.eval_shape(theirs, *arrays).shape)
    expected = with_gradients(theirs)(*arrays, dy)
    assert_close(
        [jax.jit(ours)(*arrays), with_gradients(ours)(*arrays, dy)], [expected[0], expected]
    )


def shapes(name, size, image):
    more = {"cost_volume": [image], "kernel_per_position": [(size * size, *image)]}
    return [image, *more.get(name, [])]


def both_sums(scan, x, size):
    def add(sums, pixels, tap):
        weight = jnp.exp(-((pixels - x) ** 2))
        return (sums[0] + weight * pixels, sums[1] + weight), None

    return scan(add, (jnp.zeros_like(x),) * 2, x, (size, size))[0]


def best_match(scan, x, size):
    def add(total, pixels, tap):
        return total + jnp.exp((pixels * x).sum(-1)), None

    return scan(add, jnp.zeros(x.shape[:2]), x, (size, size))[0]


@on_cpu
@pytest.mark.by_version
@pytest.mark.sample(2)
@pytest.mark.parametrize("size", [5, 15])
@pytest.mark.parametrize("f", [stencils.bilateral, stencils.cost_volume, both_sums, best_match])
def test_it_holds_a_few_images_and_so_does_its_gradient(f, size):
    ours, _ = stencils.scanned(f, size)
    arrays = [shaped(*shape) for shape in shapes(f.__name__, size, (200, 150, 64))]
    for program in (ours, P(stencils.with_gradients, ours)):
        compiled = jax.jit(program).lower(*arrays).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 7 * 4 * arrays[0].size


def test_fn_is_traced_once_and_its_effects_happen_once_a_tap():
    traces, taps = [], []

    def fn(total, pixels, tap):
        traces.append(1)
        jax.debug.callback(lambda tap: taps.append(int(tap)), tap)
        return total + pixels, None

    scan_windows(fn, np.zeros((3, 1), "float32"), np.ones((6, 1), "float32"), (4,))
    jax.effects_barrier()
    assert (len(traces), sorted(taps)) == (1, [0, 1, 2, 3])


@pytest.mark.by_version
def test_a_16_bit_scan_can_be_transposed():
    def taps(x):
        return scan_windows(lambda _, pixels, tap: (None, pixels), None, x, (2,))[1]

    x = jnp.ones((4, 1), "bfloat16")
    np.testing.assert_array_equal(jax.linear_transpose(taps, x)(taps(x))[0][:, 0], [1, 2, 2, 1])


def test_a_16_bit_gradient_is_summed_in_float32():
    def total(x):
        return scan_windows(lambda c, p, t: (c + jnp.float32(p).sum(), None), 0.0, x, (400,))[0]

    assert jax.grad(total)(jnp.ones((799, 1), "bfloat16"))[399, 0] == 400


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_stays_sharded(rng, kind):
    f = P(stencils.with_gradients, stencils.scanned(stencils.bilateral, 3)[0])
    x = random(rng, (4, 6, 5, 2))
    expected = jax.jit(f)(x)
    with jax.set_mesh(cpu_mesh({"a": 2}, kind)):
        x = jax.device_put(x, jax.P("a"))
        assert "all-gather" not in compiled_text(f, x)
        assert_close([jax.jit(f)(x), jax.jit(f.args[0])(x)], [expected, expected[0]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"footprint": np.ones(3, bool)}, ValueError, r"booleans of shape kernel_size=\(2,\)"),
        ({"footprint": np.ones(2)}, ValueError, "got float64"),
        ({"fill_value": 300}, ValueError, "300 is not a value of uint8"),
        ({"fill_value": 0.5}, ValueError, "0.5 is not a value of uint8"),
        ({"kernel_size": (10**9,), "padding": "SAME"}, ValueError, "1,000,000,000 taps"),
        ({"kernel_size": 2}, TypeError, r"Write \(2,\) for a signal"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        scan_windows(
            lambda *a: a[:2], 0, np.ones((5, 1), "uint8"), **{"kernel_size": (2,)} | options
        )


@pytest.mark.sample(1)
@pytest.mark.parametrize("mode", ["zeros", "reflect", "symmetric", "replicate", "circular"])
def test_padding_that_dwarfs_a_large_batch(rng, mode):
    options = {"stride": (2, 1), "dilation": (70, 45), "padding": [(80, 61), (-2, 50)]}
    options |= {"padding_mode": mode, "fill_value": 3}
    x = random(rng, (100, 23, 18, 8))
    columns = im2col(x, (3, 2), flatten=False, **options)
    _, outs = scan_windows(lambda _, a, tap: (None, a), None, x, (3, 2), **options)
    assert_close(outs, jnp.moveaxis(jax.lax.collapse(columns, 3, 5), 3, 0))
