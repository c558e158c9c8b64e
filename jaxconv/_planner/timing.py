"""Times compiled programs side by side, for `"autotune"` and for `profile`."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxconv._spec import Shape

_HOPELESS = 3  # A program this many times slower than the best gets no further rounds.
_BURST_SECONDS, _LONGEST_BURST = 0.005, 32


def race(calls: Mapping[str, Callable[[], Any]], rounds: int = 6) -> dict[str, float]:
    """The least seconds of each call. Each has run before, so that none is still being loaded."""
    best = {name: _burst(call, 1) for name, call in calls.items()}
    # The programs take turns, so that a slow spell of the machine falls on all alike.
    for number in range(rounds - 1):
        for name, call in calls.items():
            if number == 0 or best[name] < _HOPELESS * min(best.values()):
                length = min(math.ceil(_BURST_SECONDS / best[name]), _LONGEST_BURST)
                best[name] = min(best[name], _burst(call, length))
    return best


def noise(shape: Shape, dtype: Any) -> np.ndarray:
    """An operand to time with. It repeats, since drawing every value would take too long."""
    return np.resize(np.random.default_rng(0).standard_normal(2**16 + 1).astype(dtype), shape)


def _burst(call: Callable[[], Any], length: int) -> float:
    """Seconds per call. Only the last call is awaited, so launches overlap with the work."""
    start = time.perf_counter()
    for _ in range(length - 1):
        call()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) / length
