"""`profile`: builds and times a call, and each of its distinct layers, plain and swapped."""

import dataclasses
import functools
import math
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from jaxconv._ops.arguments import Planning
from jaxconv._planner import timing
from jaxconv._planner.autotune import default_device
from jaxconv._swap import switch
from jaxconv._swap.call import as_program
from jaxconv._swap.costs import Cost, LayerCost, Profile
from jaxconv._swap.interception import Interceptor
from jaxconv._swap.replacement import TARGETS, Replacer, Site
from jaxconv._swap.report import Recorder


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Measures what jaxconv gains on `fn(*args, **kwargs)`, on the default device.

    >>> import jax, jax.numpy as jnp, jaxconv
    >>> def loss(kernel, x):
    ...     return jax.lax.conv(x, kernel, (2, 2), "SAME").var()
    >>> kernel, x = jnp.ones((8, 3, 4, 4)), jnp.ones((2, 3, 16, 16))
    >>> print(jaxconv.profile(jax.grad(loss), kernel, x))  # doctest: +ELLIPSIS
    jaxconv runs this call at ... times the speed of plain JAX, on ...

    The call is compiled and run plain, and then under `swap`. The table gives the time, the time to
    build and the temporaries of each, and how many calls repay the building. Then come the distinct
    convolutions and pools, each timed alone, dearest first. To see gradients, pass a training step.

    A `swap` in or around `fn` is turned off for the plain run, and gives its options to the other.
    So does `install`. No state of a model changes, but a host callback runs on every timed call.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}. Pass profile(fn, *args).")
    run, arrays = as_program(fn, args, kwargs)
    if any(isinstance(a, jax.core.Tracer | jax.ShapeDtypeStruct) for a in arrays):
        raise TypeError("profile runs fn, so it needs real arrays. Call it outside jit and grad.")
    off = switch.Switch(off=True)
    try:
        _progress("building the plain call")
        plain = _Built.of(run, arrays, off)
        planning = off.seen[0] if off.seen else Planning("auto", None, True)
        _progress("building the swapped call")
        swapped = functools.partial(Interceptor(Replacer(planning)).call, run)
        ours = _Built.of(swapped, arrays, switch.Switch(off=False))
        _progress("timing both")
        (before, after), uses, layers = _timed(plain, ours), defaultdict(list), []
        for site, count in _sites(plain.jaxpr, 1, source_info_util.new_name_stack()):
            uses[site.primitive, *site.types, *site.params.items()].append((site, count))
        for number, equal in enumerate(uses.values(), 1):
            _progress(f"timing layer {number} of {len(uses)}")
            layers.append(_layer(equal[0][0], sum(count for _, count in equal), planning))
    finally:
        _progress("")
    layers.sort(key=lambda layer: -layer.count * layer.lax_seconds)
    return Profile(default_device().device_kind, before, after, tuple(layers))


def _progress(step: str) -> None:
    """Writes over the last step. An empty one clears the line."""
    line = f"\rjaxconv.profile: {step:32}" if step else f"\r{'':50}\r"
    print(line, end="", file=sys.stderr, flush=True)


@dataclasses.dataclass(frozen=True)
class _Built:
    jaxpr: Any
    call: Callable[[], Any]
    seconds: float
    temporaries: int

    @classmethod
    def of(
        cls, run: Callable[..., Any], arrays: list[Any], state: switch.Switch | None
    ) -> "_Built":
        """Under a new `state`, JAX has no trace of `run` in its caches, as in a new process."""
        with switch.current(state), jax.disable_jit(False):
            start = time.perf_counter()
            traced = jax.jit(lambda arrays: run(arrays)).trace(arrays)
            program = traced.lower().compile()
            seconds = time.perf_counter() - start
        if any(isinstance(a, jax.Ref) for a in traced.jaxpr.consts):
            raise TypeError(
                "fn closes over a jax.Ref, which it could change. Pass it as an argument."
            )
        jax.block_until_ready(program(arrays))
        memory: Any = program.memory_analysis()
        return cls(traced.jaxpr, lambda: program(arrays), seconds, memory.temp_size_in_bytes)


def _timed(*built: _Built) -> list[Cost]:
    calls = {name: each.call for name, each in zip(("plain", "ours"), built)}
    seconds = timing.race(calls, rounds=3).values()
    return [Cost(s, each.seconds, each.temporaries) for s, each in zip(seconds, built)]


def _sites(jaxpr: Any, count: int, scope: Any) -> Iterator[tuple[Site, int]]:
    """Each layer, for one device. A `while_loop` and each branch of a `cond` count once."""
    for eqn in jaxpr.eqns:
        source = eqn.source_info.replace(name_stack=scope + eqn.source_info.name_stack)
        if eqn.primitive in TARGETS:
            types = [jax.core.ShapedArray(v.aval.shape, v.aval.dtype) for v in eqn.invars]
            params = {k: None if k == "out_sharding" else v for k, v in eqn.params.items()}
            yield Site(eqn.primitive, types, params, source), count
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _sites(inner, count * eqn.params.get("length", 1), source.name_stack)


def _layer(site: Site, count: int, planning: Planning) -> LayerCost:
    recorder = Recorder(planning)
    ours, (layer,) = recorder.replace(site), recorder.found
    arrays = [jax.device_put(timing.noise(a.shape, a.dtype)) for a in site.types]
    by_lax = functools.partial(site.primitive.bind, **site.params)
    built = [_Built.of(lambda a: by_lax(*a), arrays, switch.Switch(off=True))]
    built += [_Built.of(lambda a: ours(*a), arrays, None)] if ours else []
    costs = _timed(*built)
    lowering = layer.plan.steps[0].lowering if layer.plan else "pool" if ours else "left to XLA"
    name = layer.pooling or (layer.plan.steps[0].name if layer.plan else "convolution")
    if name == "forward" and "transpose(" in layer.scope and "rematted" not in layer.scope:
        name = "input gradient"  # At stride 1, lax writes it as a forward pass.
    scope = re.sub(r"\w+\(|\)", "", layer.scope).strip("/")  # Without JAX's transformations.
    about = (layer.source, scope, name, layer.operands, count, _flops(site), lowering)
    return LayerCost(*about, costs[0].seconds, costs[-1].seconds)


def _flops(site: Site) -> int:
    """Two for each product, not counting the zeros of `lhs_dilation`. A pool has none."""
    if site.primitive is not lax.conv_general_dilated_p:
        return 0
    result, _ = site.primitive.abstract_eval(*site.types, **site.params)
    kernel, spec = site.types[1], site.params["dimension_numbers"].rhs_spec
    terms = math.prod(kernel.shape[axis] for axis in spec[1:])
    return 2 * result.size * terms // math.prod(site.params["lhs_dilation"])
