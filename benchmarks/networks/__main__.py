"""Times whole models: plain, with `swap` or `install`, in PyTorch and in ONNX Runtime."""

import argparse
import contextlib
import functools
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import jaxconv
from benchmarks import contenders, timing
from benchmarks.networks.models import MODELS
from benchmarks.networks.work import Work

MAPS = Path("/proc/self/maps")


class Program(NamedTuple):
    call: Callable
    seconds: float  # to trace and compile it
    temporaries: int  # bytes
    mappings: int  # of memory, which it holds once it has run. Only Linux lists them.


def compiled(work, wrap, line=contextlib.nullcontext):
    def mappings():
        return MAPS.read_text().count("\n") if MAPS.exists() else np.nan

    jax.clear_caches()
    gc.collect()
    before = mappings()
    with line():
        start = time.perf_counter()
        program = jax.jit(work.program(wrap)).lower(*work.arguments).compile()
        seconds = time.perf_counter() - start
    call = functools.partial(program, *work.arguments)
    jax.block_until_ready(call())
    return Program(call, seconds, program.memory_analysis().temp_size_in_bytes, mappings() - before)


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


def peers_of(work):
    """The other libraries' calls. ONNX Runtime only infers, and gets its models from PyTorch."""
    if not contenders.pytorch():
        return {}
    from benchmarks.networks import in_onnx, in_torch

    arguments = work.model, work.flax_params, work.x
    found = {("PyTorch", key): f for key, f in in_torch.calls(*arguments, work.training).items()}
    return found if work.training else found | {("ONNX Runtime", None): in_onnx.call(*arguments)}


def measure(model, training, args):
    """One row. A pair is the figure for the default, then the one for `exact=False`."""
    work, swap = Work(model, training), functools.partial(jaxconv.swap, algorithm=args.algorithm)
    plain, ours = compiled(work, lambda f: f), compiled(work, swap)
    row = {
        "build, s": [ours.seconds],
        "build over plain": [ours.seconds / plain.seconds],
        "temporaries, MB": [ours.temporaries / 1e6],
        "plain's, MB": [plain.temporaries / 1e6],
        "mappings": [ours.mappings],
        "plain's": [plain.mappings],
    }
    if not args.rounds:
        return row
    calls, peers = {"plain": plain.call, "swap": ours.call}, peers_of(work)
    if not args.only_swap:
        installed = functools.partial(contenders.installed, algorithm=args.algorithm)
        calls["install"] = compiled(work, lambda f: f, installed).call
    if training and not args.only_swap:
        calls["inexact"] = compiled(work, functools.partial(swap, exact=False)).call
    check(work, calls, peers)
    if model.framework != "Flax" and not args.only_swap:
        calls["twin"] = compiled(Work(model._replace(framework="Flax"), training), swap).call
    ms = timing.race(calls | peers, args.rounds)
    row["swap, ms"] = times = [ms[name] for name in ("swap", "inexact") if name in ms]
    row["vs plain"] = [ms["plain"] / each for each in times]
    for library in dict(peers.keys()):
        best = min(ms[key] for key in peers if key[0] == library)
        row[f"vs {library}"] = [best / each for each in times]
    if "twin" in ms:
        row["vs Flax twin"] = [ms["twin"] / ms["swap"]]
    if "install" in ms:
        row["install vs swap"] = [ms["swap"] / ms["install"]]
        row["install vs plain"] = [ms["plain"] / ms["install"]]
    return row


def show(title, rows):
    columns = list(max(rows.values(), key=len))
    compared = (c for c in columns if re.search("vs |build over", c))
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
    parser.add_argument(
        "--rounds", type=int, default=5, help="turns for each library; 0 only builds"
    )
    parser.add_argument("--only-swap", action="store_true", help="skip install and exact=False")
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
            name: measure(model, kind == "training", args)
            for name, model in tqdm(models.items(), kind, unit="model")
        }
        show(kind, rows)
    print("In brackets: with exact=False. Inference is on one example.")


if __name__ == "__main__":
    main()
