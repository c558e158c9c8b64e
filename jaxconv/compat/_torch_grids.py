"""`torch.nn.functional.grid_sample` and `affine_grid`."""

import math
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._ops.names import Operand
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import choice, sizes
from jaxconv._ops.programs import compiled
from jaxconv._ops.sampling.grid import FAR, Method, sampled
from jaxconv._spec import Shape, dtypes
from jaxconv.compat._torch_options import check_ndim, spatial_size


def grid_sample(
    input: Operand,
    grid: Operand,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool | None = None,
) -> Array:
    """`torch.nn.functional.grid_sample`, in 2-D and 3-D, with gradients for both arrays.

    >>> import jax.numpy as jnp
    >>> from jaxconv.compat import torch as F
    >>> row, points = jnp.array([[[[0.0, 4.0]]]]), jnp.array([[[[-0.5, 0.0], [1.0, 0.0]]]])
    >>> print(F.grid_sample(row, points, align_corners=True))
    [[[[1. 4.]]]]

    The last axis of `grid` is `(x, y)` or `(x, y, z)`, from -1 to 1 across the image. The result
    has the dtype of `input`, and `grid` may have a wider one.
    """
    x, grid = _floats("input", input), _floats("grid", grid)
    check_ndim("input", x, 4, 5)
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise ValueError(
            f"for an input of {x.shape}, grid must have {x.ndim} axes, a batch of {x.shape[0]} and "
            f"{x.ndim - 2} coordinates last, got {grid.shape}."
        )
    _check_pixels("input", spatial_size(x, x.ndim - 2))
    kind = choice("mode", mode, ["bilinear", "nearest", "bicubic"][: 7 - x.ndim])
    edges = choice("padding_mode", padding_mode, ["zeros", "border", "reflection"])
    return sampled(Method(kind, edges, bool(align_corners)), x, grid)


def affine_grid(theta: Operand, size: Sequence[int], align_corners: bool | None = None) -> Array:
    """`torch.nn.functional.affine_grid`: the grid for a result of `size`, `(N, C, *S)`."""
    theta, out = _floats("theta", theta), sizes("size", size[2:])
    if len(out) not in (2, 3) or theta.shape != (size[0], len(out), len(out) + 1):
        raise ValueError(
            "theta must be (N, 2, 3) for a size of (N, C, H, W), or (N, 3, 4) for (N, C, D, H, W), "
            f"got {theta.shape} for {tuple(size)}."
        )
    _check_pixels("size", out)
    return _affine(out, bool(align_corners), theta)


@compiled(0, 1)
def _affine(out: Shape, align_corners: bool, theta: Array) -> Array:
    """It takes no matrix product, which an accelerator would round."""
    wide = jnp.expand_dims(theta.astype(dtypes.widened(theta.dtype)), range(1, len(out) + 1))
    grid = wide[..., -1]
    for axis, n in enumerate(out, 1):
        shape = [n if i == axis else 1 for i in range(grid.ndim)]
        steps = 2 * lax.broadcasted_iota(wide.dtype, shape, axis) - (n - 1)
        grid += wide[..., len(out) - axis] * (steps / max(n - align_corners, 1))
    return grid.astype(theta.dtype)


def _floats(name: str, a: Operand) -> Array:
    if dtypes.kind((array := as_array(name, a)).dtype) != dtypes.FLOAT:
        raise TypeError(f"{name} must hold floats, got {array.dtype}. Use {name}.astype.")
    return array


def _check_pixels(name: str, size: Shape) -> None:
    if math.prod(size) >= FAR:
        raise ValueError(f"{name} has {size} pixels, but there must be fewer than 2**30.")
