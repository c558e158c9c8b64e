"""The parameters of lax's convolution primitive: how lax makes them, and what they describe."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._ops.arguments import Compute, Planning
from jaxconv._ops.general import passes
from jaxconv._ops.options import per_axis
from jaxconv._spec import Axis, Geometry, Shape, dtypes, is_symbolic

Params = dict[str, Any]


def read(original: Callable[..., Array], operands: Sequence[Any], *options: Any) -> Params:
    """The parameters of the convolution in `original(*operands, *options)`, a function of lax.

    The call is only traced. So lax itself reads its arguments, and refuses what it would refuse.
    """
    return _traced(original, tuple((a.shape, a.dtype) for a in operands), hashable(options))


@functools.lru_cache(maxsize=1024)
def _traced(original: Callable[..., Array], types: Any, options: Any) -> Params:
    operands = (jax.ShapeDtypeStruct(*each) for each in types)
    eqns = jax.make_jaxpr(lambda *arrays: original(*arrays, *options))(*operands).eqns
    return next(eqn.params for eqn in eqns if eqn.primitive is lax.conv_general_dilated_p)


def hashable(option: Any) -> Any:
    """lax takes any iterable for an option, such as an array or `zip(low, high)`."""
    option = option.tolist() if isinstance(option, np.ndarray | np.generic | Array) else option
    if isinstance(option, str) or not isinstance(option, Iterable):
        return operator.index(option) if isinstance(option, int | float) else option  # type: ignore[arg-type]
    return getattr(option, "_make", tuple)(map(hashable, option))


def windows(lhs: Shape, kernel: Shape, params: Params) -> Geometry:
    """The windows over an `lhs` of that shape. Unlike ours, they may leave an axis with none."""
    size = (lhs[axis] for axis in params["dimension_numbers"].lhs_spec[2:])
    names = ("window_strides", "rhs_dilation", "lhs_dilation")
    steps = (per_axis(name, params[name], len(kernel), 1) for name in names)
    axes = zip(size, kernel, *steps, params["padding"])
    return Geometry(tuple(Axis(n, k, s, d, p[0], p[1], "zeros", i) for n, k, s, d, i, p in axes))


def general(lhs: Array, rhs: Array, params: Params, planning: Planning, flipped: bool) -> Array:
    """What the primitive computes. If `flipped`, it is by `rhs` with its spatial axes reversed."""
    numbers, groups = params["dimension_numbers"], int(params["feature_group_count"])
    precision = dtypes.precision(params["precision"])  # lax's convolution ignores a dot algorithm.
    precision = lax.Precision.DEFAULT if dtypes.is_dot_algorithm(precision) else precision
    compute = Compute(groups, precision, params["preferred_element_type"], planning)
    batch, channels, *size = (lhs.shape[axis] for axis in numbers.lhs_spec)
    features, _, *kernel = (rhs.shape[axis] for axis in numbers.rhs_spec)
    if not any(map(is_symbolic, (*size, *kernel, features))):
        g = windows(lhs.shape, tuple(kernel), params)
        call = passes.Call(g, numbers, int(params["batch_group_count"]), compute, flipped)
        # Symbolic channels are fine where they are the batch of a kernel gradient.
        if not is_symbolic(channels) or passes.is_kernel_grad(batch, call):
            result, sharding = passes.convolve(lhs, rhs, call), params["out_sharding"]
            return result if sharding is None else jax.sharding.reshard(result, sharding)
    # A plan needs the sizes that `jax.export` has left open.
    rhs = jnp.flip(rhs, numbers.rhs_spec[2:]) if flipped else rhs
    return lax.conv_general_dilated(lhs, rhs, **params)
