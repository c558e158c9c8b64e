"""Times one decoding step under `scan`: `causal_conv_step` against the same step in lax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from benchmarks import timing

# name: (batch, channels, features, taps, dilation, groups)
LAYERS = {
    "Mamba, batch 1": (1, 1536, 1536, 4, 1, 1536),
    "Mamba, batch 8": (8, 1536, 1536, 4, 1, 1536),
    "WaveNet, dilation 1": (1, 64, 128, 2, 1, 1),
    "WaveNet, dilation 64": (1, 64, 128, 2, 64, 1),
    "codec, 7 taps, batch 4": (4, 256, 256, 7, 3, 1),
}


def lax_step(x, kernel, state, dilation, groups):
    joined = jnp.concatenate([state, x], 1)
    numbers = ("NWC", "WIO", "NWC")
    y = jax.lax.conv_general_dilated(
        joined, kernel, (1,), "VALID", None, (dilation,), numbers, groups
    )
    return y, joined[:, 1:]


def decode(step, signal, kernel, state):
    return jax.lax.scan(lambda state, x: step(x, kernel, state)[::-1], state, signal)


def main(layers=LAYERS, steps=256, rounds=7):
    rng, rows = np.random.default_rng(0), [["layer", "µs per step", "vs lax"]]
    for name, (batch, channels, features, taps, dilation, groups) in layers.items():
        shapes = [
            (steps, batch, 1, channels),
            (taps, channels // groups, features),
            (batch, (taps - 1) * dilation, channels),
        ]
        arrays = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
        calls = {}
        for library, step in {"lax": lax_step, "jaxconv": jaxconv.causal_conv_step}.items():
            step = functools.partial(step, dilation=dilation, groups=groups)
            calls[library] = functools.partial(jax.jit(functools.partial(decode, step)), *arrays)
        results = {library: call() for library, call in calls.items()}
        timing.check_agreement(name, results, timing.float32_tolerance())
        ms = timing.race(calls, rounds)
        rows.append([name, 1e3 * ms["jaxconv"] / steps, ms["lax"] / ms["jaxconv"]])
    timing.show(rows)


if __name__ == "__main__":
    main()
