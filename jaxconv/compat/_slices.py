"""A function of a large batch in slices, so that its padded and widened copies stay small."""

import math
from collections.abc import Callable

import jax
from jax import Array

from jaxconv._primitive import windowed
from jaxconv._primitive.leading_axes import Mapped
from jaxconv._spec.sizes import known

_LARGE = 2**22  # Below this many elements, whole copies keep the memory bound.


def by_examples(f: Callable[..., Array], batch_axes: int, x: Array, *shared: Array) -> Array:
    """`f(x, *shared)`, where `f` takes any number of batch axes and keeps the examples apart."""
    examples, size = math.prod(map(known, x.shape[:batch_axes])), math.prod(x.shape[batch_axes:])
    if examples == 1 or examples * size < _LARGE:
        return f(x, *shared)
    like, mapped = jax.eval_shape(f, x, *shared), Mapped((True, *[False] * len(shared)), (True,))
    cell = windowed.Cell(like.shape[batch_axes:], like.dtype)
    sliced = windowed.Windowed("filtering", lambda _, *a: [f(*a)], mapped, (cell,), size, 4 * size)
    return windowed.run(sliced, batch_axes, x, *shared)[0]
