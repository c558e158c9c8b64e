"""Times a training step of whole Flax networks, plain and under `swap`, and in PyTorch."""

import argparse
import functools
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jaxconv
from benchmarks import contenders, timing
from benchmarks.models import NETWORKS


def random_variables(model, x):
    """Like `model.init`, without the wait for its compilation."""
    rng = np.random.default_rng(0)

    def fill(path, a):
        if path[-1].key != "kernel":
            return jnp.full(a.shape, path[-1].key in ("scale", "var"), a.dtype)
        return jnp.asarray(rng.normal(0, np.prod(a.shape[:-1]) ** -0.5, a.shape), a.dtype)

    return jax.tree.map_with_path(fill, jax.eval_shape(model.init, jax.random.key(0), x))


def torch_steps(model, params, x):
    """One for each of PyTorch's memory formats, if it is there."""
    if not (torch := contenders.pytorch()):
        return {}
    from benchmarks.torch_model import TorchModel

    formats = torch.contiguous_format, torch.channels_last
    return {f: TorchModel(model.network, params, f).training_step(x) for f in formats}


def measure(model, shape, algorithm="auto", rounds=5):
    """Milliseconds per step, seconds to compile and megabytes of temporaries, each by library."""
    x = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
    state = random_variables(model, x)
    params = state.pop("params")

    def loss(params, state, x):
        y, state = model.apply({"params": params, **state}, x, mutable=["batch_stats"])
        return jnp.mean(y**2), (y, state)

    swap = functools.partial(jaxconv.swap, loss, algorithm=algorithm)
    calls, compiling, megabytes = {}, {}, {}
    for name, f in {"lax": loss, "jaxconv": swap(), "exact=False": swap(exact=False)}.items():
        jax.clear_caches()
        start = time.perf_counter()
        step = jax.jit(jax.grad(f, has_aux=True)).lower(params, state, x).compile()
        compiling[name] = time.perf_counter() - start
        megabytes[name] = step.memory_analysis().temp_size_in_bytes / 1e6
        calls[name] = functools.partial(step, params, state, x)
    # Rounding can flip a ReLU or a max pool, which moves gradients by far more than it moves y.
    results, peers = {name: call() for name, call in calls.items()}, torch_steps(model, params, x)
    outputs = {name: y for name, (_, (y, _)) in results.items()}
    outputs |= {name: call() for name, call in peers.items()}
    timing.check_agreement("outputs", outputs, 10 * timing.float32_tolerance())
    flat = {
        name: np.concatenate([np.ravel(a) for a in jax.tree.leaves(grads)])
        for name, (grads, _) in results.items()
    }
    timing.check_agreement("gradients", flat, 0.1)
    ms = timing.race(calls | peers, rounds)
    if peers:
        ms["PyTorch"] = min([ms.pop(name) for name in peers])
    return ms, compiling, megabytes


def row(ms, seconds, megabytes):
    """By column: the figure for the default, then the one for `exact=False`."""
    ours = ("jaxconv", "exact=False")
    peers = {"vs Flax": "lax", "vs PyTorch": "PyTorch"}
    cells = {"swap, ms": [ms[name] for name in ours]}
    cells |= {c: [ms[peer] / ms[name] for name in ours] for c, peer in peers.items() if peer in ms}
    cells["temporaries, over Flax's"] = [megabytes[name] / megabytes["lax"] for name in ours]
    cells["compile time, over Flax's"] = [seconds[name] / seconds["lax"] for name in ours]
    return cells


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for network names")
    parser.add_argument("--batch", type=int, default=4 * contenders.batch_factor())
    parser.add_argument("--algorithm", default="auto")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each library takes")
    args = parser.parse_args(argv)
    names = [name for name in NETWORKS if re.search(args.filter, name)]
    if not names:
        parser.error(f"none of {', '.join(NETWORKS)} matches {args.filter!r}")

    rows = {}
    for name in tqdm(names, unit="network"):
        model, shape = NETWORKS[name]
        rows[name] = row(*measure(model, (args.batch, *shape), args.algorithm, args.rounds))
    columns = list(rows[names[0]])
    means = {c: np.exp(np.log([each[c] for each in rows.values()]).mean(0)) for c in columns}
    rows["geometric mean"] = means
    body = [[name, *(timing.beside(*each[c]) for c in columns)] for name, each in rows.items()]
    timing.show([["network", *columns], *body])
    print("\nIn brackets: with exact=False.")


if __name__ == "__main__":
    main()
