"""Times each pass of each layer alone, beside lax. A GPU's rules rest on these timings."""

import argparse
import functools

import jax
from tqdm import tqdm

from benchmarks import contenders, timing

PASSES = ("y", "dx", "dw")


def speedup(layer, arrays, index, algorithm, rounds):
    def one_pass(f):  # `jit` drops the other two.
        return jax.jit(lambda *arrays: contenders.training_step(f)(*arrays)[index])

    functions = contenders.by_lax(layer), contenders.by_jaxconv(layer, algorithm=algorithm)
    calls = {n: functools.partial(one_pass(f), *arrays) for n, f in zip(("lax", "ours"), functions)}
    results = {name: call() for name, call in calls.items()}
    timing.check_agreement(layer.name, results, timing.tolerance(arrays[0].dtype.name))
    ms = timing.race(calls, rounds)
    return ms["lax"] / ms["ours"]


def main(argv=None, rounds=3):
    parser = argparse.ArgumentParser(description=__doc__)
    contenders.add_layer_arguments(parser)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--algorithm", default="auto")
    args = parser.parse_args(argv)
    rows = [["speed-up over lax", *PASSES]]
    for layer in tqdm(contenders.chosen_layers(parser, args), unit="layer"):
        arrays = jax.device_put(layer.arrays(args.dtype))
        ratios = (speedup(layer, arrays, i, args.algorithm, rounds) for i in range(3))
        rows.append([layer.name, *ratios])
    timing.show(rows)


if __name__ == "__main__":
    main()
