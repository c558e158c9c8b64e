"""`install` changes how lax's primitives compile, wherever they are, and nothing else."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import roofline
from jax.interpreters import mlir

import jaxconv
from tests import reference
from tests.helpers import (
    assert_close,
    assert_same_bits,
    calls_onednn,
    compilations,
    cpu_mesh,
    has_onednn,
    has_xla_convolution,
    on_cpu,
    planned_for,
    random,
    shaped,
    with_gradients,
)
from tests.planner.test_memory_bound import assert_each_pass_bounded

P = functools.partial
pytestmark = pytest.mark.by_version
EXPLICIT = jax.sharding.AxisType.Explicit
NUMBERS = ("NHWC", "HWIO", "NHWC")
WINDOWS = reference.Windows((9, 8), (3, 2), (2, 1), (1, 2), ((2, 1), (1, 0)), ("zeros",) * 2)


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    jaxconv.uninstall()


def layer(x, w):
    window = (WINDOWS.stride, WINDOWS.padding, None, WINDOWS.dilation)
    return lax.conv_general_dilated(x, w, *window, NUMBERS, 2)


def model(x, w):
    y = lax.reduce_window(layer(x, w), -np.inf, lax.max, (1, 2, 3, 1), (1, 1, 2, 1), "SAME")
    return lax.reduce_window(jnp.tanh(y), 0.0, lax.add, (1, 2, 2, 1), (1, 2, 1, 1), "VALID")


def step(x, w):
    return jax.value_and_grad(lambda *a: jnp.sum(model(*a) ** 2), (0, 1))(x, w)


@pytest.fixture
def operands(rng):
    return random(rng, (4, 9, 8, 4)), random(rng, (3, 2, 2, 6)) / 3


def text(f, *args):
    return jax.jit(f).lower(*args).as_text()


@pytest.mark.parametrize("algorithm", ["auto", "im2col", "xla", "autotune"])
def test_against_the_loop(rng, operands, ran, algorithm):
    dy = random(rng, (4, *WINDOWS.out, 6))
    jaxconv.install(algorithm=algorithm)
    assert_close(with_gradients(layer)(*operands, dy), reference.passes(*operands, dy, WINDOWS, 2))
    assert len({plan.task.op for plan in ran}) == 3


@pytest.mark.parametrize("examples", [1, 2])
def test_per_example_gradients_are_kernel_gradients(rng, ran, examples):
    x, w = random(rng, (3, examples, 9, 8, 4)), random(rng, (3, 2, 4, 6))
    dy = random(rng, (3, examples, *WINDOWS.out, 6))
    f = with_gradients(P(reference.lax_conv_on, w=WINDOWS))
    jaxconv.install()
    actual = jax.jit(jax.vmap(f, (0, None, 0)))(x, w, dy)[2]
    assert_close(actual, np.stack([reference.passes(a, w, b, WINDOWS)[2] for a, b in zip(x, dy)]))
    assert [p.task.batch for p in ran if p.task.op.value == "kernel gradient"] == [examples]


@pytest.mark.sample(3)
@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "complex64"])
def test_every_dtype_on_every_plan(rng, x64, dtype, platform):
    shapes = (2, 9, 8, 4), (3, 2, 2, 6), (2, *WINDOWS.out, 6)
    arrays = [random(rng, shape, dtype) for shape in shapes]
    jaxconv.install()
    with planned_for(platform):
        actual = with_gradients(layer)(*arrays)
    assert_close(actual, reference.passes(*arrays, WINDOWS, 2), dtype=dtype)


@on_cpu
@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["dense", "depthwise", "pool"])
def test_the_memory_bound(each_cpu_plan, name, dtype):
    f, *kernel = {
        "dense": (P(reference.lax_conv, stride=(2, 1)), (5, 4, 24, 16)),
        "depthwise": (P(reference.lax_conv, groups=24), (7, 6, 1, 24)),
        "pool": (lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 5, 4, 1), (1,) * 4, "SAME"),),
    }[name]
    jaxconv.install()
    shapes = (3, 700, 600, 24), *kernel
    assert_each_pass_bounded(dtype, f, [shaped(*shape, dtype=dtype) for shape in shapes])


def scanned(x, w):
    return lax.scan(lambda w, x: (w - step(x, w)[1][1] / 99, ()), w, x.reshape(2, 2, 9, 8, 4))[0]


def with_own_rule(x, w):
    f = jax.custom_batching.custom_vmap(layer)
    f.def_vmap(lambda size, batched, x, w: (lax.map(lambda x: layer(x, w), x), True))
    return jax.vmap(f, (0, None))(x[:, None], w), f(x, w)


def in_threads(x, w):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda n: jax.jit(step)(x[:n], w), (1, 2, 3)))


def without_jit(x, w):
    with jax.disable_jit():
        return step(x, w)


def under_strict_settings(x, w):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64():
        return jax.jit(step)(x, w)


PROGRAMS = {
    "eager": step,
    "jit": jax.jit(step),
    "vmap": jax.jit(lambda x, w: jax.vmap(step, (0, None))(x[:, None], w)),
    "ensemble": jax.jit(lambda x, w: jax.vmap(step, (None, 0))(x, jnp.stack([w, w / 2]))),
    "scan": jax.jit(scanned),
    "custom_vmap": jax.jit(with_own_rule),
    "checkpoint": jax.jit(jax.grad(lambda x, w: jax.checkpoint(model)(x, w).var(), (0, 1))),
    "second order": jax.jit(jax.grad(lambda x, w: step(x, w)[1][1].var(), (0, 1))),
    "threads": in_threads,
    "disable_jit": without_jit,
    "strict": under_strict_settings,
}


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_function_that_has_run_is_compiled_again(operands, ran, name):
    expected = PROGRAMS[name](*operands)
    assert not ran
    jaxconv.install(algorithm="im2col")
    assert_close(PROGRAMS[name](*operands), expected)
    assert {plan.lowering for plan in ran} == {"im2col"}


@pytest.mark.sample(3)
@pytest.mark.parametrize("algorithm", ["auto", "im2col"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_a_split_batch_stays_split(operands, ran, kind, algorithm):
    expected = jax.jit(step)(*operands)

    def by_shards(x, w):
        loss, (dx, dw) = step(x, w)
        return lax.psum(loss, "data"), (dx, dw)

    specs = jax.P("data"), jax.P()
    f = jax.shard_map(by_shards, out_specs=(jax.P(), specs)) if kind == "shard_map" else step
    jaxconv.install(algorithm=algorithm)
    with jax.set_mesh(cpu_mesh({"data": 2}, getattr(jax.sharding.AxisType, kind, EXPLICIT))):
        split = jax.device_put(operands, specs)
        program = jax.jit(f).lower(*split).compile()
        actual = program(*split)
    assert_close(actual, expected)
    assert len(ran) >= 3 and "all-gather" not in program.as_text()
    assert actual[1][0].sharding.is_equivalent_to(split[0].sharding, 4)


@pytest.mark.parametrize("specs", [(jax.P(None, "a"), jax.P()), (jax.P(), jax.P(*[None] * 3, "a"))])
def test_split_images_and_features(rng, specs):
    operands = random(rng, (2, 8, 6, 3)), random(rng, (3, 2, 3, 4)), random(rng, (2, 8, 6, 4))
    f = with_gradients(P(reference.lax_conv, padding="SAME"))
    expected = f(*operands)
    jaxconv.install()
    with jax.set_mesh(cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto)):
        assert_close(f(*jax.device_put(operands, (*specs, jax.P()))), expected)


def test_an_export_with_a_symbolic_batch_for_several_platforms(operands, ran):
    expected, (batch,) = jax.jit(step)(*operands), jax.export.symbolic_shape("b")
    jaxconv.install(algorithm="im2col")
    export = jax.export.export(jax.jit(step), platforms=["cpu", "cuda", "tpu"])
    exported = export(shaped(batch, 9, 8, 4), operands[1])
    jaxconv.uninstall()
    assert {plan.task.target.platform for plan in ran} == {"cpu", "gpu", "tpu"}
    assert "stablehlo.convolution" not in exported.mlir_module()
    assert_close(exported.call(*operands), expected)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_keeps_the_pools_of_lax(platform):
    def exported():
        pool = jax.jit(lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 2), (2, 2), "SAME"))
        f = jax.jit(with_gradients(pool))
        traced = f.trace(shaped(8, 6), shaped(4, 3))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    before = exported()
    jaxconv.install()
    assert exported() == before


def test_what_is_left_to_lax_gets_one_warning_for_each_program(operands):
    expected, (rows,) = jax.jit(step)(*operands), jax.export.symbolic_shape("2*n + 7")
    jaxconv.install()
    for f in (step, lambda *a: step(*a)):
        with pytest.warns(UserWarning, match="test_install.py.* only batch axes may be") as caught:
            exported = jax.export.export(jax.jit(f))(shaped(4, rows, 8, 4), operands[1])
        assert len(caught) == 1
    assert_close(exported.call(*operands), expected)


def test_a_named_lowering_that_does_not_apply_leaves_the_layer(operands):
    before = text(layer, *operands)
    jaxconv.install(algorithm="depthwise")
    with pytest.warns(UserWarning, match="'depthwise' does not apply"):
        assert text(layer, *operands) == before


def test_uninstall_gives_back_the_same_bytes(operands):
    def programs():
        traced = jax.jit(step).trace(*operands)
        return [traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda", "tpu")]

    before = programs()
    for algorithm in ("im2col", "auto"):
        jaxconv.install(algorithm=algorithm)
        assert all(map(str.__ne__, programs(), before))
    jaxconv.uninstall()
    assert programs() == before


def test_only_a_change_compiles_again(operands):
    f = jax.jit(layer)
    for line in (jaxconv.install, P(jaxconv.install, exact=False), jaxconv.uninstall):
        for expected in (1, 0):
            line()
            with compilations() as found:
                f(*operands)
            assert len(found) == expected


def test_jaxprs_and_the_tools_that_read_them_see_lax(operands):
    def seen():
        flops = roofline.roofline(layer)(*operands)[1].unfused_flops
        return str(jax.make_jaxpr(step)(*operands)), flops

    before = seen()
    jaxconv.install()
    assert seen() == before and before[1] > 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_swap_keeps_its_options_beside_an_equal_layer(ran, order):
    """The call that `"xla"` makes to lax here is the same as the user's."""
    options = {"precision": "highest", "preferred_element_type": np.dtype("float32")}
    window = {"window_strides": (1, 1), "padding": "VALID", "dimension_numbers": NUMBERS}
    plain = P(lax.conv_general_dilated, **window, **options)
    both = [plain, jaxconv.swap(plain, algorithm="xla")][::order]
    jaxconv.install(algorithm="im2col")
    program = text(lambda *a: [f(*a) for f in both], shaped(2, 9, 8, 4), shaped(3, 2, 4, 6))
    assert [plan.lowering for plan in ran] == ["im2col", "xla"][::order]
    assert program.count("stablehlo.convolution") == program.count("stablehlo.dot_general") == 1


def test_our_own_functions_compile_as_before(operands):
    def f(x, w):
        y = jaxconv.conv(x, w, groups=2, algorithm="xla")
        return jaxconv.avg_pool(y, (2, 2), stride=2).sum() + jaxconv.avg_pool(y, (7, 7)).sum()

    before = text(jax.grad(f, (0, 1)), *operands)
    jaxconv.install(algorithm="im2col")
    assert text(jax.grad(f, (0, 1)), *operands) == before


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("f", [lax.cumsum, lax.cummax])
def test_a_running_total_keeps_the_program_of_xla(f, reverse):
    """lax compiles it as a pool, whose window is the whole axis."""
    f = P(f, axis=1, reverse=reverse)
    before = text(f, shaped(3, 5000, 2))
    jaxconv.install()
    assert text(f, shaped(3, 5000, 2)) == before


def test_swap_names_install_for_what_only_that_reaches(operands):
    with pytest.warns(UserWarning, match=r"only jaxconv.install\(\) reaches"):
        assert has_xla_convolution(jaxconv.swap(with_own_rule), *operands)
    with pytest.warns(UserWarning, match=r"compiled already. Call jaxconv.install\(\)"):
        jaxconv.swap(jax.jit(layer).lower(*operands).compile())
    jaxconv.install(algorithm="im2col")
    assert not has_xla_convolution(jaxconv.swap(with_own_rule, algorithm="im2col"), *operands)


@on_cpu
def test_it_is_exact_where_lax_is_not(rng):
    """lax's kernel gradient spreads a NaN over all groups."""
    x, w, dy = (random(rng, s) for s in [(4, 9, 8, 4), (3, 2, 2, 6), (4, *WINDOWS.out, 6)])
    jaxconv.install()
    clean = with_gradients(layer)(x, w, dy)[2]
    x[1, 4, 3, 0] = np.nan
    assert_same_bits(with_gradients(layer)(x, w, dy)[2][..., 3:], clean[..., 3:])


@has_onednn
def test_onednn_keeps_its_guard(monkeypatch):
    f, shapes = reference.lax_conv, (shaped(8, 28, 28, 64), shaped(3, 3, 64, 64))
    jaxconv.install()
    assert calls_onednn(f, *shapes)
    assert "__onednn" not in jax.export.export(jax.jit(f))(*shapes).mlir_module()
    monkeypatch.setenv("JAXCONV_ONEDNN", "0")
    assert not calls_onednn(f, *shapes)


@pytest.mark.parametrize("name", ["_lowerings", "_platform_specific_lowerings"])
@pytest.mark.parametrize("change", ["gone", "unused"])
def test_another_table_of_lowerings_is_an_error(operands, monkeypatch, name, change):
    before = text(step, *operands)
    with monkeypatch.context() as patch:
        patch.delattr(mlir, name) if change == "gone" else patch.setattr(mlir, name, {})
        with pytest.raises(RuntimeError, match=r"has changed nothing\. Use jaxconv\.swap"):
            jaxconv.install()
    jax.clear_caches()
    assert text(step, *operands) == before


def test_bad_options_change_nothing(operands):
    with pytest.raises(ValueError, match="algorithm"):
        jaxconv.install(algorithm="fastest")
    assert "jaxconv" not in text(layer, *operands)


IN_A_NEW_PROCESS = """
import sys, jax, numpy as np, jaxconv
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
if sys.argv[2] == "install":
    jaxconv.install(algorithm=sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)  # It is refused once a backend has started.
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
x, w = np.ones((8, 64, 28, 28), "float32"), np.ones((64, 64, 3, 3), "float32")
y = jax.jit(lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID"))(x, w)
print(sum(hits), *np.unique(np.asarray(y)))
"""


@pytest.mark.sweep
@on_cpu
def test_the_persistent_cache_keeps_the_programs_apart(tmp_path):
    def run(*line):
        command = [sys.executable, "-W", "error", "-c", IN_A_NEW_PROCESS, tmp_path, *line]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    for line in [("plain",), ("install", "im2col"), ("install", "auto")]:
        assert [run(*line), run(*line)] == [["0", "576.0"], ["1", "576.0"]]
