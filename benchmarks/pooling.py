"""Times `max_pool` and `avg_pool` against lax's `reduce_window`, forward and in training."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv
from benchmarks import timing

# name: (shape, kernel, stride, layout)
POOLS = {
    "3x3 s2, 64 channels": ((8, 112, 112, 64), 3, 2, "channels_last"),
    "2x2, 32 channels": ((64, 32, 32, 32), 2, 2, "channels_last"),
    "3x3 s1, 192 channels": ((8, 28, 28, 192), 3, 1, "channels_last"),
    "3x3 s2, RGB": ((8, 224, 224, 3), 3, 2, "channels_last"),
    "3x3 s2, channels first": ((8, 64, 112, 112), 3, 2, "channels_first"),
    "2x2, channels first": ((64, 32, 32, 32), 2, 2, "channels_first"),
    "13x13 s1, 128 channels": ((2, 20, 20, 128), 13, 1, "channels_last"),
    "31x31 s1, 1 channel": ((1, 256, 256, 1), 31, 1, "channels_last"),
    "7x7 global, 512 channels": ((32, 7, 7, 512), 7, 7, "channels_last"),
}


def lax_pool(x, kernel_size, stride, padding, layout, mean):
    def full(sizes):
        return (1, *sizes, 1) if layout == "channels_last" else (1, 1, *sizes)

    initial, operation = (0.0, lax.add) if mean else (-np.inf, lax.max)
    y = lax.reduce_window(x, initial, operation, full(kernel_size), full(stride), padding)
    return y / math.prod(kernel_size) if mean else y


def train(pool, x, dy):
    y, pull_back = jax.vjp(pool, x)
    return y, *pull_back(dy)


def main(pools=POOLS, rounds=5):
    rng = np.random.default_rng(0)
    rows = [["pool", "forward, ms", "vs lax", "training step, ms", "vs lax"]]
    for kind, ours in {"max": jaxconv.max_pool, "mean": jaxconv.avg_pool}.items():
        for name, (shape, k, s, layout) in pools.items():
            options = {"kernel_size": (k, k), "stride": (s, s), "padding": "SAME", "layout": layout}
            functions = {
                "lax": functools.partial(lax_pool, **options, mean=kind == "mean"),
                "jaxconv": functools.partial(ours, **options),
            }
            x = jnp.asarray(rng.standard_normal(shape, np.float32))
            dy = jnp.asarray(rng.standard_normal(functions["lax"](x).shape, np.float32))
            rows.append([f"{kind} {name}"])
            for step in (lambda pool, x, dy: pool(x), train):
                jitted = {n: jax.jit(functools.partial(step, f)) for n, f in functions.items()}
                calls = {n: functools.partial(f, x, dy) for n, f in jitted.items()}
                results = {n: call() for n, call in calls.items()}
                timing.check_agreement(name, results, timing.float32_tolerance())
                ms = timing.race(calls, rounds)
                rows[-1] += [ms["jaxconv"], ms["lax"] / ms["jaxconv"]]
    timing.show(rows)


if __name__ == "__main__":
    main()
