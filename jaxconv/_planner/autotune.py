"""Times plans on the real device, and picks one."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxconv._planner import stored_timings, timing
from jaxconv._planner.plan import Plan
from jaxconv._spec import ROLES, Task, dtypes

_CLEAR_WIN = 0.9  # The rule's choice stays unless another takes at most this share of its time.

_logger = logging.getLogger("jaxconv")


def default_device() -> Any:
    """The device of arrays that are not placed. JAX's setting holds a device or a platform."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def winner(seconds: Mapping[str, float], by_rule: str) -> str:
    fastest = min(seconds, key=seconds.__getitem__, default=by_rule)
    clear = seconds.get(fastest, math.inf) <= _CLEAR_WIN * seconds.get(by_rule, math.inf)
    return fastest if clear else by_rule


@functools.cache
def measure(plans: tuple[Plan, ...]) -> dict[str, float]:
    """The seconds of each plan on the default device, by lowering. Failures are left out."""
    device, wide = default_device(), plans[0].task.accumulator
    path = stored_timings.locate(plans, device)
    if path and (stored := stored_timings.read(path, plans)):
        return stored

    def run() -> dict[str, float]:
        with dtypes.enabled(wide), jax.disable_jit(False), jax.default_device(device):
            return _race(plans, device)

    # The caller may be in the middle of a trace, or under a mesh. A new thread is in neither.
    with ThreadPoolExecutor(1) as pool:
        seconds = pool.submit(run).result()
    if path and seconds:
        stored_timings.write(path, seconds)
    return seconds


def _race(plans: tuple[Plan, ...], device: Any) -> dict[str, float]:
    p = plans[0].task
    if p.target.lanes * sum(map(p.nbytes, ROLES[p.op])) > _room(device):
        return {}
    arrays = _operands(p, device)
    calls = {}
    for plan in plans:
        try:
            calls[plan.lowering] = _warmed_up(plan, arrays, device)
        except Exception as error:  # Compilers and allocators raise errors of many types.
            _logger.info("autotune skips %s for the %s: %s", plan.lowering, p.op.value, error)
    return timing.race(calls)


def _lanes(p: Task) -> tuple[int, ...]:
    return (p.target.lanes,) if p.target.lanes > 1 else ()


def _operands(p: Task, device: Any) -> list[jax.Array]:
    dtype = np.int8 if p.mixed_bytes else p.operand_dtype
    shapes = (_lanes(p) + p.shape(role, (p.batch,)) for role in p.operand_roles)
    arrays = [timing.noise(shape, dtype) for shape in shapes]
    if p.packed:
        arrays[-1] = arrays[-1] == 0  # Where the segments end does not change the time.
    return jax.device_put(arrays, device)


def _room(device: Any) -> float:
    """The bytes that a candidate may take. Half of the free memory stays for the user."""
    stats = device.memory_stats() or {}  # A CPU has none, and its plans are bounded.
    return (stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)) / 2


def _warmed_up(plan: Plan, arrays: list[jax.Array], device: Any) -> Callable[[], jax.Array]:
    run = jax.vmap(plan.run) if _lanes(plan.task) else plan.run
    program = jax.jit(run).lower(*arrays).compile()
    memory: Any = program.memory_analysis()
    if (needed := memory.temp_size_in_bytes + memory.output_size_in_bytes) > _room(device):
        raise MemoryError(f"it needs {needed} bytes")
    program(*arrays).block_until_ready()
    return functools.partial(program, *arrays)
