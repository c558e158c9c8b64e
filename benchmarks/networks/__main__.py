"""Times whole models: plain, with `swap` or `install`, and in PyTorch."""

import argparse
import contextlib
import functools
import re
import time

import jax
import numpy as np
from tqdm import tqdm

import jaxconv
from benchmarks import contenders, timing
from benchmarks.networks.models import MODELS
from benchmarks.networks.work import Work


def compiled(work, wrap, line=contextlib.nullcontext):
    """A call to the program, the seconds to trace and compile it, and its temporary bytes."""
    jax.clear_caches()
    with line():
        start = time.perf_counter()
        program = jax.jit(work.program(wrap)).lower(*work.arguments).compile()
        seconds = time.perf_counter() - start
    temporaries = program.memory_analysis().temp_size_in_bytes
    return functools.partial(program, *work.arguments), seconds, temporaries


def check(work, calls, peers):
    """Rounding can flip a ReLU or a max pool, which moves gradients far more than the output."""
    results = {name: call() for name, call in calls.items()}
    outputs = {name: work.channels_last(y) for name, (y, *_) in results.items()}
    outputs |= {name: call() for name, call in peers.items()}
    timing.check_agreement("outputs", outputs, 10 * timing.float32_tolerance())
    if work.training:
        flat = {
            name: np.concatenate([np.ravel(a) for a in jax.tree.leaves(gradients)])
            for name, (_, gradients, _) in results.items()
        }
        timing.check_agreement("gradients", flat, 0.1)


def measure(model, training, algorithm, rounds):
    """One row. A pair is the figure for the default, then the one for `exact=False`."""
    work, swap = Work(model, training), functools.partial(jaxconv.swap, algorithm=algorithm)
    installed = functools.partial(contenders.installed, algorithm=algorithm)
    wraps = {"plain": [lambda f: f], "install": [lambda f: f, installed], "swap": [swap]}
    wraps |= {"inexact": [functools.partial(swap, exact=False)]} if training else {}
    calls, seconds, temporaries, peers = {}, {}, {}, {}
    for name, wrap in wraps.items():
        calls[name], seconds[name], temporaries[name] = compiled(work, *wrap)
    if contenders.pytorch():
        from benchmarks.networks import in_torch

        peers = in_torch.calls(model, work.flax_params, work.x, training)
    check(work, calls, peers)
    if model.framework != "Flax":
        calls["twin"], *_ = compiled(Work(model._replace(framework="Flax"), training), swap)
    ms, ours = timing.race(calls | peers, rounds), list(wraps)[2:]
    row = {"swap, ms": [ms[name] for name in ours]}
    row["vs plain"] = [ms["plain"] / ms[name] for name in ours]
    if peers:
        row["vs PyTorch"] = [min(map(ms.get, peers)) / ms[name] for name in ours]
    if "twin" in ms:
        row["vs Flax twin"] = [ms["twin"] / ms["swap"]]
    row["install vs swap"] = [ms["swap"] / ms["install"]]
    row["install vs plain"] = [ms["plain"] / ms["install"]]
    row["temporaries, MB"] = [temporaries["swap"] / 1e6]
    row["plain's, MB"] = [temporaries["plain"] / 1e6]
    row["compile time, over plain"] = [seconds["swap"] / seconds["plain"]]
    return row


def show(title, rows):
    columns = list(max(rows.values(), key=len))
    compared = (c for c in columns if c.startswith(("vs", "install", "compile")))
    ratios = {c: [row[c] for row in rows.values() if c in row] for c in compared}
    rows = rows | {"geometric mean": {c: np.exp(np.log(v).mean(0)) for c, v in ratios.items()}}

    def cell(figures):
        return "-" if figures is None else timing.beside(figures[0], figures[-1])

    body = [[name, *(cell(row.get(c)) for c in columns)] for name, row in rows.items()]
    timing.show([[title, *columns], *body])
    print()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for the models' names")
    parser.add_argument("--batch", type=int, help="train every model on this many examples")
    parser.add_argument("--only", choices=["training", "inference"])
    parser.add_argument("--algorithm", default="auto")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each library takes")
    args = parser.parse_args(argv)
    models = {
        name: model._replace(batch=args.batch or model.batch * contenders.batch_factor())
        for name, model in MODELS.items()
        if re.search(args.filter, name)
    }
    if not models:
        parser.error(f"none of {', '.join(MODELS)} matches {args.filter!r}")

    for kind in [args.only] if args.only else ["training", "inference"]:
        rows = {
            name: measure(model, kind == "training", args.algorithm, args.rounds)
            for name, model in tqdm(models.items(), kind, unit="model")
        }
        show(kind, rows)
    print("In brackets: with exact=False. Inference is on one example.")


if __name__ == "__main__":
    main()
