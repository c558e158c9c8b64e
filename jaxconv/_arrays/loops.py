"""Indices, boxes and loops, in a program whose size does not grow with the arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxconv._arrays.workarounds import as_bits, from_bits, unfused
from jaxconv._spec import Shape, Target

Index = Any  # A Python int where it is known while tracing, else an int32 array.

UNROLL = 72  # The most terms in one fused sum.
CHUNK = 16  # The terms in one step of a loop.
VECTOR = 8  # A CPU takes the elements of a row this many at a time, and the leftover one by one.


def positions(shape: Shape, axis: int) -> Array:
    """`arange` along one axis of `shape`, broadcastable over the others."""
    sizes = [1] * len(shape)
    sizes[axis] = shape[axis]
    return lax.broadcasted_iota(np.int32, sizes, axis)


def plus(a: Index, b: Index) -> Index:
    """`a + b` in int32. An operator of `jax.numpy` takes several times as long to trace."""
    a, b = (a, b) if isinstance(a, Array) else (b, a)
    if not isinstance(a, Array):
        return a + b
    return lax.add(_int32(a), _int32(b)) if isinstance(b, Array) or b else a


def times(a: Index, n: int) -> Index:
    if not isinstance(a, Array):
        return a * n
    return a if n == 1 else lax.mul(_int32(a), _int32(n))


def _int32(i: Index) -> Index:
    return np.int32(i) if isinstance(i, int) else lax.convert_element_type(i, np.int32)


def within(at: Array, size: int) -> Array:
    """`0 <= at < size`. As an unsigned number, a negative one is too large."""
    return lax.lt(lax.convert_element_type(at, np.uint32), np.uint32(size))


def unravel(index: Index, shape: Shape) -> list[Index]:
    """Row-major coordinates of `index`. Axes of size 1 get a static 0."""
    if isinstance(index, int):
        return list(map(int, np.unravel_index(index, shape)))
    coordinates: list[Index] = []
    for axis, n in reversed(list(enumerate(map(np.int32, shape)))):
        if n == 1 or math.prod(shape[:axis]) == 1:
            coordinates.append(0 if n == 1 else index)
        else:
            coordinates.append(lax.rem(index, n))
            index = lax.div(index, n)
    return coordinates[::-1]


def entry(table: np.ndarray, index: Index) -> Any:
    """`table[index]`. A static index into integers gives a Python int, and so stays static."""
    if not isinstance(index, int):
        return lax.dynamic_index_in_dim(table, index, 0, False)
    return int(table[index]) if table.ndim == 1 and table.dtype.kind == "i" else table[index]


def _starts(start: Sequence[Index], ndim: int) -> list[Index]:
    return list(map(_int32, (*start, *[0] * (ndim - len(start)))))


def read(a: Array, start: Sequence[Index], size: Shape) -> Array:
    """A box of the leading axes of `a`."""
    if (size := (*size, *a.shape[len(size) :])) == a.shape:
        return a
    if all(isinstance(i, int) for i in start):
        start = (*start, *[0] * (a.ndim - len(start)))
        return lax.slice(a, start, [i + n for i, n in zip(start, size)])
    return lax.dynamic_slice(a, _starts(start, a.ndim), size, allow_negative_indices=False)


def write(a: Array, start: Sequence[Index], box: Array, *, differentiable: bool = False) -> Array:
    """`a` with `box` at `start`. JAX can differentiate only the slower form for bfloat16."""
    if box.shape == a.shape:
        return box
    arrays = (a, box) if differentiable else (as_bits(a), as_bits(box))
    starts = _starts(start, a.ndim)
    written = lax.dynamic_update_slice(*arrays, starts, allow_negative_indices=False)
    return from_bits(written, a.dtype)


def repeat(count: int, step: Callable[[Array, Any], Any], initial: Any) -> Any:
    return lax.fori_loop(0, count, lambda i, carry: step(i.astype(np.int32), carry), initial)


def in_runs(count: int, run: Callable[[Any, Any], Any], initial: Any, unroll: int) -> Any:
    """`run(indices, carry)` over the indices below `count`: at once, or past `unroll` in a loop."""
    head, chunk = _runs(count, unroll)

    def step(i: Array, carry: Any) -> Any:
        first = head + chunk * i
        return run([first + j for j in range(chunk)], carry)

    # The first run precedes the loop, so that indices which it caches are not tracers of the loop.
    carry = run(range(head), initial)
    return repeat((count - head) // chunk, step, carry) if head < count else carry


def unrolled(count: int, unroll: int = UNROLL) -> int:
    """How many indices `in_runs` spells out."""
    return min(count, sum(_runs(count, unroll)))


def _runs(count: int, unroll: int) -> tuple[int, int]:
    """The lengths of the first run, and of each later one."""
    chunk = min(unroll, CHUNK)
    return count if count <= unroll else (count - 1) % chunk + 1, chunk


def sum_terms(
    count: int, term: Callable[[Index], Array], unroll: int = UNROLL, add: Any = lax.add
) -> Array:
    """`term(0) + ... + term(count - 1)`. Each run is summed apart, which rounds less."""

    def run(indices: Any, total: Array | None) -> Array:
        part = functools.reduce(add, map(term, indices))
        return part if total is None else add(total, part)

    return in_runs(count, run, None, unroll)


def materialize(compute: Callable[..., Array], target: Target, *operands: Array) -> Array:
    """`compute(*operands)`, which a CPU stores as it is, with nothing fused onto its result.

    XLA would fuse a following reshape into a gather, then divide every index to undo it, which
    stops vectorisation and makes the copy three times slower.
    """
    if not target.is_cpu:
        return compute(*operands)
    # XLA may all-gather a split image for a call.
    return _across(in_one_piece if target.devices == 1 else unfused, [compute], target, operands)


def in_one_piece(compute: Callable[..., Array], *operands: Array) -> Array:
    """A call that XLA does not inline, and so neither fuses across nor interleaves with others."""

    def stored(*arrays: Array) -> Array:
        with set_xla_metadata(inlineable="true"):  # Inner calls would inherit the attribute.
            return compute(*arrays)

    with set_xla_metadata(inlineable="false"):
        return jax.jit(stored)(*operands)


def branch(test: Any, yes: Any, no: Any, target: Target, *operands: Array) -> Array:
    return _across(functools.partial(lax.cond, test), [yes, no], target, operands)


def _across(call: Any, functions: list[Any], target: Target, operands: Sequence[Array]) -> Array:
    """`call(*functions, *operands)`, in a form that keeps XLA from copying arrays in and out.

    XLA may give an array another order in memory, if it comes from a transpose or has an axis of
    size 1, and then copies it back for the call. A reshape in between prevents that.
    """
    shape: list[int] = []

    def run(f: Callable[..., Array], *arrays: Array) -> Array:
        result = f(*(a.reshape(like.shape) for a, like in zip(arrays, operands)))
        shape[:] = result.shape
        return result.reshape([n for n in shape if n != 1])

    given = map(_as_rows, operands) if target.runs_in_turn else operands
    return call(*(functools.partial(run, f) for f in functions), *given).reshape(shape)


def _as_rows(a: Array) -> Array:
    """`a` with no axis of size 1, and at most two axes.

    If it were flat, XLA would divide every index in the loop that computes it, which makes a bias
    or a normalisation several times slower.
    """
    *outer, last = [n for n in a.shape if n != 1] or [1]
    return a.reshape(math.prod(outer), last) if outer else a.reshape(last)


def interleave(outer: Sequence[Any], inner: Sequence[Any]) -> tuple[Any, ...]:
    """`(outer[0], outer[1], inner[0], outer[2], inner[1], ...)`"""
    return (outer[0], *(i for pair in zip(outer[1:], inner) for i in pair))
