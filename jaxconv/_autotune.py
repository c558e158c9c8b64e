"""Times lowerings on the real device, once per process."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxconv import _lowerings
from jaxconv._problem import ROLES, Problem

_ROUNDS = 6
_HOPELESS = 3  # A candidate this many times slower than the best gets no further rounds.


@functools.cache
def measure(p: Problem, names: tuple[str, ...]) -> dict[str, float]:
    """The fastest run of each lowering, in seconds."""
    # The caller may be in the middle of a trace, or under a mesh. A new thread is in neither.
    wide_types = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def run() -> dict[str, float]:
        with jax.enable_x64(wide_types):
            return _race(p, names)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _race(p: Problem, names: tuple[str, ...]) -> dict[str, float]:
    shapes = [p.shape(role, (p.batch,)) for role in ROLES[p.op][:-1]]
    rng, device = np.random.default_rng(0), jax.local_devices(backend=p.platform)[0]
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
