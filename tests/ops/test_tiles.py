"""`map_tiles` against a NumPy loop over the tiles, and against a model on the whole input."""

import functools
import itertools
import re
import tracemalloc
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import conv, map_tiles
from tests.cases import pick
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
BLENDS = ["gaussian", "uniform", "crop"]


def by_loop(fn, x, tile, overlap, blend, scales):
    """One example, channels last. Its weights are whole volumes, not one row per axis."""
    size, rank = np.array(x.shape[:-1]), len(tile)
    x = np.pad(x, [*((0, max(t - n, 0)) for n, t in zip(size, tile)), (0, 0)])
    starts = [[*range(0, n - t, t - o), n - t] for n, t, o in zip(x.shape, tile, overlap)]
    results, weights, depths = [], [], []
    for start in itertools.product(*starts):
        y = fn(x[tuple(slice(i, i + t) for i, t in zip(start, tile))][None])[0]
        around = [
            (round(i * s), round((n - i - t) * s))
            for i, n, t, s in zip(start, x.shape, tile, scales)
        ]
        at, length = np.indices(y.shape[:-1]), np.reshape(y.shape[:-1], (-1, *[1] * rank))
        bell = np.exp(-32 * (((at - (length - 1) / 2) / length) ** 2).sum(0))
        results.append(np.pad(y, [*around, (0, 0)]))
        weights.append(np.pad(bell if blend == "gaussian" else np.ones_like(bell), around))
        depths.append(np.pad(np.minimum(at, length - 1 - at).sum(0) + 1, around))
    weights = np.array(weights)
    if blend == "crop":
        weights = np.moveaxis(np.eye(len(results))[np.argmax(depths, 0)], -1, 0)
    blended = (np.array(results) * (weights / weights.sum(0))[..., None]).sum(0)
    return blended[tuple(slice(int(np.ceil(n * s))) for n, s in zip(size, scales))]


def rescale(tiles, scales, mix):
    """Linear, and dependent on where in its tile a pixel lies. It takes NumPy's arrays too."""
    for axis, scale in enumerate(scales, 1):
        tiles = tiles.cumsum(axis)
        index = (np.arange(round(tiles.shape[axis] * scale)) / scale).astype(int)
        tiles = tiles.take(index, axis)
    return tiles @ mix


def test_nearly_whole_overlap_needs_no_table_of_weights_per_tile():
    for blend in ("gaussian", "crop"):
        f = jax.jit(
            lambda x, blend=blend: map_tiles(jnp.sin, x, (2000,), overlap=1999, blend=blend)
        )
        assert len(f.lower(jnp.ones((9000, 1))).as_text()) < 200_000


@pytest.mark.sample(2)
@pytest.mark.by_version
@pytest.mark.parametrize("blend", ["gaussian", "crop"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_no_step_of_the_loop_converts_a_whole_image(blend, dtype):
    def step(x):
        y, pull_back = jax.vjp(lambda x: map_tiles(jnp.sin, x, (8, 8), overlap=2, blend=blend), x)
        return y, pull_back(y)

    text = jax.jit(step).lower(jnp.ones((61, 67, 2), dtype)).compile().as_text()
    converts = [line for line in text.splitlines() if re.search(r"61,67,2\]\S* convert\(", line)]
    loops = "".join(re.findall(r"^%?\S*region\S* .*?^}", text, re.MULTILINE | re.DOTALL))
    assert not [line for line in converts if line in loops]


@pytest.mark.parametrize("size", [(23, 19), (5, 19)])
def test_every_derivative_of_a_16_bit_result(rng, size):
    """Its gradient has a rule of its own. An axis of 5 is shorter than a tile.

    The values are small whole numbers, so nothing is rounded.
    """

    def derivatives(x, v, gain):
        def f(x, gain):
            options = {"overlap": (3, 2), "batch_size": 2, "blend": "crop"}
            return map_tiles(lambda a: a * (a[:, ::-1] + gain), x, (8, 6), **options)

        def gradient(x):
            return jax.vjp(f, x, gain)[1](v)[0]

        pushed = jax.jvp(f, (x, gain), (v, gain))[1]
        transposed = jax.vjp(lambda dy: jax.vjp(f, x, gain)[1](dy)[0], v)[1](x)[0]
        mapped = jax.vmap(gradient)(jnp.stack([x, v]))
        inside = jax.vjp(jax.vmap(f, (0, None)), x, gain)[1](v)[0]
        bent = jax.jvp(gradient, (x,), (v,))[1]
        return f(x, gain), gradient(x), pushed, transposed, bent, mapped, inside

    arrays = [np.float16(rng.integers(-5, 6, shape)) for shape in [(2, *size, 3)] * 2 + [()]]
    expected = jax.jit(derivatives)(*(np.float32(a) for a in arrays))
    for actual, wanted in zip(jax.jit(derivatives)(*arrays), expected, strict=True):
        np.testing.assert_array_equal(actual, np.float16(wanted), strict=True)


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_gradient_of_a_16_bit_result_on_a_mesh(rng, by_hand):
    f = functools.partial(map_tiles, jnp.sin, tile_size=(8, 6), overlap=2)
    x, dy = (random(rng, (2, 13, 11, 3), "float16") for _ in range(2))
    with jax.set_mesh(cpu_mesh({"data": 2})):
        g = jax.shard_map(f, out_specs=jax.P("data")) if by_hand else f
        placed = jax.device_put((x, dy), jax.P("data"))
        actual = jax.jit(lambda x, dy: jax.vjp(g, x)[1](dy)[0])(*placed)
    assert_close(actual, np.cos(np.float32(x)) * dy, dtype="float16")


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(18))
def test_random_tilings(strict, seed):
    rng = np.random.default_rng(seed)
    rank, blend, first = pick(rng, [1, 1, 2, 2, 3]), BLENDS[seed % 3], seed % 2
    scales = [pick(rng, [1, 1, 1, 2, 3, 0.5]) for _ in range(rank)]
    unit = np.where(np.less(scales, 1), 2, 1)
    tile = rng.integers(2, [9, 6, 4][rank - 1], rank)
    size, overlap = rng.integers(1, [60, 14, 6][rank - 1], rank) * unit, rng.integers(tile) * unit
    tile, batch, n = tile * unit, pick(rng, [(), (1,), (3,), (2, 2)]), pick(rng, [1, 2, 5])
    x, fn = random(rng, (*batch, *size, 2)), P(rescale, scales=scales, mix=random(rng, (2, 3)))

    def on_tiles(tiles):
        tiles = jnp.moveaxis(tiles, 1, -1) if first else tiles
        assert tiles.shape == (n, *tile, 2)
        return jnp.moveaxis(fn(tiles), -1, 1) if first else fn(tiles)

    def tiled(x, out=None):
        options = {"overlap": overlap, "blend": blend, "batch_size": n, "out": out}
        options |= {"scale": scales} if min(scales) < 1 else {}
        if not first:
            return map_tiles(on_tiles, x, tile, **options)
        x = jnp.moveaxis(x, -1, len(batch))
        y = map_tiles(on_tiles, x, tile, layout="channels_first", **options)
        return jnp.moveaxis(y, len(batch), -1)

    def loop(x):
        examples = x.astype(np.float64).reshape(-1, *size, 2)
        y = np.array([by_loop(fn, each, tile, overlap, blend, scales) for each in examples])
        return y.reshape(*batch, *y.shape[1:])

    expected, other = loop(x), random(rng, x.shape)
    y, dx = with_gradients(tiled)(x, dy := random(rng, expected.shape))
    assert_close(y, expected)
    out = np.full(expected.shape, np.nan, "float32")
    tiled(x, out=np.moveaxis(out, -1, len(batch)) if first else out)
    assert_close(jnp.array(out), expected)
    products = loop(other) * dy  # The gradient is the adjoint.
    assert abs((np.asarray(dx) * other).sum() - products.sum()) < 1e-5 * np.abs(products).sum()


def heads(kernel, x):
    """Results with other channels, dtypes, trims and scales."""
    y = conv(x, kernel)
    return {"y": y, "more": (y[..., :1] > 0, x[:, ::2, ::2])}


@pytest.mark.parametrize("on_host", [False, True])
def test_a_model_that_returns_a_pytree(rng, on_host):
    x, model = random(rng, (2, 22, 18, 2)), P(heads, random(rng, (3, 5, 2, 4)))
    expected = model(x)
    out = jax.tree.map(np.zeros_like, expected) if on_host else None
    options = {"scale": {"y": None, "more": (1, 0.5)}, "blend": "crop", "batch_size": 3}
    actual = map_tiles(model, x, (8, 10), out=out, **options)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(jax.device_put(actual), expected)
    assert actual is out or not on_host


def test_the_gradient_of_a_pytree(rng):
    def loss(tiled, kernel, x):
        f = lambda x: (conv(x, kernel), jnp.sin(x))  # noqa: E731
        y, z = map_tiles(f, x, (8,), blend="crop") if tiled else f(x)
        return (y**2).sum() + (z**2).sum()

    arrays = random(rng, (3, 2, 4)), random(rng, (21, 2))
    assert_close(*(jax.jit(jax.grad(P(loss, tiled), (0, 1)))(*arrays) for tiled in (True, False)))


def test_memory_maps_take_one_batch_and_one_slab(rng, tmp_path):
    x, out = (
        np.lib.format.open_memmap(tmp_path / name, "w+", dtype, (4000, 500, 2))
        for name, dtype in [("x.npy", "float32"), ("out.npy", "float16")]
    )
    x[:] = random(rng, x.shape)
    run = P(map_tiles, jnp.tanh, tile_size=(100, 200), overlap=20, batch_size=2)
    run(x[:300], out=out[:300])  # Imports would count too.
    tracemalloc.start()
    run(x, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 6
    assert_close(jnp.load(tmp_path / "out.npy"), np.tanh(x), dtype="float16")


def test_out_is_neither_traced_nor_the_input():
    x = np.ones((9, 1), "float32")
    for f in (lambda x: (jnp.sin, x), lambda scale: (lambda t: t * scale, x)):
        with pytest.raises(TypeError, match="outside jit, grad and vmap"):
            jax.jit(lambda a, f=f: map_tiles(*f(a), (4,), out=x.copy()))(x[:1])
    with pytest.raises(ValueError, match="must not share memory"):
        map_tiles(jnp.sin, x, (4,), out=x)
    with pytest.raises(ValueError, match="and hold float32"):
        map_tiles(jnp.sin, x, (4,), out=x.astype("int32"))


def network(kernels, x):
    for kernel in kernels:
        x = jnp.tanh(conv(x, kernel / 4, padding="SAME"))
    return x


def cropped(kernels, x):
    return map_tiles(P(network, kernels), x, (9, 10), overlap=(4, 6), blend="crop", batch_size=4)


@pytest.fixture
def problem(rng):
    kernels = [random(rng, (3, 5, 2, 4)), random(rng, (3, 2, 4, 3))]
    return kernels, random(rng, (4, 23, 17, 2)), random(rng, (4, 23, 17, 3))


def test_cropping_gives_the_whole_result_and_its_gradients(problem):
    assert_close(with_gradients(cropped)(*problem), with_gradients(network)(*problem))


def valid(kernels, x, stride=1, up=1):
    x = jnp.tanh(conv(x, kernels[0] / 4, stride=stride))
    return conv(x.repeat(up, 1).repeat(up, 2), kernels[1])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("tile", "model", "options"),
    [
        ((9, 12), {}, {}),  # It trims 4 rows, and an odd number of columns.
        ((9, 12), {}, {"overlap": (7, 2), "blend": "crop", "batch_size": 3}),
        ((8, 10), {}, {"scale": 1, "blend": "uniform"}),
        ((30, 12), {}, {}),
        ((11, 11), {"stride": 2}, {"scale": 1 / 2}),
        ((11, 9), {"stride": (3, 1)}, {"scale": (1 / 3, 1), "overlap": 8}),
        ((7, 9), {"up": 2}, {"scale": 2}),
        ((11, 9), {"stride": 2, "up": 3}, {"scale": Fraction(3, 2)}),
    ],
)
def test_a_valid_network_gives_its_whole_result(rng, problem, tile, model, options):
    (kernels, x, _), whole = problem, P(valid, **model)
    dy = random(rng, jax.eval_shape(whole, kernels, x).shape)
    step = with_gradients(lambda kernels, x: map_tiles(P(whole, kernels), x, tile, **options))
    assert_close(step(kernels, x, dy), with_gradients(whole)(kernels, x, dy))


def test_a_model_that_returns_the_middle_of_one_size(rng):
    x = random(rng, (57, 2))
    assert_close(map_tiles(lambda t: t[:, 5:15], x, (20,), scale=1), x[5:-5])
    assert_close(map_tiles(lambda t: t.reshape(1, 20, 2)[:, 3:17], x, (20,)), x[3:-3])
    with pytest.raises(ValueError, match="trims more than the 4 pixels"):
        map_tiles(lambda t: t[:, 3:-3], x[:4], (20,))


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["vmap", "Explicit", "shard_map"])
def test_a_mapped_or_sharded_batch(problem, how):
    expected, split = with_gradients(network)(*problem), jax.P("b")
    f = {
        "vmap": jax.vmap(cropped, (None, 0)),
        "shard_map": jax.shard_map(cropped, in_specs=(jax.P(), split), out_specs=split),
    }.get(how, cropped)
    with jax.set_mesh(cpu_mesh({"b": 2})):
        arrays = jax.device_put(problem, (jax.P(), split, split))
        assert "all-gather" not in compiled_text(with_gradients(f), *arrays)
        assert_close(with_gradients(f)(*arrays), expected)
        with pytest.raises(ValueError, match="each example whole"):
            cropped(arrays[0], jax.device_put(problem[1], jax.P(None, None, None, "b")))


def test_a_sharded_batch_with_no_mesh_set(problem):
    kernels, x, _ = problem
    split = jax.device_put(x, jax.NamedSharding(cpu_mesh({"b": 2}), jax.P("b")))
    y = cropped(kernels, split)
    assert y.sharding.is_equivalent_to(split.sharding, y.ndim)
    assert_close(y, network(kernels, x))


def test_one_image_and_a_model_per_device(rng):
    x, scales = jnp.asarray(random(rng, (9, 2))), random(rng, (2, 2))

    @jax.shard_map(
        mesh=cpu_mesh({"b": 2}, jax.sharding.AxisType.Auto),
        in_specs=jax.P("b"),
        out_specs=jax.P("b"),
    )
    def ensemble(scale):
        return map_tiles(lambda tiles: tiles * scale, x, (4,), overlap=1)[None]

    assert_close(ensemble(scales), x * scales[:, None])


@pytest.mark.sweep
def test_a_symbolic_batch_and_no_jit(rng):
    x, f = random(rng, (3, 9, 2)), P(map_tiles, jnp.sin, tile_size=(4,), overlap=1, batch_size=2)
    exported = jax.export.export(jax.jit(f))(shaped(*jax.export.symbolic_shape("b, 9, 2")))
    assert_close(exported.call(x), np.sin(x))
    with jax.disable_jit():
        assert_close(f(x), np.sin(x))


def test_a_nan_in_a_cropped_margin_stays_out(rng):
    x = random(rng, (20, 1))
    y = map_tiles(lambda t: t.at[:, 0].set(jnp.nan), x, (6,), overlap=2, blend="crop", batch_size=3)
    np.testing.assert_array_equal(y, [[np.nan], *x[1:]])


@pytest.mark.parametrize(
    ("dtype", "blend", "returned"),
    [
        ("bool", "crop", "bool"),
        ("int32", "crop", "int32"),
        ("uint8", "uniform", "float32"),
        ("bfloat16", "gaussian", "bfloat16"),
        ("complex64", "gaussian", "complex64"),
    ],
)
def test_dtypes(rng, strict, dtype, blend, returned):
    x = random(rng, (40, 2), dtype)
    y = map_tiles(lambda t: t, x, (16,), overlap=15, blend=blend)
    assert_close(y, x.astype(returned))


@pytest.mark.parametrize("shape", [(0, 9, 2), (3, 0, 2)])
def test_an_empty_input(shape):
    assert map_tiles(lambda t: t[..., :1], jnp.ones(shape), (4,)).shape == (*shape[:2], 1)


def test_fn_is_traced_once_and_the_program_does_not_grow():
    def program(length):
        shapes = []

        def fn(tiles):
            shapes.append(tiles.shape)
            return jnp.sin(tiles)

        f = jax.value_and_grad(lambda x: map_tiles(fn, x, (64,), overlap=32, batch_size=2).sum())
        text = jax.jit(f).lower(shaped(length, 1)).as_text()
        assert shapes == [(2, 64, 1)]
        return len(text)

    assert program(10**7) < 1.05 * program(10**3)


@pytest.mark.sample(2)
@on_cpu
@pytest.mark.parametrize("blend", BLENDS)
def test_it_holds_the_result_and_one_batch_of_tiles(blend):
    def temporaries(f):
        compiled = jax.jit(f).lower(shaped(240, 240, 155, 4)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    f = P(map_tiles, lambda t: jnp.tanh(t @ jnp.ones((4, 4))), tile_size=(96,) * 3, overlap=48)
    tile, volume = 96**3 * 16, 240 * 240 * 155 * 16
    assert temporaries(P(f, blend=blend)) < 3 * tile
    assert temporaries(jax.grad(lambda x: f(x, blend=blend).sum())) < volume + 6 * tile


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (jnp.sin, {"overlap": 8}, ValueError, r"less than tile_size=\(8,\).*overlap=\(4,\)"),
        (jnp.sin, {"overlap": -1}, ValueError, "overlap must be from 0"),
        (jnp.sin, {"overlap": 0.5}, TypeError, "overlap must be an integer"),
        (jnp.sin, {"batch_size": 0}, ValueError, "batch_size must be from 1"),
        (jnp.sin, {"blend": "linear"}, ValueError, "gaussian"),
        (lambda t: t[:, 2:-2], {}, ValueError, r"\(8,\) into \(4,\).*scale=1/2\).*scale=1\)"),
        (lambda t: t[:, ::2], {}, ValueError, "may be a downscale or a trim"),
        (lambda t: t[:, 2::2], {}, ValueError, r"nor a plain trim.*scale=1/2"),
        (lambda t: t.repeat(2, 1)[:, 2:], {}, ValueError, r"nor a plain trim.*scale=2"),
        (lambda t: t[:, :5], {}, ValueError, "nor a plain trim"),
        (jnp.sin, {"scale": 0.5}, ValueError, "at scale=1/2 it must return from 1 to 4"),
        (jnp.sin, {"scale": 0}, ValueError, "scale must be a positive fraction"),
        (jnp.sin, {"scale": np.nan}, ValueError, "scale must be a positive fraction"),
        (jnp.sin, {"scale": "1"}, TypeError, "scale must be a static number"),
        (jnp.sin, {"scale": (1, 1)}, ValueError, "one entry per spatial axis"),
        (lambda t: t[0], {}, ValueError, r"shape \(1, 8, 1\), but returned \(8, 2\)"),
        (lambda t: t[:, ::2], {"overlap": 3, "scale": 0.5}, ValueError, "such as 2, got 3"),
        (lambda t: t[:, ::4], {"scale": 0.25}, ValueError, "got 22. Pad x to 24"),
        (lambda t: (), {}, TypeError, "at least one array"),
        (lambda t: t, {"out": jnp.ones(3)}, TypeError, "writeable NumPy array"),
        (lambda t: (t, t), {"out": np.ones(3)}, TypeError, "for each that fn returns"),
        (lambda t: t, {"out": np.ones(3)}, ValueError, "out must have shape"),
    ],
)
def test_errors(fn, options, error, message):
    with pytest.raises(error, match=message):
        map_tiles(fn, jnp.ones((22, 2)), (8,), **options)
