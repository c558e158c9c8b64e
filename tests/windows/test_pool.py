"""`max_pool` and `avg_pool`, against NumPy loops and lax."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import jet

from jaxconv import avg_pool, max_pool
from jaxconv._spec.target import Target
from jaxconv.compat import torch as F
from tests import reference
from tests.cases import Case, pick
from tests.helpers import (
    assert_close,
    cpu_mesh,
    on_cpu,
    planned_for,
    random,
    shaped,
    with_gradients,
)
from tests.reference import Windows

P = functools.partial
INF, NAN = np.inf, np.nan
every_plan = pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
OVERLAPPING = {"kernel_size": (3, 2), "stride": (2, 1), "padding": "SAME"}


def max_by_loop(x, dx, dy, w):
    """The result, its derivative along `dx`, and the gradient for `dy`."""
    y, tangent = np.full(dy.shape, -np.inf), np.zeros(dy.shape)
    winner, grad = np.full(dy.shape, -1), np.zeros(x.shape)
    reads = list(w.reads())
    for number, (window, _, pixel) in enumerate(reads):
        better = (x[:, *pixel] > y[:, *window]) | (winner[:, *window] < 0)
        y[:, *window] = np.where(better, x[:, *pixel], y[:, *window])
        winner[:, *window] = np.where(better, number, winner[:, *window])
    for number, (window, _, pixel) in enumerate(reads):
        won = winner[:, *window] == number
        tangent[:, *window] += won * dx[:, *pixel]
        grad[:, *pixel] += won * dy[:, *window]
    return y, tangent, grad


def mean_by_loop(x, dx, dy, w, count_padding):
    y, tangent, grad = np.zeros(dy.shape), np.zeros(dy.shape), np.zeros(x.shape)
    counts = np.zeros((*w.out, 1))
    for window, _, _ in w.reads():
        counts[window] += 1
    counts = np.full_like(counts, np.prod(w.kernel)) if count_padding else counts
    for window, _, pixel in w.reads():
        y[:, *window] += x[:, *pixel] / counts[window]
        tangent[:, *window] += dx[:, *pixel] / counts[window]
        grad[:, *pixel] += dy[:, *window] / counts[window]
    return y, tangent, grad


def check(rng, case, channels, dtype="float32"):
    w, count_padding = case.windows, bool(rng.integers(2))
    x, dx, dy = (case.values(rng, size, channels, dtype) for size in (w.size, w.size, w.out))
    x = np.round(2 * x).astype(dtype)  # It has ties.
    pools = [P(max_pool, **case.options), P(avg_pool, **case.options, count_padding=count_padding)]

    @jax.jit
    def run(x, dx, dy):
        functions = [P(pool, kernel_size=w.kernel) for pool in pools]
        return [(*jax.jvp(f, (x,), (dx,)), *jax.vjp(f, x)[1](dy)) for f in functions]

    (y, *rest), means = run(*map(case.image, (x, dx, dy)))
    wide = list(map(reference.widen, (x, dx, dy)))
    expected, *others = map(case.image, max_by_loop(*wide, w))
    np.testing.assert_array_equal(y, expected.astype(dtype), strict=True)
    assert_close(rest, others, dtype=dtype)
    assert_close(means, list(map(case.image, mean_by_loop(*wide, w, count_padding))), dtype=dtype)


@pytest.mark.sample(8)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("seed", range(14))
def test_values_and_derivatives(platform, seed):
    rng = np.random.default_rng(seed)
    case = Case.draw(rng, pick(rng, [1, 1, 2, 2, 3]))
    dtype = pick(rng, ["float32", "bfloat16"])
    with planned_for(platform), jax.numpy_dtype_promotion("strict"):
        check(rng, case, pick(rng, [1, 3, 9, 9]), dtype)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "channels"),
    [((400,), (150,), (1,), 2), ((15, 14), (12, 11), (2, 3), 8), ((300,), (2,), (80,), 1)],
)
def test_windows_and_strides_too_large_to_unroll(rng, size, kernel, stride, channels):
    rank = len(size)
    w = Windows(size, kernel, stride, (1,) * rank, ((1, 0),) * rank, ("zeros",) * rank)
    options = {"stride": stride, "padding": w.padding, "layout": "channels_last"}
    check(rng, Case(w, (2,), options), channels)


@pytest.mark.sample(2)
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("channels", [1, 3, 8])
@pytest.mark.parametrize(
    "w",
    [
        Windows((13, 22), (6, 18), (1, 1), (1, 1), ((2, 3), (19, 9)), ("zeros",) * 2),
        Windows((15, 14), (8, 6), (1, 2), (2, 1), ((-1, 8), (3, 2)), ("zeros", "reflect")),
        Windows(
            (6, 7, 9), (4, 3, 5), (1, 1, 1), (1, 1, 2), ((2, 1), (1, 1), (4, -1)), ("zeros",) * 3
        ),
        Windows((9, 8), (5, 4), (1, 1), (7, 5), ((14, 14), (8, 7)), ("zeros",) * 2),
    ],
)
def test_a_large_window_goes_one_axis_at_a_time(rng, platform, channels, w):
    options = {"stride": w.stride, "padding": w.padding, "dilation": w.dilation}
    case = Case(w, (2,), options | {"padding_mode": w.modes, "layout": "channels_last"})
    with planned_for(platform):
        check(rng, case, channels, pick(rng, ["float32", "bfloat16"]))


@pytest.mark.sample(2)
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_a_window_costs_the_sum_of_its_sides(platform, layout):
    def cost(kernel):
        """The operations in a step's program, where a `reduce_window` counts as its taps."""
        x = shaped(2, 40, 40, 40)
        step = with_gradients(
            P(max_pool, kernel_size=kernel, stride=1, padding="SAME", layout=layout)
        )
        text = step.trace(x, x).lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" not in text
        windows = re.findall(r"window_dimensions = array<i64: ([\d, ]+)>", text)
        return text.count("\n") + sum(np.prod(list(map(int, w.split(",")))) for w in windows)

    assert cost((13, 14)) <= 1.5 * (cost((13, 1)) + cost((1, 14)))


@pytest.mark.sample(1)
@on_cpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_slices_of_the_batch_and_of_the_channels(rng, monkeypatch, dtype):
    monkeypatch.setattr(Target, "workspace", (1, 2 * 13 * 10 * 4))
    w = Windows((9, 10), (5, 4), (1, 1), (1, 1), ((2, 2), (0, 0)), ("zeros",) * 2)
    options = {"stride": 1, "padding": w.padding, "layout": "channels_last"}
    check(rng, Case(w, (6,), options), 7, dtype)


@on_cpu
@pytest.mark.by_version
@pytest.mark.sample(2)
@pytest.mark.parametrize("pool", [max_pool, avg_pool])
@pytest.mark.parametrize(("kernel", "stride"), [((2, 2), 2), ((3, 2), 2), ((6, 5), 1)])
@pytest.mark.parametrize("spec", [jax.P(None, "a"), jax.P(None, None, None, "a")])
def test_split_rows_and_channels_stay_split(rng, pool, kernel, stride, spec):
    step = with_gradients(P(pool, kernel_size=kernel, stride=stride, padding="SAME"))
    x, dy = random(rng, (2, 24, 10, 16)), random(rng, (2, 24 // stride, 10 // stride, 16))
    expected = step(x, dy)
    with jax.set_mesh(cpu_mesh({"a": 2})):
        arrays = jax.device_put((x, dy), spec)
        compiled = step.lower(*arrays).compile()
        actual = compiled(*arrays)
    assert "all-gather" not in compiled.as_text()
    assert [jax.typeof(a).sharding for a in actual] == [jax.typeof(a).sharding for a in arrays]
    assert_close(actual, expected)


@pytest.mark.sweep
@pytest.mark.parametrize("channels", [2, 32])
def test_as_lax_with_no_scatter_at_any_order(rng, optimized, channels):
    def by_lax(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME")

    x, dy = np.round(random(rng, (3, 37, 26, channels))), random(rng, (3, 19, 26, channels))
    ours = P(max_pool, **OVERLAPPING)
    assert_close(with_gradients(ours)(x, dy), with_gradients(by_lax)(x, dy))

    def curvature(pool, x):
        return jax.grad(lambda x: (jax.grad(lambda x: (pool(x) ** 3).sum())(x) ** 2).sum())(x)

    x = random(rng, x.shape)  # lax's forward mode breaks ties otherwise than its gradient.
    assert_close(jax.jit(P(curvature, ours))(x), jax.jit(P(curvature, by_lax))(x))
    lowered = jax.jit(P(curvature, ours)).trace(x).lower(lowering_platforms=("cpu",))
    assert "stablehlo.select_and_scatter" not in lowered.as_text()
    assert "stablehlo.scatter" not in lowered.as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_gets_no_scatter_and_only_a_gpu_a_gather(platform):
    step = with_gradients(P(max_pool, **OVERLAPPING))
    traced = step.trace(shaped(2, 9, 8, 16), shaped(2, 5, 8, 16))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.reduce_window" in text
    assert not re.search(r"stablehlo.(select_and_scatter|scatter|while)", text)
    assert ("stablehlo.gather" in text) == (platform == "cuda")


@pytest.mark.parametrize(("platform", "gathers"), [("cpu", True), ("cuda", False)])
def test_only_a_cpu_gathers_the_gradient_of_large_disjoint_maxima(platform, gathers):
    step = with_gradients(P(max_pool, kernel_size=(8, 7)))
    traced = step.trace(shaped(2, 16, 21, 16), shaped(2, 2, 3, 16))
    assert ("stablehlo.gather" in traced.lower(lowering_platforms=(platform,)).as_text()) == gathers


@pytest.mark.sample(7)
@every_plan
@pytest.mark.parametrize("channels", [1, 8])
@pytest.mark.parametrize(
    ("x", "options", "dy", "y", "dx"),
    [
        (
            [-INF, -INF, 5, NAN, NAN, 9, 1, 2],
            {"kernel_size": (3,), "padding": [(4, 0)]},
            [NAN, 1, 2, 3],
            [-INF, -INF, NAN, 9],
            [1, 0, 0, 2, 0, 3, 0, 0],
        ),
        ([1, NAN, 3, 2], {"kernel_size": (4,)}, [1], [NAN], [0, 1, 0, 0]),
        (
            [-INF] * 3,
            {"kernel_size": (3,), "stride": 1, "padding": 1},
            [1] * 3,
            [-INF] * 3,
            [2, 1, 0],
        ),
    ],
)
def test_a_nan_wins_and_padding_never_does(optimized, platform, channels, x, options, dy, y, dx):
    x, dy, y, dx = (np.tile(np.float32(a)[:, None], (1, channels)) for a in (x, dy, y, dx))
    with planned_for(platform):
        np.testing.assert_equal(
            jax.device_get(with_gradients(P(max_pool, **options))(x, dy)), (y, dx)
        )


@pytest.mark.by_version
@pytest.mark.sample(3)
@every_plan
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "dtype"),
    [
        ((1, 64, 64, 3), (2, 2), (2, 2), "float32"),
        ((3, 600, 580, 1), (2, 3), (2, 3), "float32"),
        ((2, 130, 128, 32), (3, 2), (2, 1), "float32"),
        ((2, 200, 330, 8), (10, 11), (10, 11), "float32"),
        ((1, 600, 580, 3), (4, 5), (3, 2), "bfloat16"),
        ((1, 1024, 1024, 1), (1024, 1024), (1, 1), "float16"),
    ],
)
def test_nans_and_ties_in_large_images(rng, optimized, platform, shape, kernel, stride, dtype):
    x = rng.choice([-INF, -1, 0, 1, INF, NAN], shape, p=[0.3, 0.3, 0.3, 0.09, 0.008, 0.002])
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel, (1, 2))
    windows = windows[:, :: stride[0], :: stride[1]]
    windows = windows.reshape(*windows.shape[:4], -1)
    dy, dx = rng.integers(1, 9, windows.shape[:4]), np.zeros(shape)
    n, i, j, c = np.indices(dy.shape)
    row, column = np.divmod(windows.argmax(-1), kernel[1])  # The first NaN, or first maximum.
    np.add.at(dx, (n, i * stride[0] + row, j * stride[1] + column, c), dy)
    pools = [P(pool, kernel_size=kernel, stride=stride) for pool in (max_pool, avg_pool)]
    with planned_for(platform):
        maxima, gradient = with_gradients(pools[0])(x.astype(dtype), dy.astype(dtype))
        means = jax.jit(pools[1])(x.astype(dtype))
    np.testing.assert_array_equal(reference.widen(maxima), windows.max(-1))
    np.testing.assert_array_equal(reference.widen(gradient), dx)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(reference.widen(means), windows.mean(-1), rtol=2**-7)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "float8_e4m3fn"])
@pytest.mark.parametrize("channels", [1, 8])
def test_other_dtypes(rng, strict, dtype, channels):
    x = random(rng, (7, channels), dtype)
    windows = [x[:1], x[1:3], x[3:5], x[5:]]
    expected = np.stack([w.astype(float).max(0) for w in windows]).astype(dtype)
    np.testing.assert_array_equal(max_pool(x, (2,), padding=[(1, 0)]), expected, strict=True)
    if "float" not in dtype:
        expected = np.stack([w.mean(0) for w in windows])
        assert_close(avg_pool(x, (2,), padding=[(1, 0)], count_padding=False), expected)


@pytest.mark.sample(1)
@every_plan
def test_narrow_floats_are_summed_wide(platform):
    x, peak = jnp.full((1000, 1), 300, "float16"), jnp.zeros((999, 1), "bfloat16").at[499].set(1)
    edge = {"kernel_size": (1,), "padding": [(999, 0)], "padding_mode": "replicate"}

    def gradient(pool, **options):
        return jax.jit(jax.grad(lambda x: pool(x, **options).astype(float).sum()))(peak)

    with planned_for(platform):
        assert jax.jit(P(avg_pool, kernel_size=(1000,)))(x)[0, 0] == 300
        assert gradient(max_pool, kernel_size=(500,), stride=1)[499, 0] == 500
        assert gradient(max_pool, **edge)[0, 0] == gradient(avg_pool, **edge)[0, 0] == 1000


@pytest.mark.sweep
@pytest.mark.parametrize("pool", [max_pool, avg_pool])
def test_transformations(rng, pool):
    f, x, dx = P(pool, **OVERLAPPING), *random(rng, (2, 3, 5, 4, 2))
    assert_close(jax.vmap(f, 1, 0)(x.swapaxes(0, 1)), f(x))
    assert_close(jax.jit(jax.jacrev(f))(x[0]), jax.jit(jax.jacfwd(f))(x[0]))
    gradient = jax.grad(lambda x: (f(x) ** 2).sum())
    assert_close(jax.jit(jax.vmap(gradient))(x), gradient(x))
    assert_close(jax.jit(jax.grad(jax.checkpoint(lambda x: (f(x) ** 2).sum())))(x), gradient(x))
    assert_close(jet.jet(f, (x,), ([dx],)), jax.jvp(f, (x,), (dx,)))
    assert with_gradients(f)(x[:0], f(x)[:0])[1].shape == (0, 5, 4, 2)
    (batch,) = jax.export.symbolic_shape("b")
    assert_close(jax.export.export(jax.jit(gradient))(shaped(batch, 5, 4, 2)).call(x), gradient(x))


@pytest.mark.sample(1)
@on_cpu
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_a_sharded_batch_stays_sharded(rng, axis_type, layout):
    def loss(x):
        y = max_pool(x, **OVERLAPPING, layout=layout)
        return (avg_pool(y, (2, 2), layout=layout) ** 2).sum()

    x, mesh = random(rng, (8, 8, 7, 8)), cpu_mesh({"b": 4}, axis_type)
    expected, split = jax.jit(jax.grad(loss))(x), jax.NamedSharding(mesh, jax.P("b"))
    explicit = axis_type is jax.sharding.AxisType.Explicit
    with jax.set_mesh(mesh) if explicit else contextlib.nullcontext():
        x = jax.device_put(x, split)
        step = jax.jit(jax.grad(loss)).lower(x).compile()
        assert "all-gather" not in step.as_text()
        assert_close(step(x), expected)


@pytest.mark.sample(1)
@on_cpu
@pytest.mark.parametrize("pool", [max_pool, avg_pool])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (3, 3), "stride": 2, "padding": "SAME"},
        {"kernel_size": (3, 3), "stride": 2, "padding": "SAME", "layout": "channels_first"},
        {"kernel_size": (7, 7), "stride": 1, "padding": "SAME"},
        {"kernel_size": (5, 5), "stride": 1, "padding": "SAME", "layout": "channels_first"},
        {"kernel_size": (13, 13), "stride": 1, "padding": "SAME"},
        {"kernel_size": (3, 3), "stride": 1, "padding": "SAME", "padding_mode": "reflect"},
    ],
    ids=["plain", "channels_first", "7x7", "5x5_channels_first", "large", "reflect"],
)
def test_memory_is_bounded(pool, options):
    f, x = P(pool, **options), shaped(32, 128, 128, 128)
    compiled = with_gradients(f).lower(x, jax.eval_shape(f, x)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 3 * 4 * x.size + 64e6


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("has no order", P(max_pool, np.ones((4, 1), "complex64"), (2,))),
        (r"Write \(2,\)", P(max_pool, np.ones((4, 1)), 2)),
        ("no room for a window", P(avg_pool, np.ones((4, 1)), (5,))),
        ("count_padding must be", P(avg_pool, np.ones((4, 1)), (2,), count_padding="no")),
    ],
)
def test_errors(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


LARGE = {
    "PointNet": Windows((1024,), (1024,), (1024,), (1,), ((0, 0),), ("zeros",)),
    "global": Windows((12, 11), (12, 11), (1, 1), (1, 1), ((0, 0),) * 2, ("zeros",) * 2),
    "side by side": Windows((31, 24), (10, 9), (10, 11), (1, 1), ((3, 0), (1, -2)), ("zeros",) * 2),
    "overlapping": Windows((19, 17), (5, 4), (3, 2), (1, 1), ((6, 1), (0, 2)), ("zeros",) * 2),
    "sliding": Windows((200, 3), (90, 2), (1, 1), (1, 1), ((95, 10), (0, 1)), ("zeros", "reflect")),
    "strided": Windows((400,), (160,), (2,), (1,), ((-3, 20),), ("zeros",)),
    "few windows": Windows((100,), (97,), (1,), (1,), ((1, 0),), ("zeros",)),
    "dilated": Windows((500,), (80,), (2,), (3,), ((7, -4),), ("zeros",)),
    "dilated and global": Windows(
        (19, 28), (10, 10), (1, 1), (2, 3), ((0, 0),) * 2, ("zeros",) * 2
    ),
}


def large_case(name, layout):
    w = LARGE[name]
    options = {"stride": w.stride, "padding": w.padding, "dilation": w.dilation}
    return Case(w, (2,), options | {"padding_mode": w.modes, "layout": layout})


@pytest.mark.sample(4)
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("name", LARGE)
def test_large_windows_as_an_accelerator_computes_them(rng, name, layout):
    with planned_for("gpu"):
        check(rng, large_case(name, layout), 9, pick(rng, ["float32", "bfloat16"]))


@pytest.mark.parametrize("kernel", [20, 90])
def test_a_large_window_on_an_accelerator_keeps_the_rules(kernel):
    x = np.full((300, 1), -INF, "float32")
    x[[130, 140], 0], x[[250, 260], 0] = NAN, 7

    def gradient():
        pool = P(max_pool, kernel_size=(kernel,), stride=1, padding=kernel + 1)
        return jax.jit(jax.grad(lambda x: pool(x).sum()))(x)

    with planned_for("gpu"):
        actual = gradient()
    assert_close(actual, gradient())
    assert (actual[130], actual[140], actual.sum()) == (kernel, 10, 300 + kernel - 1)


def has_a_loop(f, x, platform):
    def derivatives(x):
        y, pull_back = jax.vjp(f, x)
        return y, pull_back(y), jax.jvp(f, (x,), (x,))

    return "while" in jax.jit(derivatives).trace(x).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("name", LARGE)
def test_an_accelerator_gets_no_loop(name):
    for layout, platform in [("channels_last", "cuda"), ("channels_first", "tpu")]:
        case = large_case(name, layout)
        x = case.image(np.zeros((2, *LARGE[name].size, 9), "float32"))
        for pool in (max_pool, avg_pool):
            assert not has_a_loop(
                P(pool, kernel_size=LARGE[name].kernel, **case.options), x, platform
            )


@pytest.mark.parametrize("name", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
@pytest.mark.parametrize(("size", "out"), [((1000, 9), (7, 2)), ((3, 200), (400, 1))])
def test_an_adaptive_pool_gets_no_loop_either(rng, name, size, out):
    f, x = P(getattr(F, name), output_size=out), random(rng, (2, *size))
    assert not has_a_loop(f, x, "cuda")
    dy = random(rng, (2, *out))
    with planned_for("gpu"):
        actual = with_gradients(f)(x, dy)
    assert_close(actual, with_gradients(f)(x, dy))


@on_cpu
@pytest.mark.by_version
@pytest.mark.parametrize(
    "pool",
    [
        P(F.adaptive_avg_pool2d, output_size=7),
        P(F.adaptive_avg_pool2d, output_size=(41, 300)),
        P(F.interpolate, size=(9, 100), mode="area"),
        P(F.avg_pool2d, kernel_size=(41, 1)),
        P(F.avg_pool2d, kernel_size=(47, 3), stride=5, padding=1, count_include_pad=False),
        P(avg_pool, kernel_size=(41, 2), layout="channels_first"),
    ],
)
def test_a_mean_is_a_sum_and_one_division(optimized, pool):
    """Weights of `1 / count`, or a product with that, would not give 1 for a mean of ones."""
    np.testing.assert_array_equal(pool(jnp.ones((1, 1, 256, 256))), 1)


def test_a_divisor_may_be_negative_but_not_zero(rng):
    x = random(rng, (3, 6, 4))
    assert_close(F.avg_pool2d(x, 2, divisor_override=-2), -2 * F.avg_pool2d(x, 2))
    with pytest.raises(ValueError, match="must not be 0"):
        F.avg_pool2d(x, 2, divisor_override=0)
