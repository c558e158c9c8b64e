"""Finds a running function's convolutions and poolings, those in inner programs included."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core, linear_util, source_info_util

from jaxconv.compat._swap.replacement import TARGETS, Replacer, Site
from jaxconv.compat._swap.trace import intercepting, wrap

# Primitives that run their inner programs as ordinary JAX code. Others, such as a Pallas kernel,
# give theirs a meaning of their own.
_TRANSPARENT = {
    *("jit", "call", "closed_call", "eval_jaxpr", "scan", "while", "cond", "shard_map"),
    *("checkpoint", "remat2", "remat_opt", "run_state", "compute_on", "xla_metadata_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_lin", "custom_linear_solve", "linear_call"),
    *("call_hi_primitive", "call_hi_primitive_linearized"),
}
# Parameters that trace a jaxpr when it is first needed, and ones that are Python rules.
_THUNKS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "fun_jaxpr_thunk", "transpose_thunk"}
_RULES = {"bwd", "rule"}
# The methods through which JAX runs a primitive of `jax.experimental.hijax`.
_METHODS = (
    *("expand", "jvp", "lin", "linearized", "vjp_fwd", "vjp_bwd"),
    *("transpose", "batch", "remat"),
)


@dataclasses.dataclass(frozen=True)
class Interceptor:
    """Hands every convolution and pooling to `replacer`. Two with the same options are equal."""

    replacer: Replacer
    exhaustive: bool = False  # Whether to visit each use of an inner program, and at once.
    barrier: str | None = None  # The primitive inside which convolutions must stay as they are.
    # JAX caches compilation by a jaxpr's identity, so each must be rewritten only once.
    _rewritten: weakref.WeakKeyDictionary[Any, dict[str | None, Any]] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary, compare=False, repr=False
    )

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`fn(*args, **kwargs)`, intercepted."""
        with intercepting(self._bind, self.call, expand=self.exhaustive):
            return fn(*args, **kwargs)

    def _bind(self, primitive: core.Primitive, args: Any, params: dict[str, Any]) -> Any:
        site = Site(primitive, list(map(jax.typeof, args)), params, source_info_util.current())
        if primitive not in TARGETS:
            return primitive.bind(*args, **self._params(primitive, site))
        ours = self._replacement(site)
        return primitive.bind(*args, **params) if ours is None else ours(*args)

    def _replacement(self, site: Site) -> Callable[..., Any] | None:
        if self.barrier is None:
            return self.replacer.replace(site)
        self.replacer.leave(site, f"it is inside {self.barrier}")
        return None

    def _params(self, primitive: core.Primitive, site: Site) -> dict[str, Any]:
        """The parameters of another primitive, with the programs among them rewritten."""
        exported = site.params.get("exported")
        if exported is not None and "stablehlo.convolution" in exported.mlir_module():
            self.replacer.leave(site, "it is inside an exported program")
        barrier = self.barrier or (None if primitive.name in _TRANSPARENT else primitive.name)
        inner = self if barrier == self.barrier else dataclasses.replace(self, barrier=barrier)
        return {name: inner._param(name, value) for name, value in site.params.items()}

    def _param(self, name: str, value: Any) -> Any:
        if name in _THUNKS:
            return wrap(lambda thunk, *args: self._rewrite(thunk(*args)), value)
        if name in _RULES and (callable(value) or isinstance(value, linear_util.WrappedFun)):
            return wrap(self.call, value)
        return self._high_level(value) if name == "_prim" else self._rewrite(value)

    def _high_level(self, primitive: Any) -> Any:
        """A copy whose rules are intercepted. `jax_remat3` and `jax_custom_vjp3` make these."""

        def dce(*args: Any) -> Any:
            *used, smaller = primitive.dce(*args)
            return *used, ours if smaller is primitive else smaller and self._high_level(smaller)

        ours = copy.copy(primitive)
        ours.params = {**primitive.params, "_interceptor": self}  # Caches must tell them apart.
        ours.dce = dce
        for name in _METHODS:
            setattr(ours, name, wrap(self.call, getattr(primitive, name)))
        return ours

    def _rewrite(self, value: Any) -> Any:
        """`value` with each jaxpr in it rewritten. One with nothing to rewrite stays itself."""
        if isinstance(value, tuple) and any(map(_is_jaxpr, value)):
            parts = list(map(self._rewrite, value))
            return value if _identical(parts, value) else getattr(value, "_make", tuple)(parts)
        if not _is_jaxpr(value):
            return value
        known = self._rewritten.setdefault(value, {})
        if self.exhaustive or self.barrier not in known:
            known[self.barrier] = self._changed(value)
        return known[self.barrier] or value

    def _changed(self, jaxpr: Any) -> Any:
        """None where nothing changes, since a cache that held its own key would never shrink."""
        if not isinstance(jaxpr, core.Jaxpr):
            inner = self._rewrite(jaxpr.jaxpr)
            return None if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
        eqns = list(map(self._equation, jaxpr.eqns))
        return None if _identical(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)

    def _equation(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source = eqn.source_info.replace(name_stack=names)
        site = Site(eqn.primitive, [v.aval for v in eqn.invars], eqn.params, source)
        with eqn.ctx.manager, source_info_util.set_name_stack(names):
            if eqn.primitive in TARGETS:
                if (ours := self._replacement(site)) is None:
                    return eqn
                (call,) = jax.make_jaxpr(ours)(*site.types).eqns
                return eqn.replace(primitive=call.primitive, params=call.params)
            find = functools.partial(self._params, eqn.primitive, site)
            mapped = eqn.primitive.name == "shard_map"
            params = _in_shard_map(find, eqn.params) if mapped else find()
        unchanged = _identical(params.values(), eqn.params.values())
        return eqn if unchanged else eqn.replace(params=params)


def _in_shard_map(compute: Callable[[], Any], params: dict[str, Any]) -> Any:
    """`compute()` inside a `shard_map` with `params`, which gives replacements their types."""
    results = []
    inside = jax.shard_map(
        lambda: results.append(compute()),
        mesh=params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    jax.make_jaxpr(inside)()
    return results[0]


def _is_jaxpr(value: Any) -> bool:
    """Open or closed."""
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def _identical(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second))
