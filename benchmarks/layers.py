"""Times convolution layers in jaxconv, lax and PyTorch: forward, and as a training step."""

import argparse
import json
import statistics
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks import contenders, timing

MODES = ("forward", "train")
LOOSE, PLAIN, GATHER = "exact=False", "no oneDNN", "im2col"


def measure(layer, algorithm="auto", torch=None, rounds=5, turn=0.1, gather=True, dtype="float32"):
    """Milliseconds, as `{mode: {library: time}}`."""
    arrays = jax.device_put(layer.arrays(dtype))
    functions = {
        "lax": contenders.by_lax(layer),
        "jaxconv": contenders.by_jaxconv(layer, algorithm=algorithm),
        LOOSE: contenders.by_jaxconv(layer, algorithm=algorithm, exact=False),
    }
    if gather:
        functions[PLAIN] = contenders.by_jaxconv(layer, algorithm=algorithm)
        functions[GATHER] = contenders.by_jaxconv(layer, algorithm=GATHER)
    calls = {name: contenders.jax_calls(f, arrays) for name, f in functions.items()}
    if torch and dtype == "float32" and layer.pad_lo == layer.pad_hi:
        formats = contenders.torch_calls(torch, layer, jax.device_get(arrays))
        calls |= {f"torch {i}": each for i, each in enumerate(formats)}
    result = {}
    for mode in MODES:
        racing = {name: each[mode] for name, each in calls.items()}
        others = [name for name in (LOOSE, PLAIN, GATHER) if name in racing]
        default, results = contenders.program(racing["jaxconv"]), {}
        for name, call in list(racing.items()):
            with contenders.onednn(name != PLAIN):
                if name in others and contenders.program(call) == default:
                    del racing[name]  # A second timing would differ only by noise.
                else:
                    results[name] = jax.block_until_ready(call())
        timing.check_agreement(f"{layer.name}, {mode}", results, timing.tolerance(dtype))
        del results
        times = timing.race(racing, rounds, turn)
        times = dict.fromkeys(others, times["jaxconv"]) | times
        result[mode] = {name: times.pop(name) for name in ("jaxconv", *others, "lax")}
        if times:
            result[mode]["torch"] = min(times.values())
    return result


def peers(results):
    return [p for p in ("lax", "torch") if all(p in r["train"] for r in results.values())]


def speedups(results, mode, peer, ours="jaxconv"):
    return [times[mode][peer] / times[mode][ours] for times in results.values()]


def report(results, marks=None):
    """Each speed-up with the default, and in brackets with `exact=False` where that differs."""

    def with_mean(mode, peer, ours):
        ratios = speedups(results, mode, peer, ours)
        return [*ratios, statistics.geometric_mean(ratios)]

    columns = {"layer": [*results, "geometric mean"]}
    for library, by_layer in (marks or {}).items():
        columns[library] = [*by_layer.values(), ""]
    for mode in MODES:
        columns[f"{mode}, ms"] = [*(times[mode]["jaxconv"] for times in results.values()), ""]
        for peer in peers(results):
            pairs = zip(*(with_mean(mode, peer, ours) for ours in ("jaxconv", LOOSE)))
            columns[f"{mode} vs {peer}"] = [timing.beside(*pair) for pair in pairs]
        for ours in (PLAIN, GATHER):
            columns[f"{mode}, {ours} vs lax"] = with_mean(mode, "lax", ours)
    return timing.table([list(columns), *zip(*columns.values())])


def chart(results, title):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2 + 0.24 * len(results)), layout="constrained")
    labels = {"forward": "forward", "train": "training step", "lax": "lax", "torch": "PyTorch"}
    for axes, mode in zip(figure.subplots(1, 2, sharey=True), MODES):
        for i, peer in enumerate(peers(results)):
            ratios = speedups(results, mode, peer)
            label = f"against {labels[peer]}: {statistics.geometric_mean(ratios):.2f}x"
            rows = [row + 0.4 * i - 0.2 * (len(peers(results)) - 1) for row in range(len(ratios))]
            axes.barh(rows, [ratio - 1 for ratio in ratios], 0.4, left=1, label=label)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", title=labels[mode], xlabel="jaxconv's speed-up")
        axes.set(yticks=range(len(results)), yticklabels=results, ylim=(len(results) - 0.4, -0.6))
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.legend(loc="best", title="geometric mean")
    figure.suptitle(title)
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    contenders.add_layer_arguments(parser)
    parser.add_argument(
        "--dtype",
        nargs="+",
        choices=["float32", "bfloat16"],
        default=["float32"] if jax.default_backend() == "cpu" else ["float32", "bfloat16"],
    )
    parser.add_argument("--algorithm", default="auto")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each library takes")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    parser.add_argument("--json", type=Path, default="benchmark.json", help="where results go")
    parser.add_argument("--chart", type=Path, help="also draw the first dtype's speed-ups here")
    args = parser.parse_args(argv)

    layers = contenders.chosen_layers(parser, args)
    torch = None if args.no_torch else contenders.pytorch()
    title = timing.machine() + (f", PyTorch {torch.__version__}" if torch else "")

    record = {"machine": title, "algorithm": args.algorithm, "dtype": args.dtype[0]}
    record["batches"] = {layer.name: layer.batch for layer in layers}
    batches = "batches of {} to {}".format(*(f(record["batches"].values()) for f in (min, max)))
    print(f"Above 1, jaxconv is faster. In brackets: {LOOSE}.\n{contenders.LEGEND}")
    for dtype in args.dtype:
        results, marks = {}, {f"by {library}": {} for library in contenders.LIBRARIES}
        for layer in (progress := tqdm(layers, unit="layer")):
            progress.set_description(layer.name)
            results[layer.name] = measure(layer, args.algorithm, torch, args.rounds, dtype=dtype)
            for library in contenders.LIBRARIES:
                passes = contenders.passes_by(library, layer, dtype, algorithm=args.algorithm)
                marks[f"by {library}"][layer.name] = passes
        print(f"\n{title}, {dtype}, {batches}\n\n{report(results, marks)}")
        figures = {"milliseconds": results, **marks}
        record |= figures if dtype == record["dtype"] else {dtype: figures}
        args.json.write_text(json.dumps(record, indent=1))
    if args.chart:
        figure = chart(record["milliseconds"], f"{title}, {record['dtype']}")
        figure.savefig(args.chart, dpi=110)


if __name__ == "__main__":
    main()
