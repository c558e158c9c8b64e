"""Filters that are made of several others, such as an opening.

On a large image they run as one operation, slice by slice. Otherwise each step, and each step of
the gradient, would hold a whole image.
"""

import functools
import math
import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxconv._primitive import windowed
from jaxconv._spec import MIB, Axis, Geometry, Target, dtypes, known
from jaxconv._windows.filter import without_batch


def chained(
    f: Callable[..., Array], x: Array, reach: Any, wraps: bool, dtype: np.dtype, *options: Any
) -> Array:
    """`f(x, *options)`, which reads at most `reach` away along each axis, and returns `dtype`."""
    pixel = 8 * max(x.dtype.itemsize, dtype.itemsize, 4)  # The bytes that the steps hold for one.
    if math.prod(map(known, x.shape)) * pixel <= 64 * MIB:
        return f(x, *options)
    mode = "circular" if wraps else "symmetric"
    axes = (Axis(known(n), 2 * r + 1, 1, 1, r, r, mode) for n, r in zip(x.shape, reach))
    (g, x), (leaves, tree) = without_batch(Geometry(tuple(axes)), x), jax.tree.flatten(options)
    traced = {i: a for i, a in enumerate(leaves) if isinstance(a, jax.core.Tracer)}
    rest = pickle.dumps([None if i in traced else jax.device_get(a) for i, a in enumerate(leaves)])
    program, held = _program(f, x.ndim, dtype, pixel, tree, tuple(traced), rest)
    roles, cell = f"x{'-' * len(traced)}y", windowed.Cell(g.size, dtype)
    return windowed.run("chain", program, g, roles, cell, x, *traced.values(), held=held)


@functools.lru_cache(256)
def _program(f: Any, ndim: int, dtype: Any, pixel: int, tree: Any, places: Any, rest: bytes) -> Any:
    """It is cached, and NumPy's arrays come as bytes, so that a second call compiles nothing."""

    def program(_: Target, g: Geometry, x: Array, *traced: Array) -> list[Array]:
        found = dict(enumerate(pickle.loads(rest))) | dict(zip(places, traced))
        images = x.reshape(x.shape[0], *[1] * (ndim - g.rank), *g.size)
        with dtypes.enabled(x.dtype, dtype):
            y = jax.vmap(lambda a: f(a, *tree.unflatten(found.values())))(images)
            return [y.reshape(x.shape)]

    return program, lambda _, g: pixel * g.pixels
