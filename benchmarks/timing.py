"""Side-by-side timing, and the reporting that all benchmarks share."""

import os
import platform
import statistics
import time
from importlib import metadata
from pathlib import Path

import jax
import numpy as np


def race(contenders, rounds=5, turn=0.1):
    """The median milliseconds per call of each function in `contenders`.

    They take turns, so a slow spell of the machine falls on all alike. A turn lasts `turn` seconds
    and its first call is dropped where there are more: that one meets cold caches and the previous
    contender's spinning threads. An accelerator gets bursts, so that no call waits for a launch.
    """
    burst = 1 if jax.default_backend() == "cpu" else 10
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            stamps = [time.perf_counter()]
            while stamps[-1] - stamps[0] < turn:
                for _ in range(burst - 1):
                    call()
                jax.block_until_ready(call())
                stamps.append(time.perf_counter())
            durations = list(np.diff(stamps) / burst)
            times[name] += durations[1:] or durations
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def check_agreement(label, results, tolerance):
    """Stops the benchmark unless all contenders' arrays match the first's."""
    (first, expected), *others = results.items()
    for name, actual in others:
        for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
            if a.shape != e.shape or not np.abs(a - e).max() <= tolerance * np.abs(e).max():
                raise SystemExit(f"{label}: {name} and {first} disagree; nothing was timed.")


def float32_tolerance():
    """Accelerators round float32 operands to 8 or 11 bits at the default precision."""
    return 1e-4 if jax.default_backend() == "cpu" else 2e-2


def tolerance(dtype):
    return {"int8": 0, "uint8": 0, "bfloat16": 2**-6}.get(dtype, float32_tolerance())


def machine():
    device = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
        device = f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores"
    return f"{device}, JAX {metadata.version('jax')}"


def show(rows):
    print(f"{machine()}\n\n{table(rows)}")


def table(rows):
    """Markdown that also lines up in a terminal. Floats get three significant digits."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def beside(default, other):
    return _cell(default) if default == other else f"{_cell(default)} ({_cell(other)})"


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
