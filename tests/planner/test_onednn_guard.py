"""Where a program may call oneDNN, and what happens where it may not."""

import functools
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import compute_on

import jaxconv
from jaxconv._arrays import onednn
from jaxconv._planner import autotune, onednn_check, onednn_guard
from tests import reference
from tests.helpers import (
    assert_close,
    assert_same_bits,
    calls_onednn,
    compiled_text,
    cpu_mesh,
    has_onednn,
    random,
    shaped,
    with_gradients,
)

pytestmark = [has_onednn, pytest.mark.by_version]

SHAPES = (4, 30, 26, 48), (3, 3, 48, 64), (4, 30, 26, 64)
X, KERNEL, DY = (shaped(*shape) for shape in SHAPES)
conv = functools.partial(jaxconv.conv, padding="SAME")
by_lax = functools.partial(reference.lax_conv, padding="SAME")


def forward(x=X, **options):
    return jaxconv.explain(x, KERNEL, padding="SAME", **options).steps[0]


def assert_falls_back(why):
    assert forward().lowering == "xla" and why in forward().reason
    for algorithm in ("auto", "onednn", "onednn_winograd"):
        step = with_gradients(functools.partial(conv, algorithm=algorithm))
        assert not calls_onednn(step, X, KERNEL, DY)


@pytest.fixture
def untested_jaxlib(monkeypatch):
    """With no check done yet. It holds the list of the child processes' environments."""
    started, run = [], subprocess.run

    def counting(command, **options):
        started.append(options["env"])
        return run(command, **options)

    monkeypatch.setattr(onednn_guard, "TESTED", {})
    monkeypatch.setattr(onednn_guard, "checked", functools.cache(onednn_guard.checked.__wrapped__))
    monkeypatch.setattr(subprocess, "run", counting)
    return started


def test_a_dense_layer_goes_to_onednn_and_im2col_never_does():
    assert {step.lowering for step in jaxconv.explain(X, KERNEL).steps} == {"onednn"}
    assert calls_onednn(jaxconv.swap(by_lax), X, KERNEL)
    for algorithm in ("im2col", "winograd"):
        step = with_gradients(functools.partial(conv, algorithm=algorithm))
        assert not calls_onednn(step, X, KERNEL, DY)


@pytest.mark.sample(1)
@pytest.mark.parametrize("call", ["float32", "matmul"])
def test_what_is_listed_of_this_jaxlib_is_what_its_check_finds(call):
    checked = onednn_guard.checked(call)
    assert checked.fault in (None, onednn_guard.NO_FAST_CODE)
    if listed := onednn_guard.listed(call):
        assert listed == checked


def test_the_check_runs_once_and_only_when_a_plan_wants_onednn(untested_jaxlib, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    jaxconv.explain(shaped(9, 2), shaped(3, 2, 2))
    forward(algorithm="im2col")
    forward(platform="gpu")
    assert not untested_jaxlib
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: calls_onednn(conv, X, KERNEL), range(3)))
    (env,) = untested_jaxlib
    assert (env["JAX_PLATFORMS"], env["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")
@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("kill -ABRT $$", "did not finish"),
        ("exec sleep 60", "took over"),
        ("echo check: differs", "differs from NumPy"),
        ("echo x,convolution,ref:any,; echo check: agrees", "no fast code"),
        (None, "could not start"),
    ],
)
def test_a_check_that_fails_costs_only_speed(untested_jaxlib, monkeypatch, tmp_path, script, why):
    python = tmp_path / "python"
    if script:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(onednn_guard, "_TIME_LIMIT", 0.2 if why == "took over" else 30)
    assert_falls_back(why)
    assert len(untested_jaxlib) == 2  # one for the convolution, and one for the matmul


def test_a_frozen_application_is_not_started_again(untested_jaxlib, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert_falls_back("frozen")
    assert not untested_jaxlib


FAULTS = {
    "rounds its operands": ("float32", lambda f, x, w: f(jax.lax.reduce_precision(x, 8, 10), w)),
    "spreads a NaN": ("float32", lambda f, x, w: f(x + 0 * jnp.roll(x, 1, -2), w)),
    "reverses the taps": ("float32", lambda f, x, w: f(x, w[::-1])),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", FAULTS)
def test_the_check_finds_a_faulty_library(monkeypatch, capsys, name):
    (call, faulty), real = FAULTS[name], onednn.convolution
    monkeypatch.setattr(
        onednn, "convolution", lambda *a, **k: faulty(functools.partial(real, **k), *a)
    )
    onednn_check.main(call)
    assert capsys.readouterr().out == "check: differs\n"


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("call", "why"), [("uint8", "differs from NumPy"), ("bfloat16", "did not finish")]
)
def test_the_check_finds_what_avx2_lacks(untested_jaxlib, monkeypatch, call, why):
    """There oneDNN saturates sums of bytes, and ends the process on bfloat16."""
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert why in onednn_guard.checked(call).fault


def test_bfloat16_is_widened_where_only_float32_is_safe(monkeypatch):
    verdicts = {"bfloat16": onednn_guard.Verdict("it is made up")}
    monkeypatch.setattr(
        onednn_guard, "_verdict", lambda c: verdicts.get(c, onednn_guard.Verdict(None))
    )
    x, kernel = shaped(4, 30, 26, 64, dtype="bfloat16"), shaped(3, 3, 64, 64, dtype="bfloat16")
    step = jaxconv.explain(x, kernel).steps[0]
    assert step.lowering == "onednn" and "bfloat16 is not used: it is made up" in step.reason
    (call,) = (s for s in jax.jit(conv).lower(x, kernel).as_text().splitlines() if "__onednn" in s)
    assert "bf16" not in call


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("JAXCONV_ONEDNN", "0"),
        ("ONEDNN_DEFAULT_FPMATH_MODE", "BF16"),
        ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0"),
        ("DNNL_PRIMITIVE_CACHE_CAPACITY", "1"),
        ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "many"),  # oneDNN reads this as 0,
        ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(2**32)),  # and this too.
    ],
)
def test_the_environment_can_bar_it(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert_falls_back(name)
    monkeypatch.setattr(autotune, "measure", lambda plans: {plan.lowering: 1 for plan in plans})
    assert "onednn" not in forward(algorithm="autotune").seconds


@pytest.mark.parametrize("value", ["", "1024", "65536"])
def test_a_large_cache_does_not_bar_it(monkeypatch, value):
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", value)
    assert forward().lowering == "onednn"


@pytest.mark.parametrize("name", ["ONEDNN_MAX_CPU_ISA", "DNNL_CPU_ISA_HINTS"])
def test_a_variable_that_picks_other_code_calls_for_the_check(monkeypatch, name):
    monkeypatch.setenv(name, "DEFAULT")
    assert onednn_guard.listed("float32") is None


def test_the_check_is_indifferent_to_the_users_flags_and_writes_nothing(monkeypatch, tmp_path):
    expected = onednn_guard.checked("matmul")
    flags = f"--xla_force_host_platform_device_count=4 --xla_dump_to={tmp_path}"
    for name, value in {"XLA_FLAGS": flags, "DNNL_JIT_PROFILE": 6, "JITDUMPDIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    assert onednn_guard.checked.__wrapped__("matmul") == expected
    assert not list(tmp_path.iterdir())


def test_an_arm_processor_starts_no_check(untested_jaxlib, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert_falls_back("x86-64")
    assert not untested_jaxlib


@pytest.mark.parametrize("algorithm", ["auto", "onednn"])
def test_an_export_never_holds_the_call(rng, algorithm):
    step = with_gradients(functools.partial(conv, algorithm=algorithm))
    arrays = [random(rng, shape) for shape in SHAPES]
    assert "__onednn" in step.lower(*arrays).as_text()  # JAX now has this program in its caches.
    exported = jax.export.export(step)(*arrays)
    assert "__onednn" not in exported.mlir_module()
    assert_close(exported.call(*arrays), step(*arrays))
    (batch,) = jax.export.symbolic_shape("batch")
    x, dy = (shaped(batch, *a.shape[1:]) for a in (X, DY))
    assert "__onednn" not in jax.export.export(step)(x, KERNEL, dy).mlir_module()


def test_the_part_of_a_gpu_program_that_runs_on_the_host_does_not_hold_it():
    place = getattr(compute_on, "compute_on2", compute_on.compute_on)  # JAX 0.12 renamed it.
    on_host = place(compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    traced = jax.jit(on_host(lambda x, kernel: conv(x, kernel))).trace(X, KERNEL)
    assert "__onednn" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_split_batch_gets_the_call_only_inside_shard_map(rng):
    mesh = cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto)
    x, kernel, dy = (random(rng, shape) for shape in SHAPES)
    x, dy = jax.device_put((x, dy), jax.NamedSharding(mesh, jax.P("a")))
    text = compiled_text(with_gradients(conv), x, kernel, dy)
    assert "__onednn" not in text and "all-gather" not in text
    assert "shard_map" in forward(x).reason
    f = jax.shard_map(conv, mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
    text = compiled_text(with_gradients(f), x, kernel, dy)
    assert "__onednn" in text and "all-gather" not in text
    assert_close(with_gradients(f)(x, kernel, dy), with_gradients(by_lax)(x, kernel, dy))


def test_threads_get_the_same_bits(rng):
    step, arrays = with_gradients(conv), [random(rng, shape) for shape in SHAPES]
    expected = step(*arrays)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: jax.block_until_ready(step(*arrays)), range(24)):
            for pair in zip(results, expected):
                assert_same_bits(*pair)


def run(program, *arguments):
    command = [sys.executable, "-W", "error", "-c", program, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, capture_output=True, text=True, check=True, cwd=root).stdout


CACHED = """
import sys, jax, jaxconv
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_raise_persistent_cache_errors", True)
x, kernel = jax.numpy.ones((4, 30, 26, 48)), jax.numpy.ones((3, 3, 48, 64))
print(jaxconv.explain(x, kernel).steps[0].lowering, jaxconv.conv(x, kernel).min())
"""


@pytest.mark.sweep
def test_the_compilation_cache_gets_the_call_only_if_it_can_store_it(tmp_path):
    lowering = "onednn" if onednn_guard.checked("float32").can_store else "xla"
    for _ in ("write", "read"):
        assert run(CACHED, tmp_path).split() == [lowering, "432.0"]


UNSEEN = """
import pathlib, re, sys, jax, jaxconv, numpy as np
from tests.helpers import with_gradients

def resident(name):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(name + r":\\s*(\\d+)", status)[1])

x, kernel, options = eval(sys.argv[1])
f = lambda x, kernel: jaxconv.conv(x, kernel, padding="SAME", **options)
x, kernel = jax.device_put((np.ones(x, "float32"), np.ones(kernel, "float32")))
arrays = x, kernel, jax.device_put(np.ones(jax.eval_shape(f, x, kernel).shape, "float32"))
step = with_gradients(f).lower(*jax.block_until_ready(arrays)).compile()
pathlib.Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
before = resident("VmRSS")
results = jax.block_until_ready(step(*arrays))
sizes = [a.nbytes for a in results]
print(resident("VmHWM") - before - sum(sizes), max(sizes))
"""


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "layer",
    [
        ((1, 700, 600, 32), (3, 3, 32, 32), {"stride": 2}),
        ((4, 256, 256, 32), (3, 3, 32, 32), {"dilation": 200}),
        ((2, 6, 6, 2048), (3, 3, 2048, 1024), {}),
    ],
)
@pytest.mark.usefixtures("each_cpu_plan")
def test_the_memory_bound_holds_for_what_libraries_allocate_unseen(layer):
    temporaries, largest = map(int, run(UNSEEN, layer).split())
    assert temporaries <= 3 * largest + 64e6
