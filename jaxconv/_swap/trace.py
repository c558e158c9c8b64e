"""A JAX trace that shows each operation to a callback, and has no tracers.

Nothing is staged out. Operations go on to the enclosing trace one by one, on the same values, so
closures, Python control flow and JAX's debugging aids see no difference.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core, linear_util

Callback = Callable[..., Any]


@contextlib.contextmanager
def intercepting(bind: Callback, bind_call: Callback, expand: bool = False) -> Iterator[None]:
    """Within this context, `bind(primitive, args, params)` runs each operation.

    Args:
        bind: It runs under the enclosing trace.
        bind_call: `bind_call(primitive, functions, args, params)` takes its place for a primitive
            that takes Python functions, such as custom derivative rules.
        expand: Whether to replace the primitives of `jax.experimental.hijax` by their bodies.
    """
    with (
        core.take_current_trace() as parent,
        core.set_current_trace(_Trace(parent, bind, bind_call, expand)),
    ):
        yield


def wrap(around: Callback, fn: Any) -> Any:
    """`around(fn, *args)` as a function of `args`, of the same kind as `fn`."""
    if isinstance(fn, linear_util.WrappedFun):
        return linear_util.transformation2(around)(fn)
    return _Around(around, fn)


@dataclasses.dataclass(frozen=True)
class _Around:
    """A `functools.partial` that compares by value, so that JAX's caches still hit."""

    around: Callback
    fn: Callback

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.fn, *args, **kwargs)


class _Trace(jax.core.Trace):
    def __init__(self, parent: Any, bind: Callback, bind_call: Callback, expand: bool) -> None:
        super().__init__()
        self.parent_trace, self.bind, self.bind_call = parent, bind, bind_call
        self.requires_low = expand

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with core.set_current_trace(self.parent_trace):
            return self.bind(primitive, args, params)

    def _process_functions(self, primitive: Any, /, *operands: Any, **params: Any) -> Any:
        *functions, args = operands
        with core.set_current_trace(self.parent_trace):
            return self.bind_call(primitive, functions, args, params)

    process_call = process_shard_map = _process_functions
    process_custom_jvp_call = process_custom_vjp_call = _process_functions

    def stage_value(self, value: Any) -> Any:
        with core.set_current_trace(self.parent_trace):
            return self.parent_trace.stage_value(value)

    def cur_qdd(self, value: Any) -> Any:
        return self.parent_trace.cur_qdd(value)
