"""The primitive of every windowed operation that is no convolution: pools, filters and sampling.

An operation brings a program for one batch axis. The primitive runs it under `vmap`, on a sharded
batch, in slices that keep the memory bound, and for the target that it is compiled for. Its
derivatives are windowed operations again.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, partial_eval
from jax.sharding import NamedSharding, PartitionSpec

from jaxconv._arrays import slices
from jaxconv._arrays.slices import Function
from jaxconv._planner import shards
from jaxconv._primitive import autodiff, checkpoint, compiling
from jaxconv._primitive.leading_axes import Mapped, over_axis, over_shards
from jaxconv._primitive.operation import parts_per_axis, require_whole, sharded_like
from jaxconv._spec import dtypes
from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Problem
from jaxconv._spec.sizes import Shape, known
from jaxconv._spec.target import Target

primitive = Primitive("jaxconv_windowed")
primitive.multiple_results = True

# From `(target, windows, *operands)` to the results. In a slice, the windows are that slice's.
Program = Callable[..., Sequence[Array]]


class Cell(NamedTuple):
    """The type of an array without its batch axes."""

    shape: Shape
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Windowed:
    """An operation `compute`, whose `windows` lie over the first axes after the batch.

    Each array has a role. Along those axes, "x" runs over the pixels, "y" over the windows, and "b"
    over something else. An array whose role is "" has no batch axis either.

    It is differentiated in one of two ways. If it is piecewise linear in its last operand, `linear`
    gives its derivative there, and then the transpose of that. Both take the other operands first,
    and those have no gradient. Otherwise JAX differentiates `compute`, except that reverse mode
    calls `vjp(target, windows, *operands, *cotangents)` if there is one.
    """

    name: str
    compute: Program
    windows: Geometry
    roles: Mapped
    results: tuple[Cell, ...]
    held: Callable[[Target, Geometry], int] = lambda *_: 0  # The bytes that an example holds.
    linear: tuple[Program, Program] | None = None
    vjp: Program | None = None
    like: Problem | None = None  # The pass that checkpoint policies should take it for.
    # For `swap`: `reorder(self, order, shape)` is this operation for operands of `shape` whose axis
    # `i` is stored as axis `order[i]`, and the order that it then needs. None if there is none.
    reorder: Callable[..., "tuple[Windowed, Shape] | None"] = lambda *_: None
    keeps_batch_axes: bool = False  # Whether an accelerator gets them as they are, and not merged.
    axes: tuple[Mapped, ...] = ()  # The leading axes that the arrays have, outermost first.

    def replace(self, **changes: Any) -> "Windowed":
        return dataclasses.replace(self, **changes)

    def derived(self, compute: Program, change: Callable[[Mapped], Mapped]) -> "Windowed":
        """A derivative, whose operands and results follow from these by `change`."""
        axes, roles = tuple(map(change, self.axes)), change(self.roles)
        return self.replace(compute=compute, vjp=None, like=None, axes=axes, roles=roles)

    @property
    def batched(self) -> Mapped:
        return Mapped(*(tuple(map(bool, roles)) for roles in self.roles))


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
    return _bind(f.replace(axes=(f.batched,) * batch_axes), *arrays)[0]


def _bind(f: Windowed, *operands: Array) -> list[Array]:
    return primitive.bind(*operands, function=f)


def _leading(f: Windowed, types: Sequence[Any]) -> list[tuple[int, Any]]:
    """The size of each leading axis, and the mesh axes that it is split over."""
    found, depth = [], np.zeros(len(types), int)
    for axis in f.axes:
        holders = [(a, int(d)) for a, d, m in zip(types, depth, axis.operands) if m]
        names = (a.sharding.spec.partitions[d] for a, d in holders)
        found.append((holders[0][0].shape[holders[0][1]], next(filter(None, names), None)))
        depth += axis.operands
    return found


@primitive.def_impl
def _eager(*operands: Array, function: Windowed) -> list[Array]:
    return compiling.eagerly(_bind, function.name, function, *operands)


@primitive.def_abstract_eval
def _result_types(*operands: ShapedArray, function: Windowed) -> list[ShapedArray]:
    """Leading axes keep their sharding. So do a linear operation's others, where sizes divide."""
    require_whole(operands)
    leading, last = _leading(function, operands), operands[-1]
    mesh = max((a.sharding.mesh for a in operands), key=lambda mesh: not mesh.empty)
    types = []
    for i, cell in enumerate(function.results):
        kept = [pair for pair, axis in zip(leading, function.axes) if axis.results[i]]
        shape, names = (*(size for size, _ in kept), *cell.shape), [name for _, name in kept]
        for axis in range(-len(cell.shape), 0) if function.linear else ():
            divides = shape[axis] % parts_per_axis(last)[axis] == 0
            names.append(last.sharding.spec.partitions[axis] if divides else None)
        sharding = NamedSharding(mesh, PartitionSpec(*names))
        types.append(last.update(shape=shape, dtype=cell.dtype, weak_type=False, sharding=sharding))
    return types


def _substituted(arrays: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, values))
    return [changes.get(i, a) for i, a in enumerate(arrays)]


@dataclasses.dataclass(frozen=True)
class _Tangent:
    """JAX's derivative of `f`. It takes the operands, and then tangents of those at `places`."""

    f: Windowed
    places: tuple[int, ...]

    def __call__(self, target: Target, g: Geometry, *arrays: Array) -> Sequence[Array]:
        operands, tangents = arrays[: -len(self.places)], arrays[-len(self.places) :]

        def f(*values: Array) -> Sequence[Array]:
            return self.f.compute(target, g, *_substituted(operands, self.places, values))

        return jax.jvp(f, tuple(operands[i] for i in self.places), tangents)[1]


@dataclasses.dataclass(frozen=True)
class _Transpose:
    """The transpose of `f` in the operands at `places`. It takes the others, then cotangents."""

    f: Windowed
    places: tuple[int, ...]
    cells: tuple[Cell, ...]

    def __call__(self, target: Target, g: Geometry, *arrays: Array) -> Sequence[Array]:
        f, places, mapped = self.f, self.places, self.f.batched
        others = [i for i in range(len(mapped.operands)) if i not in places]
        holders = zip(arrays, _transposed(mapped, places).operands)
        batch, cotangents = next(a.shape[:1] for a, m in holders if m), arrays[len(others) :]
        operands = _substituted(mapped.operands, others, arrays)
        for i, cell in zip(places, self.cells):
            size = {"x": g.size, "y": g.out}.get(f.roles.operands[i], ())
            shape = (*batch * mapped.operands[i], *size, *cell.shape[len(size) :])
            operands[i] = jnp.zeros(shape, cell.dtype)
        if isinstance(tangent := f.compute, _Tangent):
            count = len(operands) - len(tangent.places)
            if min(places) >= count:  # A derivative, transposed in its tangents, is the VJP.
                f, operands = tangent.f, operands[:count]
                places = tuple(tangent.places[i - count] for i in places)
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


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, function: Windowed) -> Any:
    results = _bind(function, *operands)
    if function.linear:
        slope = function.derived(function.linear[0], lambda mapped: mapped)
        return results, _bind(slope, *operands[:-1], ad.instantiate_zeros(tangents[-1]))
    places = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    derivative = function.derived(
        _Tangent(function, places),
        lambda m: Mapped((*m.operands, *(m.operands[i] for i in places)), m.results),
    )
    return results, _bind(derivative, *operands, *(tangents[i] for i in places))


def _taylor(operands: Sequence[Array], series: Sequence[Any], *, function: Windowed) -> Any:
    """For `jet`: the derivatives at 0 along the path of the series, over their factorials."""

    def along(t: Array) -> list[Array]:
        def moved(a: Array, terms: Sequence[Array]) -> Array:
            if dtypes.kind(a.dtype) < dtypes.FLOAT:
                return a
            return sum((term * (t**n).astype(a.dtype) for n, term in enumerate(terms, 1)), a)

        return _bind(function, *map(moved, operands, series))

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
    compute = linear[0] if linear else _Transpose(function, places, cells)
    transposed = function.derived(compute, lambda m: _transposed(m, places))
    transposed = transposed.replace(results=cells, linear=linear)
    others = (a for i, a in enumerate(operands) if i not in places)
    results = _bind(transposed, *others, *map(ad.instantiate_zeros, cts))
    return _substituted([None] * len(operands), places, list(map(sharded_like, results, types)))


def _batch(_: Any, operands: Sequence[Array], dims: Sequence[Any], *, function: Windowed) -> Any:
    if all(dim is None for dim in dims):
        return _bind(function, *operands), [None] * len(function.results)
    axis = Mapped(tuple(dim is not None for dim in dims), (True,) * len(function.results))
    fronted = (a if dim is None else jnp.moveaxis(a, dim, 0) for a, dim in zip(operands, dims))
    results = _bind(function.replace(axes=(axis, *function.axes)), *fronted)
    return results, [0] * len(results)


def _build(target: Target, types: Sequence[ShapedArray], *, function: Windowed) -> Function:
    """Merges the innermost leading axes that are shaped like the batch. The rest are lanes."""
    sizes = tuple(size for size, _ in _leading(function, types))
    lanes = max(
        (i for i, axis in enumerate(function.axes, 1) if axis != function.batched), default=0
    )
    if function.keeps_batch_axes and not target.is_cpu:
        lanes = len(sizes)
    cells = [(a.shape[len(sizes) :], a.dtype) for a in types] + list(function.results)
    largest = max(math.prod(map(known, shape)) * dtype.itemsize for shape, dtype in cells)
    rows = max(function.windows.extended().pixels, largest)  # An index must fit in int32.
    split = shards.split_batch(sizes[lanes:], target.devices, rows)
    local = shards.side_by_side(target, lanes=sizes[:lanes], shards=split)
    f = _in_slices(function, math.prod(shards.rest(sizes[lanes:], split)), largest, local)
    f = over_shards(f, function.batched, sizes[lanes:], split, target)
    for axis in reversed(function.axes[:lanes]):
        f = over_axis(f, axis, target)
    return lambda *arrays: [a.astype(cell.dtype) for a, cell in zip(f(*arrays), function.results)]


def _in_slices(f: Windowed, batch: int, largest: int, target: Target) -> Function:
    """`f` on one batch axis, in slices. An example's largest array has `largest` bytes."""

    def cut(axis: int, windows: Axis) -> slices.Cut:
        along = {"x": slices.Along(axis, True), "y": slices.Along(axis)}
        along |= {} if axis else {"b": slices.Along(0)}
        operands, results = (tuple(map(along.get, roles)) for roles in f.roles)
        return slices.Cut(windows, operands, results)

    def windows(pieces: Sequence[Axis]) -> Geometry:
        return Geometry((*pieces[1:], *f.windows.axes[len(pieces) - 1 :]))

    # On several devices, only the batch of a shard is known to be whole.
    axes = (Axis(known(batch), 1), *(f.windows.axes if target.devices == 1 else ()))
    cuts = list(itertools.starmap(cut, enumerate(axes)))
    if known(batch) * f.held(target, f.windows) > slices.budget(target, known(batch) * largest):
        cuts = slices.fitted(cuts, lambda a: a[0].size * f.held(target, windows(a)), target)

    def compute(*arrays: Array) -> list[Array]:
        """A result that is yet to be summed stays wide."""
        results = list(f.compute(target, windows([each.piece for each in cuts]), *arrays))
        for i, (cell, role) in enumerate(zip(f.results, f.roles.results)):
            final = role in ("x", "y") and all(axis.results[i] for axis in f.axes)
            results[i] = results[i].astype(cell.dtype if final else dtypes.widened(cell.dtype))
        return results

    sliced: Function = compute
    for each in reversed(cuts):
        sliced = each.around(sliced, target)
    return sliced


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _batch
jet.jet_rules[primitive] = _taylor  # type: ignore[assignment]
partial_eval.partial_eval_jaxpr_custom_rules[primitive] = functools.partial(
    checkpoint.follow_policy, lambda params: params["function"].like
)
compiling.register(primitive, _build)
