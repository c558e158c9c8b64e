"""Times large and small filters against `jax.scipy.signal`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import signal
from tqdm import tqdm

import jaxconv
from benchmarks import contenders, timing

# (the input's shape, the kernel's)
FILTERS = [((1024, 1024), (k, k)) for k in (3, 5, 9, 15, 25, 65)]
FILTERS += [((2**17,), (k,)) for k in (3, 16, 64, 256, 1024, 4096)]
# (batch, length, channels), taps: a training step with one causal filter for each channel
BANKS = [((4, 8192, 64), 2048)]


def filter_calls(a, b):
    # Past this, the direct method takes seconds.
    methods = ["fft", "direct"] if b.size <= 225 or b.ndim == 1 else ["fft"]
    functions = {method: functools.partial(signal.convolve, method=method) for method in methods}
    functions["jaxconv"] = jaxconv.compat.signal.convolve
    if "direct" in methods:
        functions["ours, direct"] = functools.partial(functions["jaxconv"], method="direct")
    return {
        name: functools.partial(jax.jit(functools.partial(f, mode="same")), a, b)
        for name, f in functions.items()
    }


def bank_calls(x, kernel, dy):
    def ours(x, kernel):
        return jaxconv.conv(x, kernel, padding="CAUSAL", groups=x.shape[-1], exact=False)

    def by_fft(x, kernel):
        y = jax.vmap(lambda x: signal.fftconvolve(x, kernel[::-1, 0], axes=0))(x)
        return y[:, : x.shape[1]]

    return {
        name: functools.partial(jax.jit(contenders.training_step(f)), x, kernel, dy)
        for name, f in {"fft": by_fft, "jaxconv": ours}.items()
    }


def main(filters=FILTERS, banks=BANKS, rounds=7):
    rng = np.random.default_rng(0)

    def arrays(*shapes):
        return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]

    def label(shape):
        return "x".join(map(str, shape))

    races = {f"{label(b)} on {label(a)}": filter_calls(*arrays(a, b)) for a, b in filters}
    for x, taps in banks:
        operands = arrays(x, (taps, 1, x[-1]), x)
        races[f"{taps} on {label(x)}, training"] = bank_calls(*operands)
    rows = [["filter", "jaxconv, ms", 'method="direct", ms', "vs direct", "vs fft"]]
    for name, calls in tqdm(races.items(), unit="filter"):
        results = {method: call() for method, call in calls.items()}
        timing.check_agreement(name, results, timing.float32_tolerance())
        ms = timing.race(calls, rounds)
        direct, fft = (ms.get(method, math.nan) / ms["jaxconv"] for method in ("direct", "fft"))
        times = ms["jaxconv"], ms.get("ours, direct", "-")
        rows.append([name, *times, "-" if math.isnan(direct) else direct, fft])
    timing.show(rows)


if __name__ == "__main__":
    main()
