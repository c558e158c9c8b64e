"""Fits the CPU's prices to the stored timings of seeded layers, and reports the regret.

A pass's regret is the cost of the plan that "auto" picks over that of the cheapest candidate. It is
reported for every fourth layer, under prices that are fitted to the others.
"""

import argparse
import json
import statistics
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks import odd, timing
from benchmarks.prices import sample
from benchmarks.prices.fit import fit
from benchmarks.prices.measure import measure
from jaxconv._planner import choose, onednn_guard, prices
from jaxconv._spec.axis import Axis
from jaxconv._spec.dtypes import FLOAT32
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import PASSES, Problem
from jaxconv._spec.target import Target

# A line has a layer's number and its machine, then what `measure` returns for each pass.
TIMINGS = Path(__file__).with_name("timings.jsonl")

CPU, WITHOUT_ONEDNN = Target("cpu"), Target("cpu", onednn=())
SETTINGS = {
    "default": {"exact": True},
    "exact=False": {"exact": False},
    "without oneDNN": {"exact": True, "target": WITHOUT_ONEDNN},
}


def problem(number, op, target=CPU, **options):
    """The arguments of the planner, for one pass of a seeded layer."""
    layer = sample.draw(number)
    layer = layer.transposed() if layer.op == "deconv" else layer
    fields = layer.input, layer.kernel, layer.stride, layer.dilation, layer.pad_lo, layer.pad_hi
    g, precision = Geometry(tuple(map(Axis, *fields))), jax.lax.Precision.DEFAULT
    p = Problem(op, g, layer.c_in, FLOAT32, FLOAT32, layer.c_out, layer.groups, precision)
    return p.replace(**{"exact": False} | options), (layer.batch,), target


def timed(count, path):
    """The records in `path`, after it gains one for each of the first `count` layers."""
    records = list(map(json.loads, path.read_text().splitlines() if path.exists() else []))
    for number in tqdm(range(len(records), count), unit="layer", disable=count <= len(records)):
        passes = [measure(_usable(number, op)) for op in PASSES]
        records.append([number, timing.machine(), *passes])
        with path.open("a") as file:
            print(json.dumps(records[-1], separators=",:"), file=file)
        jax.clear_caches()
    return records


def _usable(number, op):
    """The candidates that this machine may run."""
    plans = choose.candidates(*problem(number, op))
    return [p for p in plans if not (p.onednn_call and onednn_guard.refusal(p.onednn_call, CPU))]


def races(records, **options):
    """For each layer and pass, the candidates with their timings."""
    return {
        (number, op): [
            (plan, timings[plan.lowering])
            for plan in choose.candidates(*problem(number, op, **options))
            if plan.lowering in timings
        ]
        for number, _, *passes in records
        for op, timings in zip(PASSES, passes)
    }


def table(records):
    machines = sorted({machine for _, machine, *_ in records})
    return {"machines": machines} | fit(list(races(records).values()))


def regrets(records, **options):
    """For each pass that has a choice, its regret and a description. The worst come first."""
    found = []
    for (number, op), race in races(records, **options).items():
        costs = {plan.lowering: call + 1e3 * build / prices.CALLS for plan, (call, build) in race}
        chosen = choose.plan(*problem(number, op, **options)).lowering
        if len(costs) > 1 and chosen in costs:
            best = min(costs, key=costs.get)
            layer = f"{odd.describe(sample.draw(number))}, {op.value}: {chosen} for {best}"
            found.append((costs[chosen] / costs[best], layer))
    return sorted(found, reverse=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=0, help="first time up to this many layers")
    parser.add_argument("--timings", type=Path, default=TIMINGS, help="where timings are stored")
    parser.add_argument("--output", type=Path, default=prices.FILE, help="the table")
    args = parser.parse_args(argv)
    if jax.default_backend() != "cpu":
        parser.error("the prices are a CPU's: set JAX_PLATFORMS=cpu")

    if len(records := timed(args.layers, args.timings)) < 4:
        parser.error(f"{args.timings} has too few timings: pass --layers")
    args.output.write_text(json.dumps(table(records), indent=2) + "\n")

    held_out = records[3::4]
    prices.TABLE.update(table([each for each in records if each not in held_out]))
    rows = [["regret", "passes", "geometric mean", "over 2", "worst", "at"]]
    for label, options in SETTINGS.items():
        ratios, layers = zip(*regrets(held_out, **options))
        mean, over = statistics.geometric_mean(ratios), sum(ratio > 2 for ratio in ratios)
        rows.append([label, len(ratios), mean, over, ratios[0], layers[0]])
    timing.show(rows)


if __name__ == "__main__":
    main()
