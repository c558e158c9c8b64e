"""Indices, boxes and loops, in a program whose size does not grow with the arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._spec.sizes import Shape
from jaxconv._spec.target import Target

Index = Any  # A Python int where it is known while tracing, else an int32 array.

UNROLL = 72  # The most terms in one fused sum.
CHUNK = 16  # The terms in one step of a loop.


def positions(shape: Shape, axis: int) -> Array:
    """`arange` along one axis of `shape`, broadcastable over the others."""
    sizes = [1] * len(shape)
    sizes[axis] = shape[axis]
    return lax.broadcasted_iota(np.int32, sizes, axis)


def unravel(index: Index, shape: Shape) -> list[Index]:
    """Row-major coordinates of `index`. Axes of size 1 get a static 0."""
    coordinates: list[Index] = []
    for n in reversed(shape):
        if n == 1:
            coordinates.append(0)
        elif isinstance(index, int):
            coordinates.append(index % n)
            index //= n
        else:
            coordinates.append(lax.rem(index, np.int32(n)))
            index = lax.div(index, np.int32(n))
    return coordinates[::-1]


def _starts(start: Sequence[Index], ndim: int) -> list[Array]:
    return [jnp.asarray(i, np.int32) for i in (*start, *[0] * (ndim - len(start)))]


def read(a: Array, start: Sequence[Index], size: Shape) -> Array:
    """A box of the leading axes of `a`."""
    size = (*size, *a.shape[len(size) :])
    if all(isinstance(i, int) for i in start):
        start = (*start, *[0] * (a.ndim - len(start)))
        return lax.slice(a, start, [i + n for i, n in zip(start, size)])
    return lax.dynamic_slice(a, _starts(start, a.ndim), size, allow_negative_indices=False)


def as_bits(a: Array) -> Array:
    """For moving. On a CPU, JAX 0.10 converts a whole bfloat16 array to float32 to move a part."""
    return a.view(np.uint16) if a.dtype == jnp.bfloat16 else a


def from_bits(a: Array, dtype: np.dtype) -> Array:
    return a if a.dtype == dtype else a.view(dtype)


def write(a: Array, start: Sequence[Index], box: Array, *, differentiable: bool = False) -> Array:
    if box.shape == a.shape:
        return box
    arrays = (a, box) if differentiable else (as_bits(a), as_bits(box))
    starts = _starts(start, a.ndim)
    written = lax.dynamic_update_slice(*arrays, starts, allow_negative_indices=False)
    return from_bits(written, a.dtype)


def repeat(count: int, step: Callable[[Array, Any], Any], initial: Any) -> Any:
    return lax.fori_loop(0, count, lambda i, carry: step(i.astype(np.int32), carry), initial)


def sum_terms(count: int, term: Callable[[Index], Array], unroll: int = UNROLL) -> Array:
    """`term(0) + ... + term(count - 1)`, as one fused sum if there are at most `unroll`."""

    def run(first: Index, length: int) -> Array:
        return functools.reduce(lax.add, (term(first + i) for i in range(length)))

    if count <= unroll:
        return run(0, count)
    chunk = min(unroll, CHUNK)
    head = (count - 1) % chunk + 1
    # The first terms come first, so that whatever they cache is made outside the loop.
    first = run(0, head)
    return repeat(
        (count - head) // chunk, lambda i, total: total + run(head + i * chunk, chunk), first
    )


def fold_terms(count: int, step: Callable[[Index, Any], Any], initial: Any) -> Any:
    """`step(i, carry)` for `i` from 0 to `count - 1`, `CHUNK` steps at a time."""

    def run(first: Index, length: int, carry: Any) -> Any:
        return functools.reduce(lambda carry, i: step(first + i, carry), range(length), carry)

    head = (count - 1) % CHUNK + 1
    first = run(0, head, initial)
    if head == count:
        return first
    return repeat((count - head) // CHUNK, lambda i, c: run(head + CHUNK * i, CHUNK, c), first)


def materialize(compute: Callable[[], Array], target: Target) -> Array:
    """`compute()`, as a loop of its own where that is faster, with no reshape fused in."""
    if not target.vectorizes_rows:
        return compute()
    # XLA fuses a following reshape into a gather, then divides every index to undo it, which
    # stops vectorisation and makes the copy three times slower. Nothing is fused across a
    # conditional. A barrier alone would do, but JAX 0.10 drops it before fusion.
    traced = jax.jit(compute)
    like = traced.eval_shape()
    always = lax.optimization_barrier(True)
    # JAX 0.12 moves an axis of size 1 to the front, and then spends a slow copy on moving it back.
    units = [axis for axis, n in enumerate(like.shape) if n == 1]
    branches = (lambda: traced().squeeze(units), lambda: jnp.zeros_like(like).squeeze(units))
    return lax.expand_dims(lax.cond(always, *branches), units)


def interleave(outer: Sequence[Any], inner: Sequence[Any]) -> tuple[Any, ...]:
    """`(outer[0], outer[1], inner[0], outer[2], inner[1], ...)`"""
    return (outer[0], *(i for pair in zip(outer[1:], inner) for i in pair))
