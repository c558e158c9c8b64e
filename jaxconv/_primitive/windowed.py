"""How operations bind the windowed primitive, and its derivatives, which are windowed again."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import jet
from jax.interpreters import ad

from jaxconv._primitive import autodiff
from jaxconv._primitive.leading_axes import Mapped
from jaxconv._primitive.operation import sharded_like
from jaxconv._primitive.windowed_operation import Cell, Program, Windowed, bind, primitive
from jaxconv._spec import Geometry, Shape, Target, dtypes


def run(
    name: str, compute: Program, g: Geometry, roles: str, cell: Cell, *operands: Array, **rest: Any
) -> Array:
    """A `Windowed` on operands with any number of batch axes, whose one result is `cell`.

    `roles` has a letter for each operand and for the result, with "-" for "". The first operand
    that has a batch has as many other axes as the result.
    """
    *given, last = (letter.strip("-") for letter in roles)
    f = Windowed(name, compute, g, Mapped(tuple(given), (last,)), (cell,), **rest)
    batch_axes = next(a.ndim for a, role in zip(operands, given) if role) - len(cell.shape)
    # Inside `shard_map`, JAX sums a replicated operand's gradient in the operand's type.
    shared = zip(operands, autodiff.replicated_axes(*operands))
    arrays = (
        autodiff.vary(a.astype(dtypes.widened(a.dtype)), axes) if axes else a for a, axes in shared
    )
    return bind(f.replace(axes=(f.batched,) * batch_axes), *arrays)[0]


def _substituted(arrays: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, values))
    return [changes.get(i, a) for i, a in enumerate(arrays)]


def _derived(f: Windowed, compute: Program, change: Callable[[Mapped], Mapped]) -> Windowed:
    """A derivative of `f`, whose operands and results follow from those of `f` by `change`."""
    axes, roles = tuple(map(change, f.axes)), change(f.roles)
    return f.replace(compute=compute, vjp=None, like=None, tangent_of=None, axes=axes, roles=roles)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, function: Windowed) -> Any:
    results = bind(function, *operands)
    if function.linear:
        slope = _derived(function, function.linear[0], lambda mapped: mapped)
        return results, bind(slope, *operands[:-1], ad.instantiate_zeros(tangents[-1]))
    places = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    count = len(operands)

    def compute(target: Target, g: Geometry, *arrays: Array) -> Sequence[Array]:
        def f(*values: Array) -> Sequence[Array]:
            return function.compute(target, g, *_substituted(arrays[:count], places, values))

        return jax.jvp(f, tuple(arrays[i] for i in places), arrays[count:])[1]

    def with_tangents(m: Mapped) -> Mapped:
        return Mapped((*m.operands, *(m.operands[i] for i in places)), m.results)

    slope = _derived(function, compute, with_tangents).replace(tangent_of=function, moving=places)
    return results, bind(slope, *operands, *(tangents[i] for i in places))


def _pull_back(
    f: Windowed, places: Shape, cells: Sequence[Cell], target: Target, g: Geometry, *arrays: Array
) -> Sequence[Array]:
    """The transpose of `f` in the operands at `places`. It takes the others, then cotangents."""
    mapped = f.batched
    others = [i for i in range(len(mapped.operands)) if i not in places]
    holders = zip(arrays, _transposed(mapped, places).operands)
    batch, cotangents = next(a.shape[:1] for a, m in holders if m), arrays[len(others) :]
    operands = _substituted(mapped.operands, others, arrays)
    for i, cell in zip(places, cells):
        size = {"x": g.size, "y": g.out}.get(f.roles.operands[i], ())
        shape = (*batch * mapped.operands[i], *size, *cell.shape[len(size) :])
        operands[i] = jnp.zeros(shape, cell.dtype)
    # A derivative, transposed in its tangents, is the VJP.
    if f.tangent_of and min(places) >= (count := len(operands) - len(f.moving)):
        places = tuple(f.moving[i - count] for i in places)
        f, operands = f.tangent_of, operands[:count]
        if f.vjp:
            gradients = f.vjp(target, g, *operands, *cotangents)
            return [gradients[i] for i in places]

    def compute(*values: Array) -> list[Array]:
        results = f.compute(target, g, *_substituted(operands, places, values))
        return [a.astype(ct.dtype) for a, ct in zip(results, cotangents)]

    # JAX sums a gradient in its operand's type, so 16-bit operands are widened first.
    wide = (operands[i].astype(dtypes.widened(operands[i].dtype)) for i in places)
    return jax.vjp(compute, *wide)[1](list(cotangents))


def _transposed(mapped: Mapped, places: Sequence[int]) -> Mapped:
    others = (m for i, m in enumerate(mapped.operands) if i not in places)
    return Mapped((*others, *mapped.results), tuple(mapped.operands[i] for i in places))


def _taylor(operands: Sequence[Array], series: Sequence[Any], *, function: Windowed) -> Any:
    """For `jet`: the derivatives at 0 along the path of the series, over their factorials."""

    def along(t: Array) -> list[Array]:
        def moved(a: Array, terms: Sequence[Array]) -> Array:
            if dtypes.kind(a.dtype) < dtypes.FLOAT:
                return a
            return sum((term * (t**n).astype(a.dtype) for n, term in enumerate(terms, 1)), a)

        return bind(function, *map(moved, operands, series))

    def derivative(f: Any, order: int) -> Any:
        return lambda t: jax.jvp(f, (t,), (jnp.ones_like(t) / order,))[1]

    terms = itertools.accumulate(range(1, len(series[0]) + 1), derivative, initial=along)
    results, *rest = (f(jnp.zeros(())) for f in terms)
    return results, list(map(list, zip(*rest)))


def _transpose(cts: Sequence[Any], *operands: Any, function: Windowed) -> list[Array | None]:
    places = tuple(i for i, a in enumerate(operands) if ad.is_undefined_primal(a))
    types = [operands[i].aval for i in places]
    depths = (sum(axis.operands[i] for axis in function.axes) for i in places)
    cells = tuple(Cell(a.shape[depth:], a.dtype) for a, depth in zip(types, depths))
    linear = function.linear and function.linear[::-1]
    compute = linear[0] if linear else functools.partial(_pull_back, function, places, cells)
    transposed = _derived(function, compute, lambda m: _transposed(m, places))
    transposed = transposed.replace(results=cells, linear=linear)
    others = (a for i, a in enumerate(operands) if i not in places)
    results = bind(transposed, *others, *map(ad.instantiate_zeros, cts))
    return _substituted([None] * len(operands), places, list(map(sharded_like, results, types)))


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
jet.jet_rules[primitive] = _taylor  # type: ignore[assignment]
