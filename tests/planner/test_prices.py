"""The table of prices, the tool that writes it, and the steps that add a lowering."""

import copy
import dataclasses
import functools
import json
import math

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.prices import __main__ as tool
from benchmarks.prices import sample
from jaxconv import conv, explain
from jaxconv._arrays.schedule import Schedule
from jaxconv._lowerings.interface import Lowering
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import choose, prices
from jaxconv._spec.problem import Op
from tests import reference
from tests.helpers import assert_close, on_cpu, random, shaped, with_gradients


@pytest.fixture
def table(monkeypatch):
    """A copy of the table, which a test may change."""
    monkeypatch.setattr(prices, "TABLE", copy.deepcopy(prices.TABLE))
    return prices.TABLE


@pytest.fixture(scope="module")
def records():
    return tool.timed(0, tool.TIMINGS)


@pytest.fixture(scope="module")
def plans(records):
    return [plan for race in tool.races(records).values() for plan, _ in race]


def test_every_count_has_a_price_and_every_price_a_count(plans):
    assert {plan.lowering for plan in plans} == LOWERINGS.keys()
    for kind in ("counts", "parts"):
        counted = {name for plan in plans for name, n in getattr(plan, kind).items() if n}
        assert counted == prices.TABLE[kind].keys()
    assert all(0 < prices.estimate(plan) < math.inf for plan in plans)


def test_the_table_follows_from_the_stored_timings(records, plans, table):
    """It compares estimates, since counts that nearly coincide may share a price in any way."""
    stored = list(map(prices.estimate, plans))
    table.update(tool.table(records))
    np.testing.assert_allclose(list(map(prices.estimate, plans)), stored, rtol=0.02)


def test_a_plan_that_builds_slowly_must_repay_it(monkeypatch):
    def lowering(calls):
        monkeypatch.setattr(prices, "CALLS", calls)
        x, kernel = shaped(1, 64, 65, 1), shaped(14, 15, 1, 1)
        return explain(x, kernel, platform="cpu").steps[0].lowering

    assert lowering(1) == "xla" != lowering(10**6)


def test_counts_grow_with_the_repeats_of_a_rewrite():
    def products(groups):
        p, batch, target = tool.problem(0, Op.FORWARD, algorithm="im2col")
        p = p.replace(channels=24 * groups, features=40 * groups, groups=groups)
        return choose.plan(p, batch, target).counts["gemm_product"]

    assert products(3) == 3 * products(1)


def test_the_layers_include_the_awkward_kinds():
    layers = list(map(sample.draw, range(180)))
    assert any(each.c_in <= 2 and each.kernel[0] > 200 for each in layers)
    assert any(each.input[0] > 10_000 and each.input[0] % 2 for each in layers)
    assert any(min(each.dilation) > 16 and len(each.input) == 2 for each in layers)


@pytest.mark.sweep
@on_cpu
def test_the_tool_finds_the_prices_of_a_made_up_machine(table, monkeypatch, tmp_path, capsys):
    truth = {
        kind: {name: price * (1, 5, 0.2)[len(name) % 3] for name, price in table[kind].items()}
        for kind in ("counts", "parts")
    }

    def total(plan, kind):
        return sum(n * truth[kind][name] for name, n in getattr(plan, kind).items() if n)

    def measure(plans):
        return {p.lowering: [total(p, "counts") / 1e3, total(p, "parts") / 1e6] for p in plans}

    monkeypatch.setattr(tool, "measure", measure)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    options = [f"--timings={tmp_path / 'timings'}", f"--output={tmp_path / 'table'}", "--layers=90"]
    tool.main(options)
    row = next(line for line in capsys.readouterr().out.splitlines() if "default" in line)
    assert float(row.split("|")[3]) < 1.03
    found = json.loads((tmp_path / "table").read_text())
    for kind, name in [("counts", "gemm_product"), ("parts", "loop")]:
        assert found[kind][name] == pytest.approx(truth[kind][name], rel=0.1)
    assert len(tool.timed(91, tmp_path / "timings")) == 91  # Only one more is timed.


@pytest.mark.sweep
@on_cpu
def test_the_tool_times_every_candidate(tmp_path):
    [(_, _, *passes)] = tool.timed(1, tmp_path / "timings")
    for timings in passes:
        assert "im2col" in timings and len(timings) > 1
        assert all(call > 0 and build > 0 for call, build in timings.values())


@on_cpu
def test_a_new_lowering_needs_only_its_entry_and_its_prices(rng, table, monkeypatch):
    def forward(x, kernel, p, blocks):
        return jnp.einsum("n...c,co->n...o", x, kernel.reshape(p.channels, -1))

    new = Lowering(
        {Op.FORWARD: forward},
        Schedule.at_once,
        lambda p, schedule: {"toy_product": p.windows * p.elements("kernel")},
        "it is a toy",
        lambda p: True,
        lambda p: None if p.geometry.taps == p.groups == 1 else "it takes one tap",
    )
    monkeypatch.setitem(LOWERINGS, "toy", new)
    x, kernel, dy = (random(rng, shape) for shape in [(2, 13, 5), (1, 5, 7), (2, 13, 7)])
    assert explain(x, kernel).steps[0].lowering != "toy"
    assert "toy" in explain(x, kernel, algorithm="autotune").steps[0].seconds
    table["counts"]["toy_product"] = table["parts"]["toy"] = 1e-6
    assert explain(x, kernel).steps[0].reason == "it is a toy"
    assert explain(x, kernel, algorithm="toy").steps[1].rewrites == ("mirrored",)
    step = with_gradients(functools.partial(conv, algorithm="toy"))
    assert_close(step(x, kernel, dy), with_gradients(reference.lax_conv)(x, kernel, dy))
    monkeypatch.setitem(LOWERINGS, "toy", dataclasses.replace(new, worth_trying=lambda p: False))
    assert explain(x, kernel).steps[0].lowering != "toy"
