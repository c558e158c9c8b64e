"""How to run an operation on arrays whose axes are stored in another order.

Axis `i` of an operand is stored as axis `order[i]`. A rule takes that order, the operand's shape
and the operation's parameters. It returns the parameters that change for the stored arrays, and the
order of the results. It returns None if the operation needs a real transpose.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from jaxconv._spec.sizes import Shape

Params = dict[str, Any]
AxisRule = Callable[[Shape, Shape, Params], tuple[Params, Shape] | None]

_ELEMENTWISE = """
    abs add add_any and atan2 ceil clamp conj convert_element_type copy cos div eq erf erfc exp exp2
    expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max min mul name ne neg
    not or pow pvary real reduce_precision rem round rsqrt select_n sign sin sqrt square
    stop_gradient sub tanh xor
""".split()  # noqa: SIM905
_WINDOW = ("window_dimensions", "window_strides", "padding")


def stored(values: Sequence[Any], order: Shape) -> tuple[Any, ...]:
    """One value for each axis, in the order of storage."""
    return tuple(values[order.index(axis)] for axis in range(len(order)))


def _ranks(keys: Sequence[Any]) -> Shape:
    return tuple(map(sorted(keys).index, keys))


def _per_axis(*names: str) -> AxisRule:
    """For an operation that keeps the axes, and whose parameters `names` have a value for each."""

    def rule(order: Shape, _: Shape, params: Params) -> tuple[Params, Shape]:
        return {name: params[name] and stored(params[name], order) for name in names}, order

    return rule


def _along(name: str) -> AxisRule:
    """For an operation that keeps the axes, and whose parameter `name` is one of them."""
    return lambda order, _, params: ({name: order[params[name]]}, order)


def _dropping(name: str) -> AxisRule:
    """For an operation that removes the axes in its parameter `name`."""

    def rule(order: Shape, _: Shape, params: Params) -> tuple[Params, Shape]:
        kept = [place for axis, place in enumerate(order) if axis not in params[name]]
        return {name: tuple(sorted(order[axis] for axis in params[name]))}, _ranks(kept)

    return rule


def _rev(order: Shape, _: Shape, params: Params) -> tuple[Params, Shape]:
    return {"dimensions": tuple(order[axis] for axis in params["dimensions"])}, order


def _with_new_axes(places: dict[int, int], ndim: int) -> Shape:
    """An order in which each axis that has no place follows the axis before it."""
    keys = [-1]
    for axis in range(ndim):
        keys.append(places.get(axis, keys[-1]))
    return _ranks(list(zip(keys[1:], range(ndim))))


def _broadcast(order: Shape, _: Shape, params: Params) -> tuple[Params, Shape] | None:
    shape, axes = params["shape"], params["broadcast_dimensions"]
    result = _with_new_axes(dict(zip(axes, order)), len(shape))
    moved = tuple(sorted(result[axis] for axis in axes))
    return {"shape": stored(shape, result), "broadcast_dimensions": moved}, result


def _reshape(order: Shape, shape: Shape, params: Params) -> tuple[Params, Shape] | None:
    """Any axis may be split, but axes are merged only if they are stored side by side."""

    def starts(sizes: Shape) -> dict[int, int]:
        """Each axis longer than 1, by the product of the sizes before it."""
        products = itertools.accumulate(sizes, operator.mul, initial=1)
        return {before: axis for axis, (before, n) in enumerate(zip(products, sizes)) if n > 1}

    old, new = starts(shape), starts(params["new_sizes"])
    places = dict(zip(old, _ranks([order[axis] for axis in old.values()])))
    merged = ((a, b) for a, b in itertools.pairwise(old) if b not in new)
    if params["dimensions"] is not None or any(places[b] != places[a] + 1 for a, b in merged):
        return None
    anchors = {axis: places[before] for before, axis in new.items() if before in old}
    result = _with_new_axes(anchors, len(params["new_sizes"]))
    return {"new_sizes": stored(params["new_sizes"], result)}, result


RULES: dict[str, AxisRule] = {
    **dict.fromkeys(_ELEMENTWISE, _per_axis()),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), _dropping("axes")),
    **dict.fromkeys(
        ("reduce_window_sum", "reduce_window_max", "reduce_window_min"),
        _per_axis(*_WINDOW, "base_dilation", "window_dilation"),
    ),
    "select_and_scatter_add": _per_axis(*_WINDOW),
    "slice": _per_axis("start_indices", "limit_indices", "strides"),
    "pad": _per_axis("padding_config"),
    "concatenate": _along("dimension"),
    "split": _along("axis"),
    "rev": _rev,
    "squeeze": _dropping("dimensions"),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
}
