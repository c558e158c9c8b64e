"""What "autotune" tries, survives, picks and stores. Times are made up, or else not looked at."""

import functools
import json
from unittest import mock

import jax
import pytest

from jaxconv import conv, explain
from jaxconv._planner import autotune, stored_timings, timing
from jaxconv._planner.plan import Plan
from tests import reference
from tests.helpers import assert_close, on_cpu, planned_for, random, shaped, with_gradients

X, KERNEL = shaped(2, 11, 8), shaped(3, 8, 4)


def tuned(x=X, kernel=KERNEL, **options):
    """The forward pass, as a new process would plan it."""
    autotune.measure.cache_clear()
    with mock.patch("jaxconv._ops.explain.PASSES", ()):
        (step,) = explain(x, kernel, algorithm="autotune", **options).steps
    autotune.measure.cache_clear()
    return step


@pytest.fixture
def race():
    """In which all candidates are level."""
    with mock.patch.object(autotune, "_race") as race:
        race.side_effect = lambda plans, _: {plan.lowering: 1.0 for plan in plans}
        yield race


@pytest.fixture
def as_gpu(monkeypatch):
    device = mock.Mock(platform="gpu", device_kind="A100")
    device.client.platform_version = "cuda 12"
    monkeypatch.setattr(autotune, "default_device", lambda: device)
    monkeypatch.setattr(jax, "default_device", mock.MagicMock())
    return device


@pytest.fixture
def cache(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", before)


def test_it_measures_each_pass_once_and_explains_itself(rng):
    x, kernel, dy = random(rng, X.shape), random(rng, KERNEL.shape), random(rng, (2, 9, 4))
    before = autotune.measure.cache_info().misses
    actual = with_gradients(functools.partial(conv, algorithm="autotune"))(x, kernel, dy)
    assert_close(actual, with_gradients(reference.lax_conv)(x, kernel, dy))
    plan = explain(x, kernel, algorithm="autotune")
    assert autotune.measure.cache_info().misses == before + 3
    assert "measured, ms" in repr(plan)
    for step in plan.steps:
        assert {"xla", "im2col"} <= step.seconds.keys()
        assert 0.9 * step.seconds[step.lowering] <= min(step.seconds.values())


def test_it_follows_the_rules_where_it_cannot_measure(monkeypatch):
    f = jax.jit(functools.partial(conv, algorithm="autotune"))
    x, kernel = shaped(2, 13, 5), shaped(3, 5, 4)
    before = autotune.measure.cache_info()
    jax.export.export(f, platforms=["cuda" if jax.default_backend() == "tpu" else "tpu"])(x, kernel)
    jax.export.export(f)(shaped(*jax.export.symbolic_shape("n, 13, 5")), kernel)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert explain(x, kernel, algorithm="autotune") == explain(x, kernel)
    assert autotune.measure.cache_info() == before


@on_cpu
@pytest.mark.parametrize(
    ("x", "kernel", "dtype", "stride", "tried"),
    [
        ((9, 8), (3, 8, 4), "float32", 1, [True, True, True]),
        ((900000, 8), (3, 8, 4), "float32", 2, [True, False, False]),
        ((9, 5), (3, 5, 4), "int8", 1, [False, False, False]),
        ((3, 3, 3, 3, 5), (2, 2, 2, 2, 5, 4), "float32", 1, [False, False, False]),
    ],
)
def test_a_cpu_tries_xla_only_where_it_may_win(monkeypatch, x, kernel, dtype, stride, tried):
    monkeypatch.setattr(autotune, "measure", lambda plans: {plan.lowering: 1 for plan in plans})
    operands = shaped(*x, dtype=dtype), shaped(*kernel, dtype=dtype)
    plan = explain(*operands, stride=stride, algorithm="autotune")
    assert ["xla" in step.seconds for step in plan.steps] == tried


@on_cpu
def test_a_cpu_skips_hopeless_candidates(race):
    step = tuned(shaped(1, 64, 32), shaped(4, 1, 32), groups=32)
    assert "depthwise" in step.seconds and not {"xla", "im2col"} & step.seconds.keys()


@pytest.mark.parametrize(
    ("kernel", "options", "candidates"),
    [
        ((7, 7, 3, 64), {"stride": 2}, "im2col, xla"),
        ((9, 8, 3, 64), {"exact": False, "precision": "default"}, "im2col, fft, xla"),
        ((3, 3, 4, 64), {"groups": 16}, "im2col, xla"),
        ((7, 7, 1, 64), {"groups": 64}, "im2col, depthwise, xla"),
        ((16, 16, 3, 64), {"stride": 16}, "im2col, reshape, xla"),
    ],
)
def test_what_a_gpu_tries(race, as_gpu, kernel, options, candidates):
    x = shaped(2, 64, 48, kernel[2] * options.get("groups", 1))
    assert ", ".join(tuned(x, shaped(*kernel), platform="gpu", **options).seconds) == candidates


def test_a_gpu_times_all_lanes_and_runs_the_winner(rng, monkeypatch, as_gpu):
    lanes = []

    def measure(plans):
        lanes.append(plans[0].task.target.lanes)
        return {plan.lowering: 1 / len(plan.lowering) for plan in plans}

    monkeypatch.setattr(autotune, "measure", measure)
    x, kernels = random(rng, (3, 2, 9, 4)), random(rng, (3, 2, 2, 6))
    f = functools.partial(conv, groups=2, algorithm="autotune", exact=False)
    assert explain(x[0], kernels[0], platform="gpu", **f.keywords).steps[0].lowering == "im2col"
    with planned_for("gpu"):
        actual = jax.jit(jax.vmap(f))(x, kernels)
    assert lanes == [1, 1, 1, 3]
    assert_close(actual, jax.vmap(functools.partial(reference.lax_conv, groups=2))(x, kernels))


@pytest.mark.parametrize(("other", "kept"), [(1.5, True), (0.95, True), (0.8, False)])
def test_the_rules_choice_stays_unless_another_clearly_wins(race, other, kept):
    by_rule = explain(X, KERNEL).steps[0].lowering
    race.side_effect = lambda plans, _: {
        p.lowering: 1 if p.lowering == by_rule else other for p in plans
    }
    assert (tuned().lowering == by_rule) == kept


def test_only_the_last_call_of_a_burst_is_awaited(monkeypatch):
    call = mock.Mock()
    monkeypatch.setattr(autotune, "_warmed_up", lambda *_: call)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: 2**-15 * call.call_count)
    assert set(tuned().seconds.values()) == {2**-15}
    assert call.call_count > 20 * call.return_value.block_until_ready.call_count


@pytest.mark.parametrize("all_fail", [False, True])
def test_a_candidate_that_fails_is_skipped(monkeypatch, all_fail):
    by_rule, run = explain(X, KERNEL).steps[0].lowering, Plan.run

    def failing(plan, *operands):
        if all_fail or plan.lowering == by_rule:
            raise jax.errors.JaxRuntimeError("no algorithm")
        return run(plan, *operands)

    monkeypatch.setattr(Plan, "run", failing)
    step = tuned()
    assert by_rule not in step.seconds
    assert (step.lowering == by_rule) == (not step.seconds) == all_fail


@pytest.mark.parametrize(("free", "tried"), [(2**20, {"xla"}), (2**10, set())])
def test_a_candidate_that_would_not_fit_is_not_run(monkeypatch, without_onednn, free, tried):
    """The operands take a quarter of a MiB, and their columns 20 times that."""
    device = mock.Mock(memory_stats=lambda: {"bytes_limit": 2**30, "bytes_in_use": 2**30 - free})
    room = autotune._room
    monkeypatch.setattr(autotune, "_room", lambda _: room(device))
    assert tuned(shaped(2, 1000, 16), shaped(40, 16, 16)).seconds.keys() == tried


def test_timings_last_as_long_as_the_compilation_cache(race, cache):
    race.side_effect = lambda plans, _: {p.lowering: 1 / i for i, p in enumerate(plans, 1)}
    assert tuned() == tuned()
    assert race.call_count == 1
    tuned(padding=1)
    assert race.call_count == len(list(cache.rglob("*.json"))) == 2


@pytest.mark.parametrize("changed", ["device_kind", "platform_version", "jax", "jaxconv"])
def test_another_device_or_version_is_measured_again(race, cache, as_gpu, monkeypatch, changed):
    assert tuned(platform="gpu") == tuned(platform="gpu")
    assert race.call_count == 1
    owners = {"device_kind": as_gpu, "platform_version": as_gpu.client, "jax": jax}
    name = changed if changed in ("device_kind", "platform_version") else "__version__"
    monkeypatch.setattr(owners.get(changed, stored_timings), name, "0.99.0")
    tuned(platform="gpu")
    assert race.call_count == 2


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b'{"xla": 0.0',
        b"\xff\x00\xfe",
        b"[]",
        b"{}",
        b'{"winograd": 0.1}',
        pytest.param(b"[" * 100_000, id="nested"),
        b'{"xla": "fast"}',
        b'{"xla": NaN}',
        b'{"xla": -1.0}',
    ],
)
def test_a_damaged_entry_is_measured_again(race, cache, damage):
    first = tuned()
    (entry,) = cache.rglob("*.json")
    entry.write_bytes(damage)
    assert tuned() == first
    assert (race.call_count, json.loads(entry.read_text())) == (2, first.seconds)


@pytest.mark.parametrize("obstacle", ["switched off", "in a bucket", "not writable"])
def test_without_a_usable_cache_it_measures_and_stores_nothing(race, cache, monkeypatch, obstacle):
    monkeypatch.chdir(cache)
    if obstacle == "in a bucket":
        jax.config.update("jax_compilation_cache_dir", "gs://bucket/cache")
    if obstacle == "not writable":
        (cache / "jaxconv").touch()
    jax.config.update("jax_enable_compilation_cache", obstacle != "switched off")
    try:
        assert tuned() == tuned()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert (race.call_count, list(cache.rglob("*.json"))) == (2, [])
