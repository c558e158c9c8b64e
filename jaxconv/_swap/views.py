"""Keeps the images of a channels-first model channels last, from one layer to the next.

A convolution makes its result channels last, and the model gets a transpose of it: a view. An
operation on a view runs on the stored array instead, and returns a view again. So the model only
ever holds ordinary arrays, and the compiler drops every transpose that nothing reads. In the same
way, a convolution by a reversed kernel reads the kernel from before the reversal.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxconv._primitive import operation
from jaxconv._spec import Shape, channels_last_numbers, is_symbolic
from jaxconv._swap.axis_rules import RULES, Params, stored
from jaxconv._swap.trace import Callback, intercepting, wrap


class View(NamedTuple):
    """Axis `i` of the view is axis `order[i]` of `source`, whose axes `flips` are reversed."""

    source: Array
    order: Shape
    flips: frozenset[int] = frozenset()


class Views:
    """The views of one run of a function. `bind(primitive, args, params)` runs each operation."""

    def __init__(self, bind: Callback) -> None:
        self._bind = bind
        self._last_layer: Array | None = None  # The result of one of the library's own layers.
        self._known: dict[int, tuple[Array, View]] = {}  # Holding an array keeps its `id` unique.

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with intercepting(self._operation, self._with_functions):
            return fn(*args, **kwargs)

    @functools.cached_property
    def _staged(self) -> bool:
        """Whether a program is being built. Otherwise every transpose would be computed."""
        return isinstance(lax.iota(np.int32, 1), jax.core.Tracer)

    def _note(self, array: Array, view: View) -> Array:
        if self._staged:
            self._known[id(array)] = array, view
        return array

    def _view(self, a: Any) -> View:
        if id(a) in self._known:
            return self._known[id(a)][1]
        return View(a, tuple(range(np.ndim(a))))

    def _viewed(self, source: Any, order: Shape) -> Any:
        """The view of `source` in `order`. An array of another rank stays as it is."""
        if np.ndim(source) != len(order):
            return source
        view = _transposed(source, order)
        return self._note(view, View(source, order)) if len(order) > 2 else view

    def _stored(self, a: Any, order: Shape) -> Any:
        """The array of which `a` is a view in `order`. One of another rank stays as it is."""
        if np.ndim(a) != len(order):
            return a
        view = self._view(a)
        source, given = (a, range(len(order))) if view.flips else view[:2]
        return _transposed(source, stored(given, order))

    def _largest_view(self, args: Sequence[Any]) -> Any:
        """The operand whose order an operation takes, if one of the largest is a view."""
        views = [a for a in args if id(a) in self._known and not self._view(a).flips]
        largest = max(views, key=np.size, default=None)
        if largest is None or not all(_is_plain(jax.typeof(a)) for a in args):
            return None
        return largest if largest.size == max(map(np.size, args)) else None

    def _operation(self, primitive: core.Primitive, args: Any, params: Params) -> Any:
        name = primitive.name
        if primitive is lax.conv_general_dilated_p and all(_is_plain(jax.typeof(a)) for a in args):
            return self._convolution(args[0], args[1], params)
        image, known = self._largest_view(args), any(id(a) in self._known for a in args)
        if name == "jit" and _may_inline(params):
            inner = params["jaxpr"]
            if _has_plain_types(inner) if known else (gains(inner) and self._staged):
                return list(map(_as_traced, self.call(core.jaxpr_as_fun(inner), *args)))
        if image is not None and name in RULES:
            order = self._view(image).order
            if found := RULES[name](order, list(map(np.shape, args)), params):
                sources = [self._stored(a, found.operands or order) for a in args]
                results = self._bind(primitive, sources, _without_sharding(params) | found.changes)
                return jax.tree.map(lambda a: self._viewed(a, found.results), results)
        result = self._bind(primitive, args, params)
        if name == "rev" and _is_plain(jax.typeof(result)):
            source, order, flips = self._view(args[0])
            self._note(
                result, View(source, order, flips ^ {order[i] for i in params["dimensions"]})
            )
        elif name == "transpose" and (known or args[0] is self._last_layer):
            source, order, flips = self._view(args[0])
            self._note(result, View(source, tuple(order[i] for i in params["permutation"]), flips))
        elif primitive is operation.primitive:
            self._last_layer = result
        return result

    def _convolution(self, lhs: Array, rhs: Array, params: Params) -> Array:
        numbers, image, kernel = params["dimension_numbers"], self._view(lhs), self._view(rhs)
        # A kernel gradient is known by its batch axis coming after its features.
        batch, features, *_ = numbers.lhs_spec
        if image.flips or (image.order[batch] > image.order[features]) != (batch > features):
            image = View(lhs, tuple(range(lhs.ndim)))
        if kernel.flips and kernel.flips != {kernel.order[i] for i in numbers.rhs_spec[2:]}:
            kernel = View(rhs, tuple(range(rhs.ndim)))
        moves = _is_channels_first(params) and self._staged
        out = channels_last_numbers(lhs.ndim - 2).out_spec if moves else numbers.out_spec
        specs = [tuple(v.order[i] for i in spec) for v, spec in zip((image, kernel), numbers)]
        changed = params | {"dimension_numbers": lax.ConvDimensionNumbers._make([*specs, out])}
        operands = (image.source, kernel.source)
        result = self._bind(lax.conv_general_dilated_p, operands, changed, bool(kernel.flips))
        return self._viewed(result, stored(out, numbers.out_spec)) if moves else result

    def _with_functions(
        self, primitive: core.Primitive, functions: Any, args: Any, params: Params
    ) -> Any:
        """Activations such as `relu` have a custom JVP, so that one runs on stored arrays too."""
        image = self._largest_view(args) if primitive.name == "custom_jvp_call" else None
        order = () if image is None else self._view(image).order
        subfuns = tuple(wrap(_OnStored(self._bind, order), fn) for fn in functions)
        if not order:
            return primitive.bind(*args, subfuns=subfuns, **params)
        results = primitive.bind(*(self._stored(a, order) for a in args), subfuns=subfuns, **params)
        return [self._viewed(a, order) for a in results]


@dataclasses.dataclass(frozen=True)
class _OnStored:
    """Runs a function whose operands and results of the rank of `order` are stored in it."""

    bind: Callback
    order: Shape

    def __call__(self, fn: Callback, /, *args: Any, **kwargs: Any) -> Any:
        views = Views(self.bind)
        if not self.order:
            return views.call(fn, *args, **kwargs)
        results = views.call(fn, *(views._viewed(a, self.order) for a in args))
        return [views._stored(a, self.order) for a in results]


def gains(jaxpr: Any) -> bool:
    """Whether a program has a layer that makes or reads a view, outside any control flow."""
    primitives = [eqn.primitive for eqn in jaxpr.eqns]
    layers = [eqn for eqn in jaxpr.eqns if eqn.primitive is lax.conv_general_dilated_p]
    inner = (eqn.params["jaxpr"] for eqn in jaxpr.eqns if eqn.primitive.name == "jit")
    return (
        any(_is_channels_first(eqn.params) or lax.rev_p in primitives for eqn in layers)
        or primitives[-2:] == [operation.primitive, lax.transpose_p]
        or any(map(gains, inner))
    ) and _has_plain_types(jaxpr)


def _is_channels_first(params: Params) -> bool:
    """A kernel gradient has its batch axis after its features, and is no image."""
    batch, features, *spatial = params["dimension_numbers"].out_spec
    return batch < features < max(spatial, default=0)


def _as_traced(result: Any) -> Array:
    """A result of an inlined `jit`, as the real one would return it.

    Its constants are Python numbers, or NumPy arrays that JAX's cache holds and `+=` would change.
    """
    return result if isinstance(result, jax.core.Tracer) else jax.jit(lambda: result)()


def _may_inline(params: Params) -> bool:
    """Whether a `jit` constrains none of its operands and results."""
    given = (*params["in_shardings"], *params["out_shardings"])
    return not any(isinstance(each, jax.sharding.Sharding) for each in given)


def _has_plain_types(jaxpr: Any) -> bool:
    variables = (v for eqn in jaxpr.eqns for v in (*eqn.invars, *eqn.outvars))
    return all(_is_plain(v.aval) for v in variables)


def _is_plain(aval: Any) -> bool:
    """Whether it is an array of known size, of a type that is enabled, on no explicit mesh."""
    return (
        isinstance(aval, jax.core.ShapedArray)
        and not any(is_symbolic(n) or n == 0 for n in aval.shape)
        and not aval.sharding.mesh.explicit_axes
        and jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True) == aval.dtype
    )


def _without_sharding(params: Params) -> Params:
    """Outside an explicit mesh, a result's sharding says nothing."""
    return params | {name: None for name in ("sharding", "out_sharding") if name in params}


def _transposed(a: Any, axes: Shape) -> Any:
    if isinstance(a, SymbolicZero):
        return SymbolicZero(a.aval.update(shape=tuple(a.shape[i] for i in axes)))
    return lax.transpose(a, axes)
