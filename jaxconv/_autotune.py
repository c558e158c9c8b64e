"""Times lowerings on the real device, once per process."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxconv import _dtypes, _lowerings
from jaxconv._problem import ROLES, Problem

_ROUNDS = 6
_HOPELESS = 3  # A candidate this many times slower than the best gets no further rounds.


def default_device() -> Any:
    """Where arrays go that are not placed. `jax.default_device` takes a device or a platform."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


@functools.cache
def measure(p: Problem, names: tuple[str, ...]) -> dict[str, float]:
    """The fastest run of each lowering, in seconds. One platform's devices count as alike."""
    device = default_device()

    def run() -> dict[str, float]:
        with _dtypes.enabled(p.accumulator), jax.disable_jit(False), jax.default_device(device):
            return _race(p, names, device)

    # The caller may be in the middle of a trace, or under a mesh. A new thread is in neither.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _race(p: Problem, names: tuple[str, ...], device: Any) -> dict[str, float]:
    shapes = [p.shape(role, (p.batch,)) for role in ROLES[p.op][:-1]]
    rng = np.random.default_rng(0)
    arrays = [
        jax.device_put(rng.standard_normal(shape, np.float32).astype(p.operand_dtype), device)
        for shape in shapes
    ]
    programs = {
        name: jax.jit(functools.partial(_lowerings.run, name, p)).lower(*arrays).compile()
        for name in names
    }
    best = dict.fromkeys(names, float("inf"))
    # Candidates take turns, so that a slow spell of the machine falls on all alike. The first
    # round also warms up, so it drops nobody.
    for number in range(_ROUNDS):
        for name in names:
            if number < 2 or best[name] < _HOPELESS * min(best.values()):
                start = time.perf_counter()
                programs[name](*arrays).block_until_ready()
                best[name] = min(best[name], time.perf_counter() - start)
    return best
