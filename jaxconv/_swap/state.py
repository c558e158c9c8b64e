"""Carries Flax NNX objects into `swap` and their updates out, by Flax's own graph functions.

An NNX object may be changed only under the trace that made it, so the function gets copies that
share what the originals share. Flax is no dependency: unless it is imported, there are no objects.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_node(value: Any) -> bool:
    nnx = _nnx()
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def detach(tree: Any) -> Any:
    """`tree` with plain pytrees in place of its objects."""
    return _nnx().to_tree(tree) if _find(is_node, tree) else tree


def attach(tree: Any) -> Any:
    """The inverse of `detach`, with new objects."""
    detached = _find(lambda value: isinstance(value, _nnx().NodeStates), tree)
    return _nnx().from_tree(tree) if detached else tree


def carry_across(enter: Callable[..., Any], fn: Callable[[Any], Any], inputs: Any) -> Any:
    """`fn(inputs)` under the trace that `enter` starts."""
    if not _find(is_node, inputs):  # `fn` may still make objects, and return them.
        return attach(enter(lambda: detach(fn(inputs))))
    nnx = _nnx()
    tag = object()

    def inside(detached: Any) -> Any:
        copies = nnx.from_tree(detached, merge_fn=_merge, ctxtag=tag, is_inner=True)
        before = _snapshots(copies)
        result = fn(copies)
        # An object from outside an enclosing `jit` or `grad` may be read there, but not written.
        changed = [node for node, old in before if not _same(old, _snapshot(node))]
        return nnx.to_tree((changed, result), split_fn=_split, ctxtag=tag)

    with nnx.update_context(tag):
        outputs = enter(inside, nnx.to_tree(inputs, split_fn=_split, ctxtag=tag))
        return nnx.from_tree(outputs, merge_fn=_merge, ctxtag=tag, is_inner=False)[1]


def _split(context: Any, path: Any, prefix: Any, node: Any) -> Any:
    """Flax's default would copy a variable's `jax.Ref`, and so lose what is written to it."""
    return _nnx().NodeStates.from_split(*context.flatten(node, with_paths=False))


def _merge(context: Any, path: Any, prefix: Any, split: Any) -> Any:
    return context.unflatten(split.graphdef, *split.states)


def _find(wanted: Callable[[Any], bool], tree: Any) -> list[Any]:
    return [] if _nnx() is None else list(filter(wanted, jax.tree.leaves(tree, wanted)))


def _as_graph(f: Callable[..., Any], *args: Any) -> Any:
    """Keeps shared state shared. Flax 0.12.4 always does, and has no option for it."""
    return f(*args, graph=True) if "graph" in inspect.signature(f).parameters else f(*args)


def _snapshots(tree: Any) -> list[tuple[Any, Any]]:
    """The state of each outermost object, and of each variable in one."""
    nnx, roots = _nnx(), _find(is_node, tree)
    variables = [v for _, v in _as_graph(nnx.iter_graph, roots) if isinstance(v, nnx.Variable)]
    return [(node, _snapshot(node)) for node in (*roots, *variables)]


def _snapshot(node: Any) -> tuple[list[Any], Any]:
    """A variable's arrays and metadata. For a module, all but its variables' values."""
    nnx = _nnx()
    if isinstance(node, nnx.Variable):
        leaves, structure = jax.tree.flatten(node.get_raw_value())
        return leaves, (structure, jax.tree.structure(node))
    graph, _, others = _as_graph(nnx.split, node, nnx.Variable, ...)
    inside = [v for _, v in _as_graph(nnx.iter_graph, node) if is_node(v)]
    return [*jax.tree.leaves(others), *inside], graph


def _same(a: tuple[list[Any], Any], b: tuple[list[Any], Any]) -> bool:
    return list(map(id, a[0])) == list(map(id, b[0])) and a[1] == b[1]
