"""`over_batch`: any blockwise function, run on one merged batch axis for a known target.

It is a second primitive, whose derivatives are again blockwise functions.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.sharding import NamedSharding, PartitionSpec

from jaxconv._planner import shards
from jaxconv._primitive import lowering
from jaxconv._primitive.leading_axes import Function, Mapped, over_axis, over_shards
from jaxconv._primitive.operation import require_whole, sharded_like
from jaxconv._spec.sizes import Shape
from jaxconv._spec.target import Target

primitive = Primitive("jaxconv_over_batch")
primitive.multiple_results = True


class Cell(NamedTuple):
    """The type of an array without its leading axes."""

    shape: Shape
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Blockwise:
    """`compute(target, *operands)`, where the arrays marked in `batched` have one batch axis."""

    name: str
    compute: Callable[..., Sequence[Array]]  # Hashable.
    batched: Mapped
    results: tuple[Cell, ...]
    rows: int  # Over how many rows of each example it indexes.
    axes: tuple[Mapped, ...] = ()  # The leading axes that the arrays have, outermost first.
    # JAX differentiates `compute`, unless one of these is given. `adjoint` is its transpose in
    # the last operand, in which it is then linear; the others have no gradient. `slope(x, dx)` is
    # the derivative of a piecewise linear function of one operand.
    adjoint: Callable[..., Sequence[Array]] | None = None
    slope: Callable[[Array, Array], Array] | None = None
    # Or `compute` is linear in each of its last two operands, and has `transposed(place)`.
    bilinear: bool = False
    # `compute` as a `jax.custom_vjp` function, which reverse mode then takes in its place.
    reverse: Callable[..., Sequence[Array]] | None = None

    def derived(self, compute: Any, change: Callable[[Mapped], Mapped], **rest: Any) -> "Blockwise":
        axes = tuple(map(change, self.axes))
        return dataclasses.replace(
            self, compute=compute, batched=change(self.batched), axes=axes, reverse=None, **rest
        )


def over_batch(f: Blockwise, batch_axes: int, *operands: Array) -> list[Array]:
    """`f` on operands with any number of batch axes."""
    return _bind(dataclasses.replace(f, axes=(f.batched,) * batch_axes), *operands)


def _bind(f: Blockwise, *operands: Array) -> list[Array]:
    return primitive.bind(*operands, function=f)


def _leading(f: Blockwise, types: Sequence[Any]) -> list[tuple[int, Any]]:
    """The size of each leading axis, and the mesh axes that it is split over."""
    found, depth = [], np.zeros(len(types), int)
    for axis in f.axes:
        holders = [(a, int(d)) for a, d, m in zip(types, depth, axis.operands) if m]
        names = (a.sharding.spec.partitions[d] for a, d in holders)
        found.append((holders[0][0].shape[holders[0][1]], next(filter(None, names), None)))
        depth += axis.operands
    return found


@primitive.def_impl
def _eager(*operands: Array, function: Blockwise) -> list[Array]:
    return lowering.eagerly(_bind, function.name, function, *operands)


@primitive.def_abstract_eval
def _result_types(*operands: ShapedArray, function: Blockwise) -> list[ShapedArray]:
    require_whole(operands)
    leading = _leading(function, operands)
    mesh = max((a.sharding.mesh for a in operands), key=lambda mesh: not mesh.empty)
    types = []
    for i, cell in enumerate(function.results):
        kept = [pair for pair, axis in zip(leading, function.axes) if axis.results[i]]
        shape = (*(size for size, _ in kept), *cell.shape)
        sharding = NamedSharding(mesh, PartitionSpec(*(names for _, names in kept)))
        types.append(
            operands[0].update(shape=shape, dtype=cell.dtype, weak_type=False, sharding=sharding)
        )
    return types


def _substituted(arrays: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, values))
    return [changes.get(i, a) for i, a in enumerate(arrays)]


@dataclasses.dataclass(frozen=True)
class _Tangent:
    """Takes the operands, and then tangents of those at `places`."""

    f: Blockwise
    places: tuple[int, ...]

    def __call__(self, target: Target, *arrays: Array) -> Sequence[Array]:
        operands, tangents = arrays[: -len(self.places)], arrays[-len(self.places) :]

        def f(*values: Array) -> Sequence[Array]:
            return self.f.compute(target, *_substituted(operands, self.places, values))

        return jax.jvp(f, tuple(operands[i] for i in self.places), tangents)[1]


@dataclasses.dataclass(frozen=True)
class _Transpose:
    """In the operands at `places`, in which `f` is linear. Takes the others, and the cotangents."""

    f: Blockwise
    places: tuple[int, ...]
    cells: tuple[Cell, ...]

    def __call__(self, target: Target, *arrays: Array) -> Sequence[Array]:
        mapped = self.f.batched
        others = [i for i in range(len(mapped.operands)) if i not in self.places]
        holders = zip(arrays, _transposed(mapped, self.places).operands)
        batch = next(a.shape[:1] for a, m in holders if m)
        operands = _substituted(mapped.operands, others, arrays)
        for i, cell in zip(self.places, self.cells):
            operands[i] = jnp.zeros(batch * mapped.operands[i] + cell.shape, cell.dtype)
        f, places = self.f, self.places
        if isinstance(tangent := f.compute, _Tangent):
            count = len(operands) - len(tangent.places)
            if min(places) >= count:  # A derivative, transposed in its tangents, is the VJP.
                f, operands = tangent.f, operands[:count]
                places = tuple(tangent.places[i - count] for i in places)

        def compute(*values: Array) -> list[Array]:
            return list((f.reverse or f.compute)(target, *_substituted(operands, places, values)))

        _, pull_back = jax.vjp(compute, *(operands[i] for i in places))
        return list(pull_back(list(arrays[len(others) :])))


def _transposed(mapped: Mapped, places: Sequence[int]) -> Mapped:
    others = (m for i, m in enumerate(mapped.operands) if i not in places)
    return Mapped((*others, *mapped.results), tuple(mapped.operands[i] for i in places))


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, function: Blockwise) -> Any:
    if function.adjoint or function.slope:
        tangent = ad.instantiate_zeros(tangents[-1])
        return _bind(function, *operands), [_along(function, operands, tangent)]
    places = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    if function.bilinear:
        terms = (_bind(function, *_substituted(operands, [i], [tangents[i]]))[0] for i in places)
        return _bind(function, *operands), [functools.reduce(jnp.add, terms)]
    linear = function.derived(
        _Tangent(function, places),
        lambda m: Mapped((*m.operands, *(m.operands[i] for i in places)), m.results),
    )
    return _bind(function, *operands), _bind(linear, *operands, *(tangents[i] for i in places))


def _along(f: Blockwise, operands: Sequence[Array], tangent: Array) -> Array:
    return f.slope(operands[0], tangent) if f.slope else _bind(f, *operands[:-1], tangent)[0]


def _taylor(operands: Sequence[Array], series: Sequence[Any], *, function: Blockwise) -> Any:
    """For `jet`: a piecewise linear function maps each term of a series alike."""
    if not (function.adjoint or function.slope):
        raise NotImplementedError(f"jet does not support {function.name}.")
    return _bind(function, *operands), [[_along(function, operands, a) for a in series[-1]]]


def _transpose(cts: Sequence[Any], *operands: Any, function: Blockwise) -> list[Array | None]:
    places = tuple(i for i, a in enumerate(operands) if ad.is_undefined_primal(a))
    types = [operands[i].aval for i in places]
    depths = (sum(axis.operands[i] for axis in function.axes) for i in places)
    cells = tuple(Cell(a.shape[depth:], a.dtype) for a, depth in zip(types, depths))
    compute: Any = function.compute
    adjoint = compute.transposed(*places) if function.bilinear else function.adjoint
    transposed = function.derived(
        adjoint or _Transpose(function, places, cells),
        lambda m: _transposed(m, places),
        results=cells,
        adjoint=function.adjoint and function.compute,
    )
    others = (a for i, a in enumerate(operands) if i not in places)
    results = _bind(transposed, *others, *map(ad.instantiate_zeros, cts))
    return _substituted([None] * len(operands), places, list(map(sharded_like, results, types)))


def _batch(_: Any, operands: Sequence[Array], dims: Sequence[Any], *, function: Blockwise) -> Any:
    if all(dim is None for dim in dims):
        return _bind(function, *operands), [None] * len(function.results)
    axis = Mapped(tuple(dim is not None for dim in dims), (True,) * len(function.results))
    fronted = (a if dim is None else jnp.moveaxis(a, dim, 0) for a, dim in zip(operands, dims))
    results = _bind(dataclasses.replace(function, axes=(axis, *function.axes)), *fronted)
    return results, [0] * len(results)


def _build(target: Target, types: Sequence[ShapedArray], *, function: Blockwise) -> Function:
    """The innermost axes that are shaped like the batch are merged. The rest are lanes."""
    sizes = tuple(size for size, _ in _leading(function, types))
    lanes = max(
        (i for i, axis in enumerate(function.axes, 1) if axis != function.batched), default=0
    )
    split = shards.split_batch(sizes[lanes:], target.devices, function.rows)
    local = shards.side_by_side(target, lanes=sizes[:lanes], shards=split)
    f = over_shards(
        functools.partial(function.compute, local), function.batched, sizes[lanes:], split, target
    )
    for axis in reversed(function.axes[:lanes]):
        f = over_axis(f, axis, target)
    return f


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _batch
jet.jet_rules[primitive] = _taylor  # type: ignore[assignment]
lowering.register(primitive, _build)
