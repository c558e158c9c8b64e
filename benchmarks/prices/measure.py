"""Times each candidate plan of a pass as a model would build it and run it."""

import gc
import itertools
import time

import jax
import jax.numpy as jnp

from jaxconv._planner import timing
from jaxconv._spec.sizes import MIB


def measure(plans):
    """For each lowering, the microseconds of a call and the milliseconds to build it."""
    p, calls, builds = plans[0].task, {}, {}
    shapes = [p.shape(role, (p.batch,)) for role in p.operand_roles]
    first, second = (timing.noise(shape, p.operand_dtype) for shape in shapes)
    # A model reads each kernel once a step, so it never finds one in a core's cache.
    copies = min(64 * MIB // second.nbytes + 1, 32) if p.operand_roles[1] == "kernel" else 1
    operands = jnp.array(first), [jnp.array(second) for _ in range(copies)]
    gc.disable()  # A collection takes as long as building a plan.
    try:
        for plan in plans:
            calls[plan.lowering], builds[plan.lowering] = _built(plan, *operands)
    finally:
        gc.enable()
    seconds = timing.race(calls)
    return {name: [round(1e6 * seconds[name]), round(1e3 * builds[name])] for name in calls}


def _built(plan, first, seconds):
    """A call that takes each of the `seconds` operands in turn, and the time to build it.

    Each call overwrites the result of the last, as a model reuses its buffers. So a burst of calls
    is a chain, which keeps XLA's threads as busy as a model's layers do.
    """

    def program(state, a, b):
        # Every model has some kernel to compile, so every plan pays for starting LLVM.
        return plan.run(a, b), state[1] + 1

    state = jnp.zeros(plan.task.result_shape, plan.task.dtype), jnp.int32(0)
    start, turns = time.perf_counter(), itertools.cycle(seconds)
    jitted = jax.jit(program, donate_argnums=0, keep_unused=True)
    compiled = jitted.lower(state, first, seconds[0]).compile()
    build = time.perf_counter() - start

    def call():
        nonlocal state
        state = compiled(state, first, next(turns))
        return state

    jax.block_until_ready(call())
    return call, build
