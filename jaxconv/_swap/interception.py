"""Finds a running function's convolutions and poolings, those in inner programs included."""

import copy
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core, linear_util, source_info_util

from jaxconv._planner.autotune import default_device
from jaxconv._primitive import lowering_table
from jaxconv._swap import switch, views
from jaxconv._swap.replacement import TARGETS, Replacer, Site
from jaxconv._swap.trace import intercepting, wrap

# Any inner program is rewritten, whatever its primitive is called, except that of a Pallas kernel
# and of these. They may run other code in its place.
_OPAQUE = {"custom_vmap_call", "custom_partitioning", "composite"}

# JAX caches compilation by a jaxpr's identity, so all calls to `swap` share what they rewrite. For
# each jaxpr, this has the result under each pair of options and barrier.
_REWRITTEN: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Interceptor:
    """Hands every convolution and pooling to `replacer`. Two with the same options are equal."""

    replacer: Replacer
    exhaustive: bool = False  # Whether to visit each use of an inner program, and at once.
    barrier: str | None = None  # The primitive inside which convolutions must stay as they are.

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`fn(*args, **kwargs)`, intercepted."""
        if switch.turns_off(self.replacer.planning):
            return fn(*args, **kwargs)
        if self._keeps_views:
            return views.Views(self._bind).call(fn, *args, **kwargs)
        with intercepting(self._bind, self._bind_call, expand=self.exhaustive):
            return fn(*args, **kwargs)

    @property
    def _keeps_views(self) -> bool:
        """A report shows the layers as the user wrote them.

        For an accelerator XLA picks the order of the axes itself, and fuses less well after views.
        They must be made before the platform is known, so the default device decides.
        """
        return not self.exhaustive and self.barrier is None and default_device().platform == "cpu"

    def _bind(
        self, primitive: core.Primitive, args: Any, params: dict[str, Any], flipped: bool = False
    ) -> Any:
        types = list(map(jax.typeof, args))
        site = Site(primitive, types, params, source_info_util.current(), flipped)
        if primitive not in TARGETS:
            return primitive.bind(*args, **self._params(primitive, site))
        if ours := self._replacement(site):
            return ours(*args)
        if flipped:
            args = (args[0], jax.lax.rev(args[1], params["dimension_numbers"].rhs_spec[2:]))
        return primitive.bind(*args, **params)

    def _bind_call(self, primitive: core.Primitive, functions: Any, args: Any, params: Any) -> Any:
        subfuns = tuple(wrap(self.call, fn) for fn in functions)
        return primitive.bind(*args, subfuns=subfuns, **params)

    def _replacement(self, site: Site) -> Callable[..., Any] | None:
        if self.barrier is None:
            return self.replacer.replace(site)
        if self.barrier not in _OPAQUE:
            self.replacer.leave(site, f"it is inside {self.barrier}")
        elif self.exhaustive or not lowering_table.current():
            reason = f"it is inside {self.barrier}, which only jaxconv.install() reaches"
            self.replacer.leave(site, reason)
        return None

    def _params(self, primitive: core.Primitive, site: Site) -> dict[str, Any]:
        """The parameters of another primitive, with the programs among them rewritten."""
        values = site.params.values()
        exported = (value for value in values if isinstance(value, jax.export.Exported))
        if any("stablehlo.convolution" in each.mlir_module() for each in exported):
            self.replacer.leave(site, "it is inside an exported program")
        is_kernel = any("pallas" in type(value).__module__ for value in values)
        opaque = primitive.name in _OPAQUE
        inner = self
        if (is_kernel or opaque) and self.barrier is None:
            inner = dataclasses.replace(self, barrier=primitive.name)
        # Functions beside a jaxpr are traced later, unlike a host callback, which has none.
        has_rules = any(map(_holds_program, values))

        def rewritten(value: Any) -> Any:
            is_function = inspect.isroutine(value) or isinstance(value, functools.partial)
            is_rule = has_rules and (callable(value) if opaque else is_function)
            if is_rule or isinstance(value, linear_util.WrappedFun):
                return wrap(inner._call_and_rewrite, value)
            return inner._rewrite(value)

        return {name: rewritten(value) for name, value in site.params.items()}

    def _call_and_rewrite(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._rewrite(self.call(fn, *args, **kwargs))

    def _high_level(self, primitive: Any) -> Any:
        """A copy whose rules are intercepted. `jax_remat3` and `jax_custom_vjp3` make these."""
        if primitive.params.get("_interceptor") == self:
            return primitive
        ours = copy.copy(primitive)
        ours.params = {**primitive.params, "_interceptor": self}  # Caches must tell them apart.
        for name, _ in inspect.getmembers(type(primitive), inspect.isfunction):
            if not name.startswith("_"):
                setattr(ours, name, wrap(self._call_and_rewrite, getattr(ours, name)))
        return ours

    def _rewrite(self, value: Any) -> Any:
        """`value` with each program in it rewritten. An unchanged jaxpr stays itself."""
        if not _holds_program(value):
            return value
        if _is_high_level(value):
            return self._high_level(value)
        if isinstance(value, tuple | list):
            parts = list(map(self._rewrite, value))
            same = _identical(parts, value)
            return value if same else getattr(value, "_make", type(value))(parts)
        known = {} if self.exhaustive else _REWRITTEN.setdefault(value, {})
        if (key := (self.replacer.planning, self.barrier)) not in known:
            known[key] = self._changed(value)
        return known[key] or value

    def _changed(self, jaxpr: Any) -> Any:
        """The rewritten jaxpr, or None if unchanged. A weak cache must not hold its own key."""
        if not isinstance(jaxpr, core.Jaxpr):
            inner = self._rewrite(jaxpr.jaxpr)
            return None if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
        if self._keeps_views and views.gains(jaxpr):
            return self._traced_again(jaxpr)
        eqns = list(map(self._equation, jaxpr.eqns))
        return None if _identical(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)

    def _traced_again(self, jaxpr: Any) -> Any:
        """The jaxpr of an intercepted run of `jaxpr`. Views last from one equation to the next."""
        count, inputs = len(jaxpr.constvars), [*jaxpr.constvars, *jaxpr.invars]

        @jax.jit  # It keeps any constants inside.
        def jaxconv_program(*arrays: Any) -> Any:
            return self.call(jax.core.eval_jaxpr, jaxpr, arrays[:count], *arrays[count:])

        with jax.disable_jit(False):
            new = jax.make_jaxpr(jaxconv_program)(*(v.aval for v in inputs)).jaxpr
        originals = dict(zip(map(id, new.invars), inputs))

        def renamed(variables: Any) -> list[Any]:
            return [originals.get(id(v), v) for v in variables]

        eqns = [eqn.replace(invars=renamed(eqn.invars)) for eqn in new.eqns]
        return jaxpr.replace(eqns=eqns, outvars=renamed(new.outvars))

    def _equation(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source = eqn.source_info.replace(name_stack=names)
        site = Site(eqn.primitive, [v.aval for v in eqn.invars], eqn.params, source)
        with eqn.ctx.manager, source_info_util.set_name_stack(names):
            if eqn.primitive in TARGETS:
                if (ours := self._replacement(site)) is None:
                    return eqn
                call = site.traced(ours)
                return eqn.replace(primitive=call.primitive, params=call.params)
            find = functools.partial(self._params, eqn.primitive, site)
            mapped = "newly_manual_axes" in eqn.params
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


def _is_high_level(value: Any) -> bool:
    """Whether it is a primitive of `jax.experimental.hijax`, whose methods are its program."""
    return hasattr(type(value), "expand") and hasattr(type(value), "vjp_fwd")


def _holds_program(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_program, value))
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr) or _is_high_level(value)


def _identical(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second))
