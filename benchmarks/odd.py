"""Times seeded odd layers against lax, and lists the worst first."""

import argparse
import dataclasses
import json
import math
import statistics
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks import contenders, layers, timing

MAX_TAPS, MAX_CHANNELS = 400, 200


def draw(rng, work=(2e6, 1e9), elements=4e6):
    """A layer whose multiply-adds lie within `work`, and whose arrays have at most `elements`."""
    while True:
        layer = _any_layer(rng, elements)
        pixels, windows = (layer.batch * math.prod(s) for s in (layer.input, layer.output))
        weights = math.prod(layer.kernel) * layer.c_in * layer.c_out // layer.groups
        largest = max(pixels * layer.c_in, windows * layer.c_out, weights)
        # lax also multiplies the zeros between strides, and must finish in reasonable time.
        padded_work = max(pixels, windows) * weights
        if largest <= elements and work[0] <= windows * weights and padded_work <= work[1]:
            return layer.transposed() if rng.random() < 0.25 else layer


def _any_layer(rng, elements):
    def between(low, high):
        """Each factor of two is as likely as the next."""
        return min(int(math.exp(rng.uniform(math.log(low), math.log(high + 1)))), high)

    def sometimes(chance, low, high):
        return between(low, high) if rng.random() < chance else 1

    rank = int(rng.integers(1, 4))
    taps, strided, dilated, few = between(1, MAX_TAPS), *(rng.random(3) < (0.4, 0.25, 0.2))
    extent = between(16, int(elements) // 16) ** (1 / rank)
    axes = []
    for share in rng.dirichlet([4] * rank):
        k = max(int(taps**share + 0.3), 1)
        s = between(1, k) if strided else 1
        d = between(1, 256 // 4 ** (rank - 1)) if dilated else 1
        span, padded = (k - 1) * d + 1, not few and rng.random() < 0.6
        lo, hi = ((span - 1) // 2, span // 2) if padded else (0, 0)
        out = between(1, 4) if few else max(int(extent * rng.uniform(0.6, 1.6) / s), 1)
        axes.append(((out - 1) * s + span - lo - hi + int(rng.integers(s)), out, k, s, d, lo, hi))
    groups = sometimes(0.55, 2, 256)
    channels = sometimes(0.65 if groups > 1 else 0.95, 1, MAX_CHANNELS)
    features = sometimes(0.7 if channels == 1 else 0.95, 1, MAX_CHANNELS)
    sizes = (sometimes(0.65, 2, 64), groups, groups * channels, groups * features)
    return contenders.Layer("odd", "conv", *sizes, *map(list, zip(*axes)))


def describe(layer):
    def axes(sizes):
        return "x".join(map(str, sizes))

    words = [layer.op, axes([layer.batch, *layer.input]), f"{layer.c_in}>{layer.c_out}"]
    options = {"g": [layer.groups], "k": layer.kernel, "s": layer.stride, "d": layer.dilation}
    words += [name + axes(sizes) for name, sizes in options.items() if max(sizes) > 1]
    return " ".join(words + ["padded"] * any(layer.pad_hi))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="how many layers to draw")
    parser.add_argument("--show", type=int, default=15, help="how many of the worst to list")
    parser.add_argument("--work", type=float, default=1e9, help="the most multiply-adds in a pass")
    parser.add_argument("--algorithm", default="auto")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each library takes")
    parser.add_argument("--save", type=Path, help="write the listed layers, for --shapes")
    args = parser.parse_args(argv)

    rng = np.random.default_rng(args.seed)
    drawn = [draw(rng, (args.work / 500, args.work)) for _ in range(args.count)]
    results = {
        i: layers.measure(layer, args.algorithm, rounds=args.rounds, turn=0.03, gather=False)
        for i, layer in enumerate(tqdm(drawn, unit="layer"))
    }
    columns = [(mode, ours) for mode in layers.MODES for ours in ("jaxconv", layers.LOOSE)]
    ratios = np.array([layers.speedups(results, mode, "lax", ours) for mode, ours in columns]).T

    def cells(four):
        return [timing.beside(*four[:2]), timing.beside(*four[2:])]

    def marks(layer):
        libraries = contenders.LIBRARIES
        return [contenders.passes_by(name, layer, algorithm=args.algorithm) for name in libraries]

    worst = np.argsort(ratios.min(1))[: args.show]
    rows = [
        [describe(drawn[i]), *marks(drawn[i]), results[i]["forward"]["jaxconv"], *cells(ratios[i])]
        for i in worst
    ]
    means = list(map(statistics.geometric_mean, ratios.T))
    header = [f"seed {args.seed}", "by oneDNN", "by XLA", "forward, ms"]
    footer = ["geometric mean", "", "", "", *cells(means)]
    timing.show([[*header, "forward vs lax", "train vs lax"], *rows, footer])
    if args.save:
        named = (dataclasses.asdict(drawn[i]) | {"name": describe(drawn[i])} for i in worst)
        args.save.write_text("".join(json.dumps(each) + "\n" for each in named))


if __name__ == "__main__":
    main()
