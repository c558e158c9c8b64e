"""16-bit images in a loop that JAX differentiates, with sums in float32 and the fewest copies."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._spec import dtypes

Read = Callable[[Any], Array]


def reader(make: Callable[..., Read], *arrays: Array, by_bits: bool = False) -> Read:
    """`make(*arrays)`, which copies parts of them, with a gradient that is summed in float32.

    Beside a derivative, the values come from the arrays' bits, which need no float32 copy. With
    `by_bits` they always do, but then `jax.linear_transpose` fails.
    """
    if not dtypes.is_narrow_float(dtype := arrays[0].dtype):
        return make(*arrays)

    def chosen(by_bits: bool, part: Array, arrays: Any, at: Any) -> Array:
        return from_bits(make(*map(as_bits, arrays))(at), dtype) if by_bits else part

    read = jax.custom_jvp(chosen, nondiff_argnums=(0,))
    read.defjvp(lambda _, primals, tangents: (read(True, *primals), tangents[0]))
    wide = make(*(a.astype(dtypes.FLOAT32) for a in arrays))
    return lambda at: read(by_bits, wide(at).astype(dtype), arrays, at)


def transposed_as(transpose: Callable[..., Any], at: Array, *arrays: Array) -> list[Array]:
    """`arrays` as they are, but their cotangents become `transpose(at, *cotangents)`."""
    return _primitive.bind(at, *arrays, transpose=transpose)


def _jvp(operands: Any, tangents: Any, *, transpose: Any) -> Any:
    moving = operands[1:], map(ad.instantiate_zeros, tangents[1:])
    return tuple(transposed_as(transpose, operands[0], *arrays) for arrays in moving)


def _batch(axis: Any, operands: Any, dims: Any, *, transpose: Any) -> Any:
    """If one array is mapped, all are. Otherwise a cotangent would be summed over the axis."""
    if all(dim is None for dim in dims):
        return transposed_as(transpose, *operands), dims[1:]
    size = axis.size, axis.explicit_mesh_axis
    fronted = (batching.bdim_at_front(a, dim, *size) for a, dim in zip(operands, dims))
    return transposed_as(jax.vmap(transpose), *fronted), [0] * len(dims[1:])


_primitive = Primitive("jaxconv_transposed_as")
_primitive.multiple_results = True
_primitive.def_impl(lambda _, *arrays, transpose: arrays)
_primitive.def_abstract_eval(lambda _, *types, transpose: types)
mlir.register_lowering(_primitive, lambda ctx, _, *arrays, transpose: arrays)
ad.primitive_jvps[_primitive], batching.fancy_primitive_batchers[_primitive] = _jvp, _batch
ad.primitive_transposes[_primitive] = lambda cts, at, *_, transpose: (
    [None, *transpose(at, *map(ad.instantiate_zeros, cts))]
)
