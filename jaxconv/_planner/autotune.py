"""Times lowerings on the real device, once per process."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxconv._planner.plan import Plan
from jaxconv._spec import dtypes

_ROUNDS = 6
_HOPELESS = 3  # A candidate this many times slower than the best gets no further rounds.


def default_device() -> Any:
    """Where arrays go that are not placed. `jax.default_device` takes a device or a platform."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


@functools.cache
def measure(plans: tuple[Plan, ...]) -> dict[str, float]:
    """The seconds of each lowering's fastest run. One platform's devices count as alike."""
    device, wide = default_device(), plans[0].task.accumulator

    def run() -> dict[str, float]:
        with dtypes.enabled(wide), jax.disable_jit(False), jax.default_device(device):
            return _race(plans, device)

    # The caller may be in the middle of a trace, or under a mesh. A new thread is in neither.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _race(plans: tuple[Plan, ...], device: Any) -> dict[str, float]:
    p, rng = plans[0].task, np.random.default_rng(0)
    values = (
        rng.standard_normal(p.shape(role, (p.batch,)), np.float32) for role in p.operand_roles
    )
    arrays = [jax.device_put(a.astype(p.operand_dtype), device) for a in values]
    programs = {str(plan.lowering): jax.jit(plan.run).lower(*arrays).compile() for plan in plans}
    names = list(programs)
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
