"""The table of prices, the tool that writes it, and the steps that add a lowering."""

import dataclasses
import functools
import json
import math

import jax.numpy as jnp
import pytest

from benchmarks.prices import __main__ as tool
from benchmarks.prices import sample
from jaxconv import conv, explain
from jaxconv._arrays.schedule import Schedule
from jaxconv._lowerings.interface import Lowering
from jaxconv._lowerings.registry import LOWERINGS
from jaxconv._planner import autotune, choose, cpu_rules
from jaxconv._spec.problem import PASSES, Op
from tests import reference
from tests.helpers import assert_close, on_cpu, random, with_gradients


@pytest.fixture
def prices(monkeypatch):
    """A copy of the table, which a test may change."""
    monkeypatch.setattr(cpu_rules, "PRICES", dict(cpu_rules.PRICES))
    return cpu_rules.PRICES


def test_every_count_has_a_price_and_every_price_a_count():
    plans = [
        p
        for n in range(0, 560, 5)
        for op in PASSES
        for p in choose.candidates(*tool.problem(n, op))
    ]
    assert {plan.lowering for plan in plans} == LOWERINGS.keys()
    assert {name for plan in plans for name in plan.counts} == cpu_rules.PRICES.keys()
    assert all(0 < cpu_rules.estimate(plan) < math.inf for plan in plans)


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
def test_the_tool_finds_the_prices_of_a_made_up_machine(prices, monkeypatch, tmp_path, capsys):
    truth = {name: price * (1, 5, 0.2)[len(name) % 3] for name, price in prices.items()}

    def measure(plans):
        return {p.lowering: 1e-9 * sum(n * truth[k] for k, n in p.counts.items()) for p in plans}

    monkeypatch.setattr(autotune, "measure", measure)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    monkeypatch.setattr(cpu_rules, "MARGINS", {})
    options = [f"--timings={tmp_path / 'timings'}", f"--output={tmp_path / 'table'}", "--layers=90"]
    tool.main(options)
    row = next(line for line in capsys.readouterr().out.splitlines() if "default" in line)
    assert float(row.split("|")[3]) < 1.03
    table = json.loads((tmp_path / "table").read_text())["nanoseconds"]
    assert table["gemm_product"] == pytest.approx(truth["gemm_product"], rel=0.1)
    assert len(tool.timed(range(91), tmp_path / "timings")) == 91  # Only one more is timed.


@on_cpu
def test_a_new_lowering_needs_only_its_entry_and_its_prices(rng, prices, monkeypatch):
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
    prices["toy_product"] = 1e-6
    assert explain(x, kernel).steps[0].reason == "it is a toy"
    assert explain(x, kernel, algorithm="toy").steps[1].rewrites == ("mirrored",)
    step = with_gradients(functools.partial(conv, algorithm="toy"))
    assert_close(step(x, kernel, dy), with_gradients(reference.lax_conv)(x, kernel, dy))
    monkeypatch.setitem(LOWERINGS, "toy", dataclasses.replace(new, worth_trying=lambda p: False))
    assert explain(x, kernel).steps[0].lowering != "toy"
