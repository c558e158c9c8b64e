"""Times a training step of whole Flax networks, plain and under `jaxconv.swap`."""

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


def measure(model, shape, algorithm="auto", rounds=5):
    """Milliseconds per step and seconds to trace and compile, each as `{library: time}`."""
    x = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
    state = random_variables(model, x)
    params = state.pop("params")

    def loss(params, state, x):
        y, state = model.apply({"params": params, **state}, x, mutable=["batch_stats"])
        return jnp.mean(y**2), (y, state)

    swap = functools.partial(jaxconv.swap, loss, algorithm=algorithm)
    calls, compiling = {}, {}
    for name, f in {"lax": loss, "jaxconv": swap(), "exact=False": swap(exact=False)}.items():
        jax.clear_caches()
        start = time.perf_counter()
        step = jax.jit(jax.grad(f, has_aux=True)).lower(params, state, x).compile()
        compiling[name] = time.perf_counter() - start
        calls[name] = functools.partial(step, params, state, x)
    # Rounding can flip a ReLU or a max pool, which moves gradients by far more than it moves y.
    results = {name: call() for name, call in calls.items()}
    outputs = {name: y for name, (_, (y, _)) in results.items()}
    timing.check_agreement("outputs", outputs, 10 * timing.float32_tolerance())
    flat = {
        name: np.concatenate([np.ravel(a) for a in jax.tree.leaves(grads)])
        for name, (grads, _) in results.items()
    }
    timing.check_agreement("gradients", flat, 0.1)
    return timing.race(calls, rounds), compiling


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

    rows = [["network", "swap, ms", "speed-up", "exact=False", "compile: plain, s", "swap, s"]]
    for name in tqdm(names, unit="network"):
        model, shape = NETWORKS[name]
        ms, seconds = measure(model, (args.batch, *shape), args.algorithm, args.rounds)
        speedups = (ms["lax"] / ms[ours] for ours in ("jaxconv", "exact=False"))
        rows.append([name, ms["jaxconv"], *speedups, seconds["lax"], seconds["jaxconv"]])
    timing.show(rows)


if __name__ == "__main__":
    main()
