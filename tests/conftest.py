import gc
import importlib
import os
import random

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

from jaxconv._planner.plan import Plan

gc.set_threshold(100_000)  # JAX's caches hold millions of objects, which each collection visits.
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
ON_CPU = jax.default_backend() == "cpu"
# Compiling is most of the suite's time. This skips LLVM's optimiser, not XLA's own passes; the
# `optimized` fixture turns it back on.
jax.config.update("jax_disable_most_optimizations", ON_CPU)
# Accelerators multiply float32 in fewer bits by default, which the tolerances do not allow for.
if not ON_CPU:
    jax.config.update("jax_default_matmul_precision", "float32")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # An example is only a seed, so shrinking it would not simplify it.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        metavar="MODULE",
        help="fail at once if this does not import, where its tests would be skipped",
    )


def pytest_report_header():
    return f"device: {jax.devices()[0].device_kind}, JAX {jax.__version__}"


def pytest_configure(config):
    for name in config.getoption("--require"):
        importlib.import_module(name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sample(n)`, all cases but `n` become part of the sweep.

    Each case that stays is one with the most parameter values that no earlier one has.
    """
    tests = {}
    for item in items:
        if marker := item.get_closest_marker("sample"):
            tests.setdefault((item.nodeid.partition("[")[0], *marker.args), []).append(item)
    for (name, count), cases in tests.items():
        random.Random(name).shuffle(cases)
        seen = set()
        for _ in range(min(count, len(cases))):
            kept = max(cases, key=lambda case, seen=seen: len(_values(case) - seen))
            seen |= _values(kept)
            cases.remove(kept)
        for case in cases:
            case.add_marker("sweep")


def _values(case):
    """Every worker must pick the same cases, so a value that prints its address does not count."""
    return {f"{k}={v}" for k, v in case.callspec.params.items() if " at 0x" not in str(v)}


@pytest.fixture
def nnx():
    """NNX uses JAX's internals, so its last release does not always import with JAX's."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def ran(monkeypatch):
    """The plans that are traced."""
    plans, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, *a: plans.append(plan) or run(plan, *a))
    return plans


@pytest.fixture
def strict():
    """The library must not lean on implicit promotion, which users may have switched off."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def without_onednn(monkeypatch):
    """The plans that Arm processors and exports get. Call only newly jitted functions."""
    monkeypatch.setenv("JAXCONV_ONEDNN", "0")


@pytest.fixture(params=["with oneDNN", "without oneDNN"])
def each_cpu_plan(request):
    if request.param == "without oneDNN":
        request.getfixturevalue("without_onednn")


@pytest.fixture
def optimized():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", ON_CPU)
