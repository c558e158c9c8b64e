"""The primitive of every windowed operation that is no convolution: pools, filters and sampling.

An operation brings a program for one batch axis. The primitive runs it under `vmap`, on a sharded
batch, in slices that keep the memory bound, and for the target that it is compiled for.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import NamedSharding, PartitionSpec

from jaxconv._arrays import slices
from jaxconv._arrays.slices import Function
from jaxconv._planner import shards
from jaxconv._primitive import checkpoint, compiling
from jaxconv._primitive.leading_axes import Mapped, over_axis, over_shards
from jaxconv._primitive.operation import parts_per_axis, require_whole
from jaxconv._spec import Axis, Geometry, Problem, Shape, Target, dtypes, known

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
    tangent_of: "Windowed | None" = None  # What it is JAX's derivative of, if so.
    moving: Shape = ()  # The places of the operands whose tangents it then takes too, last.

    def replace(self, **changes: Any) -> "Windowed":
        return dataclasses.replace(self, **changes)

    @property
    def batched(self) -> Mapped:
        return Mapped(*(tuple(map(bool, roles)) for roles in self.roles))


def bind(f: Windowed, *operands: Array) -> list[Array]:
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
    return compiling.eagerly(bind, function.name, function, *operands)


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


def _batch(_: Any, operands: Sequence[Array], dims: Sequence[Any], *, function: Windowed) -> Any:
    if all(dim is None for dim in dims):
        return bind(function, *operands), [None] * len(function.results)
    axis = Mapped(tuple(dim is not None for dim in dims), (True,) * len(function.results))
    fronted = (a if dim is None else jnp.moveaxis(a, dim, 0) for a, dim in zip(operands, dims))
    results = bind(function.replace(axes=(axis, *function.axes)), *fronted)
    return results, [0] * len(results)


def _build(target: Target, types: Sequence[ShapedArray], *, function: Windowed) -> Function:
    """Merges the innermost leading axes that are shaped like the batch. The rest are lanes."""
    sizes = tuple(size for size, _ in _leading(function, types))
    lanes = max([0, *(i for i, axis in enumerate(function.axes, 1) if axis != function.batched)])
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


batching.fancy_primitive_batchers[primitive] = _batch
checkpoint.register(primitive, lambda params: params["function"].like)
compiling.register(primitive, _build)
