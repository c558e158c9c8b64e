"""How to run an operation on arrays whose axes are stored in another order.

Axis `i` of an operand is stored as axis `order[i]`. A rule takes that order, the operands' shapes
and the operation's parameters. It returns None if the operation needs a real transpose.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxconv._arrays.gather import along_axis
from jaxconv._primitive import windowed
from jaxconv._spec import Shape

Params = dict[str, Any]


class Reordered(NamedTuple):
    """The same operation, on stored arrays."""

    changes: Params
    results: Shape  # The order in which they are stored.
    operands: Shape | None = None  # The order that it needs, if that is not the given one.


AxisRule = Callable[[Shape, list[Shape], Params], Reordered | None]

_ELEMENTWISE = """
    abs add add_any and atan2 ceil clamp conj convert_element_type copy cos div eq erf erfc exp exp2
    expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max min mul name ne neg
    not or pow pvary real reduce_precision rem round rsqrt select_n sign sin sqrt square
    stop_gradient sub tanh xor
""".split()  # noqa: SIM905
_WINDOW = ("window_dimensions", "window_strides", "padding")
_DILATED = (*_WINDOW, "base_dilation", "window_dilation")


def stored(values: Sequence[Any], order: Shape) -> tuple[Any, ...]:
    """One value for each axis, in the order of storage."""
    return tuple(values[order.index(axis)] for axis in range(len(order)))


def _ranks(keys: Sequence[Any]) -> Shape:
    return tuple(map(sorted(keys).index, keys))


def _per_axis(*names: str) -> AxisRule:
    """For an operation that keeps the axes, and whose parameters `names` have a value for each."""

    def rule(order: Shape, _: list[Shape], params: Params) -> Reordered:
        changes = {name: params[name] and stored(params[name], order) for name in names}
        return Reordered(changes, order)

    return rule


def _choosing(rule: AxisRule) -> AxisRule:
    """For a pool whose ties go to a window's first pixel, so its axes must keep their order."""

    def in_order(order: Shape, shapes: list[Shape], params: Params) -> Reordered | None:
        places = [place for place, k in zip(order, params["window_dimensions"]) if k > 1]
        return rule(order, shapes, params) if places == sorted(places) else None

    return in_order


def _along(name: str) -> AxisRule:
    """For an operation that keeps the axes, and whose parameter `name` is one or more of them."""
    return lambda order, _, p: Reordered({name: jax.tree.map(order.__getitem__, p[name])}, order)


def _dropping(name: str) -> AxisRule:
    """For an operation that removes the axes in its parameter `name`."""

    def rule(order: Shape, _: list[Shape], params: Params) -> Reordered:
        kept = [place for axis, place in enumerate(order) if axis not in params[name]]
        return Reordered({name: tuple(sorted(order[axis] for axis in params[name]))}, _ranks(kept))

    return rule


def _gather(order: Shape, shapes: list[Shape], params: Params) -> Reordered | None:
    """Only for a list of indices along one axis, as in a nearest resize."""
    numbers, (operand, indices), ndim = params["dimension_numbers"], shapes, len(order)
    axis = min(numbers.start_index_map, default=0)
    order_is_the_operands = len(operand) == ndim and len(indices) != ndim
    if not order_is_the_operands or len(indices) != 2 or numbers != along_axis(axis, ndim):
        return None
    numbers, sizes = along_axis(order[axis], ndim), stored(params["slice_sizes"], order)
    return Reordered({"dimension_numbers": numbers, "slice_sizes": sizes}, order)


def _with_new_axes(places: dict[int, int], ndim: int) -> Shape:
    """An order in which each axis that has no place follows the axis before it."""
    keys = [-1]
    for axis in range(ndim):
        keys.append(places.get(axis, keys[-1]))
    return _ranks(list(zip(keys[1:], range(ndim))))


def _broadcast(order: Shape, _: list[Shape], params: Params) -> Reordered:
    shape, axes = params["shape"], params["broadcast_dimensions"]
    result = _with_new_axes(dict(zip(axes, order)), len(shape))
    moved = tuple(sorted(result[axis] for axis in axes))
    return Reordered({"shape": stored(shape, result), "broadcast_dimensions": moved}, result)


def _reshape(order: Shape, shapes: list[Shape], params: Params) -> Reordered | None:
    """Any axis may be split, but axes are merged only if they are stored side by side."""

    def starts(sizes: Shape) -> dict[int, int]:
        """Each axis longer than 1, by the product of the sizes before it."""
        products = itertools.accumulate(sizes, operator.mul, initial=1)
        return {before: axis for axis, (before, n) in enumerate(zip(products, sizes)) if n > 1}

    old, new = starts(shapes[0]), starts(params["new_sizes"])
    places = dict(zip(old, _ranks([order[axis] for axis in old.values()])))
    merged = ((a, b) for a, b in itertools.pairwise(old) if b not in new)
    if params["dimensions"] is not None or any(places[b] != places[a] + 1 for a, b in merged):
        return None
    anchors = {axis: places[before] for before, axis in new.items() if before in old}
    result = _with_new_axes(anchors, len(params["new_sizes"]))
    return Reordered({"new_sizes": stored(params["new_sizes"], result)}, result)


def _windowed(order: Shape, shapes: list[Shape], params: Params) -> Reordered | None:
    """A windowed operation of jaxconv's says itself how it runs in another order."""
    f = params["function"]
    found = all(axis == f.batched for axis in f.axes) and f.reorder(f, order, shapes[0])
    return Reordered({"function": found[0]}, found[1], found[1]) if found else None


RULES: dict[str, AxisRule] = {
    **dict.fromkeys(_ELEMENTWISE, _per_axis()),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), _dropping("axes")),
    "reduce_window_sum": _per_axis(*_DILATED),
    **dict.fromkeys(("reduce_window_max", "reduce_window_min"), _choosing(_per_axis(*_DILATED))),
    "select_and_scatter_add": _choosing(_per_axis(*_WINDOW)),
    "slice": _per_axis("start_indices", "limit_indices", "strides"),
    "pad": _per_axis("padding_config"),
    "concatenate": _along("dimension"),
    "split": _along("axis"),
    "rev": _along("dimensions"),
    "gather": _gather,
    "squeeze": _dropping("dimensions"),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    windowed.primitive.name: _windowed,
}
