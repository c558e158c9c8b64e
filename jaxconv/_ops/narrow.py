"""16-bit images in a loop that JAX differentiates, with sums in float32 and the fewest copies."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._spec import dtypes

Read = Callable[[Any], Array]

# Its value is that of its first operand, and its derivative that of the second.
_valued = jax.custom_jvp(lambda value, _: value)
_valued.defjvps(None, lambda tangent, *_: tangent)  # type: ignore[arg-type]


def reader(make: Callable[..., Read], *arrays: Array) -> Read:
    """`make(*arrays)`, which copies parts of them, with a gradient that is summed in float32.

    The values come from the arrays' bits, and only the derivative from float32 copies.
    """
    if not dtypes.is_narrow_float(dtype := arrays[0].dtype):
        return make(*arrays)
    wide = make(*(a.astype(dtypes.FLOAT32) for a in arrays))
    bits = make(*map(as_bits, lax.stop_gradient(arrays)))
    return lambda at: _valued(from_bits(bits(at), dtype), wide(at).astype(dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def transposed_as(transpose: Callable[..., Any], at: Any, arrays: Any) -> Any:
    """`arrays` as they are, but their cotangents become `transpose(at, cotangents)`."""
    return arrays


@transposed_as.defjvp
def _tangents(transpose: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """Only a linear solve takes a transpose and also has forward mode and `vmap`."""
    at, arrays = primals
    solves = (lambda _, b: b, lambda _, b: transpose(at, b))
    return arrays, lax.custom_linear_solve(lambda b: b, tangents[1], *solves)
