"""Times every candidate plan of seeded layers, fits the CPU's prices, and reports the regret.

A pass's regret is the time of the plan that "auto" picks over that of the fastest candidate. Every
fourth layer is kept out of the fit, and the report is for those.
"""

import argparse
import json
import statistics
from pathlib import Path

import jax
import numpy as np
from scipy import optimize
from tqdm import tqdm

from benchmarks import odd, timing
from benchmarks.prices import sample
from jaxconv._planner import choose, cpu_rules
from jaxconv._spec.axis import Axis
from jaxconv._spec.dtypes import FLOAT32
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import PASSES, Op, Problem
from jaxconv._spec.target import Target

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


def timed(numbers, path):
    """The records in `path`, after it gains one for each layer that it lacks."""
    path.touch()
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for number in tqdm(sorted({*numbers} - {record["layer"] for record in records}), unit="layer"):
        plans = {op.value: choose.plan(*problem(number, op, algorithm="autotune")) for op in PASSES}
        seconds = {name: plan.seconds for name, plan in plans.items()}
        records.append({"machine": timing.machine(), "layer": number, "seconds": seconds})
        with path.open("a") as file:
            print(json.dumps(records[-1]), file=file)
        jax.clear_caches()
    return records


def races(records):
    """For each pass: its layer, its operation, and the seconds of each lowering."""
    return [(r["layer"], Op(op), seconds) for r in records for op, seconds in r["seconds"].items()]


def fit(passes):
    """The prices, in nanoseconds. oneDNN's come second, so that they change no plan without it."""
    prices = _fit_others([race for race in passes if race[0] < sample.MIXED], WITHOUT_ONEDNN, {})
    return dict(sorted((prices | _fit_others(passes, CPU, prices)).items()))


def _fit_others(passes, target, fixed):
    """The prices besides those in `fixed`, which make the estimates' relative errors small."""
    rows = [
        (race, plan.counts, 1e9 * seconds[plan.lowering])
        for race, (number, op, seconds) in enumerate(passes)
        for plan in choose.candidates(*problem(number, op, target))
        if plan.lowering in seconds
    ]
    race, counted, times = map(np.array, zip(*rows))
    names = sorted({name for counts in counted for name in counts} - fixed.keys())
    shares = (
        np.array([[counts.get(name, 0) for name in names] for counts in counted]) / times[:, None]
    )
    settled = [sum(n * fixed.get(name, 0) for name, n in each.items()) for each in counted] / times
    # The search starts where no one count explains more than a tenth of most timings.
    start = np.log(
        [0.1 / np.quantile(each[each > 0], 0.9) if each.any() else 1 for each in shares.T]
    )
    # A plan that is far behind the fastest of its pass decides nothing, so it weighs less.
    weights = np.array([(times[race == r].min() / time) ** 0.25 for r, time in zip(race, times)])

    def errors(logs):
        return np.concatenate(
            [weights * np.log(settled + shares @ np.exp(logs)), 0.02 * (logs - start)]
        )

    logs = optimize.least_squares(errors, start, loss="soft_l1", f_scale=0.3).x
    return {name: float(f"{price:.3g}") for name, price in zip(names, np.exp(logs))}


def regrets(passes, **options):
    """For each pass that has a choice, its regret and a description. The worst come first."""
    found = []
    for number, op, seconds in passes:
        arguments = problem(number, op, **options)
        names = {plan.lowering for plan in choose.candidates(*arguments)} & seconds.keys()
        if len(names) > 1:
            chosen, best = choose.plan(*arguments).lowering, min(names, key=seconds.get)
            layer = f"{odd.describe(sample.draw(number))}, {op.value}: {chosen} for {best}"
            found.append((seconds[chosen] / seconds[best], layer))
    return sorted(found, reverse=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=560, help="how many layers to time")
    parser.add_argument(
        "--timings",
        type=Path,
        default=Path("price-timings.jsonl"),
        help="keeps the timings, so that new counts can be fitted without timing again",
    )
    parser.add_argument("--output", type=Path, default=cpu_rules.PRICES_FILE, help="the table")
    args = parser.parse_args(argv)
    if jax.default_backend() != "cpu":
        parser.error("the prices are a CPU's: set JAX_PLATFORMS=cpu")

    records = timed(range(args.layers), args.timings)
    prices = fit(races(r for r in records if r["layer"] % 4 < 3))
    table = {"machines": sorted({r["machine"] for r in records}), "nanoseconds": prices}
    args.output.write_text(json.dumps(table, indent=2) + "\n")
    cpu_rules.PRICES.update(prices)

    rows = [["regret", "passes", "geometric mean", "over 2", "worst", "at"]]
    held_out = races(r for r in records if r["layer"] % 4 == 3)
    for label, options in SETTINGS.items():
        ratios, layers = zip(*regrets(held_out, **options))
        mean, over = statistics.geometric_mean(ratios), sum(ratio > 2 for ratio in ratios)
        rows.append([label, len(ratios), mean, over, ratios[0], layers[0]])
    timing.show(rows)


if __name__ == "__main__":
    main()
