"""`jax.image.resize`, at a cost that grows with the pixels and not with the square of a side."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.image import ResizeMethod
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from jaxconv._ops.operands import as_array
from jaxconv._ops.options import integer
from jaxconv._ops.programs import compiled
from jaxconv._ops.resample import band
from jaxconv._ops.resample.steps import resample
from jaxconv._spec import Shape, dtypes, is_symbolic

__all__ = ["resize"]


def resize(
    image: ArrayLike,
    shape: Sequence[int],
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
) -> Array:
    """`jax.image.resize`, with all its methods.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat.image import resize
    >>> print(resize(jnp.array([0.0, 4.0, 8.0, jnp.nan]), (8,), "linear"))
    [ 0.  1.  3.  5.  7. nan nan nan]

    A NaN or an infinity reaches only the outputs that read it, where JAX spreads it over the whole
    image. Sums are at least float32, so `precision` has no effect.
    """
    image = as_array("image", image)
    shape = tuple(n if is_symbolic(n) else integer("shape", n, 0) for n in shape)
    if len(shape) != image.ndim:
        raise ValueError(f"shape needs a size for every axis of {image.shape}, got {shape}.")
    method = ResizeMethod.from_string(method) if isinstance(method, str) else ResizeMethod(method)
    dtypes.precision(precision)
    return _resize(shape, method, bool(antialias), image)


@compiled(0, 1, 2)
def _resize(shape: Shape, method: ResizeMethod, antialias: bool, image: Array) -> Array:
    sizes = {axis: pair for axis, pair in enumerate(zip(image.shape, shape)) if pair[0] != pair[1]}
    if any(is_symbolic(n) or n == 0 for pair in sizes.values() for n in pair):
        return jax.image.resize(image, shape, method, antialias)  # A band needs its sizes.
    dtype = jax.image.resize(image, image.shape, method).dtype  # This only promotes integers.
    bands = {axis: _band(*pair, method, antialias) for axis, pair in sizes.items()}
    return resample(image, bands, dtype)


def _band(size: int, out: int, method: ResizeMethod, antialias: bool) -> band.Band:
    """Positions are rounded as JAX rounds them, so that the two agree on long axes too."""
    if method is ResizeMethod.NEAREST:
        return band.nearest(size, out, functools.partial(_nearest, size, out))
    scale = dtypes.canonical(float).type(1 / (out / size))
    if method is ResizeMethod.AREA:
        return band.boxes(size, out, scale)
    centres, stretch = band.centres(scale), max(float(scale), 1) if antialias else 1
    if method is ResizeMethod.CUBIC_PYTORCH and not antialias:
        return band.filtered(size, out, centres, "sharp cubic", repeat_edge=True)
    return band.filtered(size, out, centres, method.name.lower().removesuffix("_pytorch"), stretch)


def _nearest(size: int, out: int, outputs: Any) -> Any:
    """Which pixel wins a tie depends on how XLA divides, so XLA computes a table too."""
    if not isinstance(outputs, np.ndarray):
        return (outputs.astype(np.float32) + 0.5) * size / out
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        pixels = jax.device_put(np.arange(size, dtype="i4"))
        return jax.device_get(jax.image.resize(pixels, (out,), "nearest"))[outputs]
