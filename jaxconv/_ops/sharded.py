"""Convolution of an input whose batch and spatial axes are split over a mesh."""

import functools
import math
from typing import Any

import jax
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxconv._ops import halo
from jaxconv._ops.arguments import Compute, pass_problem, read_layer
from jaxconv._ops.layout import Layout
from jaxconv._ops.names import Algorithm, LayoutName, Padding, PaddingMode, PerAxis, Sizes
from jaxconv._ops.operands import as_array
from jaxconv._ops.options import Window
from jaxconv._primitive import autodiff, widening
from jaxconv._spec import Geometry, Op, Problem, Shape, dtypes


def sharded_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    mesh: Mesh | AbstractMesh,
    spec: PartitionSpec,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
    groups: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """`conv` for an input that is split over devices, which exchange only halos.

    >>> import jax, jax.numpy as jnp, jaxconv
    >>> mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    >>> spec = jax.P(None, "rows")
    >>> x = jax.device_put(jnp.ones((1, 64, 48, 3)), jax.NamedSharding(mesh, spec))
    >>> jaxconv.sharded_conv(x, jnp.ones((3, 3, 3, 8)), mesh=mesh, spec=spec, padding="SAME").shape
    (1, 64, 48, 8)

    On a split spatial axis, the sizes of `x` and of the result must both divide by the number of
    devices, and a halo must fit in one shard. The error for any other split names sizes that work.

    Args:
        mesh: The devices, on one machine or several.
        spec: How `x` and the result are split: over batch and spatial axes, not channels. The
            kernel is replicated.

    The other arguments are those of `conv`.
    """
    x, kernel = as_array("x", x), as_array("kernel", kernel)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    window = (stride, padding, dilation, padding_mode)
    return _sharded(x, kernel, window, layout, compute, None, mesh, spec)


def sharded_conv_transpose(
    y: ArrayLike,
    kernel: ArrayLike,
    *,
    mesh: Mesh | AbstractMesh,
    spec: PartitionSpec,
    output_shape: Sizes | None = None,
    output_padding: PerAxis = 0,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
    groups: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    workspace: int | None = None,
    exact: bool = True,
) -> Array:
    """`conv_transpose` for an input that is split over devices: the transpose of `sharded_conv`.

    >>> import jax, jax.numpy as jnp, jaxconv
    >>> mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    >>> y, kernel, spec = jnp.ones((1, 32, 24, 8)), jnp.ones((4, 4, 3, 8)), jax.P(None, "rows")
    >>> jaxconv.sharded_conv_transpose(y, kernel, mesh=mesh, spec=spec, stride=2, padding=1).shape
    (1, 64, 48, 3)

    `mesh` and `spec` are as in `sharded_conv`, and the other arguments as in `conv_transpose`.
    """
    y, kernel = as_array("y", y), as_array("kernel", kernel)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    size, window = (output_shape, output_padding), (stride, padding, dilation, padding_mode)
    return _sharded(y, kernel, window, layout, compute, size, mesh, spec)


def _sharded(
    a: Any, kernel: Any, window: Any, layout: Any, compute: Compute, size: Any, *place: Any
) -> Array:
    """`place` is the mesh and the spec. The other arguments are those of `layer_problem`."""
    op, g, channels, axes = read_layer(a, kernel, window, layout, compute.groups, size)
    splits = _splits(place[0], place[1], axes, a.shape, Window.parse(g.kernel, *window), g)
    local = list(g.axes)  # The windows on one device, over its shard and halos.
    for split in splits:
        local[split.axis] = local[split.axis].replace(size=split.read, low=0, high=0, mode="zeros")
    p = pass_problem(op, Geometry(tuple(local)).check(), *channels, (a, kernel), compute)
    return _run(axes.with_kernel_form(p), axes, NamedSharding(*place), splits, a, kernel)


def _splits(
    mesh: Any, spec: Any, axes: Layout, shape: Shape, window: Window, g: Geometry
) -> tuple[halo.Split, ...]:
    """The spatial axes that `spec` splits, once it is checked against an image of `shape`."""
    if not isinstance(mesh, Mesh | AbstractMesh) or not isinstance(spec, PartitionSpec):
        raise TypeError(f"mesh and spec must be a Mesh and a PartitionSpec, got {mesh}, {spec}.")
    if len(spec) > len(shape):
        raise ValueError(f"spec={spec} has more entries than the input of shape {shape} has axes.")
    entries = (*NamedSharding(mesh, spec).spec, *[None] * (len(shape) - len(spec)))
    names: Any = tuple((e,) if isinstance(e, str) else tuple(e or ()) for e in entries)
    batch, spatial, channel = axes.split("spec", names)
    if channel or any(len(each) > 1 for each in spatial):  # type: ignore[arg-type]
        raise ValueError(
            f"spec={spec} must leave the channels whole, and split each spatial axis over at most "
            "one mesh axis."
        )
    for axis, n in enumerate(shape[: len(batch)]):
        if n % (shards := math.prod(mesh.shape[name] for name in names[axis])):
            raise ValueError(
                f"batch axis {axis} of size {n} cannot be split over {shards} devices. Sizes that "
                f"would work: multiples of {shards}."
            )

    def resized(axis: int, name: str, n: int) -> halo.Split:
        found = window.place((*g.size[:axis], n, *g.size[axis + 1 :])).axes[axis]
        return halo.Split(**vars(found), axis=axis, name=name, shards=mesh.shape[name])

    return tuple(
        halo.checked(functools.partial(resized, axis, name), g.size[axis])
        for axis, each in enumerate(spatial)
        for name in each  # type: ignore[attr-defined]
        if mesh.shape[name] > 1
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(p: Problem, axes: Layout, sharding: Any, splits: Any, a: Array, kernel: Array) -> Array:
    mesh, spec, first = sharding.mesh, sharding.spec, a.ndim - 1 - axes.rank
    # Every device shares the kernel, so the parts of its gradient stay wide until they are summed.
    p, kernel = widening.widen(p, "kernel", kernel.astype(p.operand_dtype), across_devices=True)

    def on_each_device(a: Array, kernel: Array) -> Array:
        a = axes.inward("x", a.astype(p.operand_dtype))
        if p.op is Op.FORWARD:
            # The gradient of a halo is added to its owner's, so it must stay wide until then.
            wide, a = widening.widen(p, "x", a, across_devices=True) if splits else (p, a)
            for split in splits:  # Corners arrive with a later axis's halo.
                a = split.exchange(a, first + split.axis)
            return axes.outward(autodiff.apply(wide, a, kernel).astype(p.dtype))
        # Halos are added to their owners' sums, so they stay wide until then.
        a = autodiff.apply(p.replace(dtype=dtypes.widened(p.dtype)), a, kernel)
        for split in reversed(splits):
            a = split.exchange_transpose(a, first + split.axis)
        return axes.outward(a.astype(p.dtype))

    if mesh.explicit_axes:
        a, kernel = jax.sharding.reshard((a, kernel), (sharding, NamedSharding(mesh, jax.P())))
    # Without automatic casts, JAX's own transposes of slices and pads fail its check of types.
    checked, specs = jax.auto_pcast.value, (spec, jax.P())
    f = jax.shard_map(on_each_device, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=checked)
    return f(a, kernel)
