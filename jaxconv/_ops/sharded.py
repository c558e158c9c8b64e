"""Convolution of an input whose batch and spatial axes are split over a mesh."""

import dataclasses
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
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Op, Problem
from jaxconv._spec.sizes import Shape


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
    options = (stride, padding, dilation, padding_mode)
    axes, window, size, channels = read_layer("x", x, kernel, options, layout, groups)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    image = _SplitImage.of(mesh, spec, axes, x.shape, window, window.place(size))
    problem = pass_problem(Op.FORWARD, image.geometry, *channels, (x, kernel), compute)
    return _run(problem, image, x, kernel)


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
    options = (stride, padding, dilation, padding_mode)
    axes, window, out, channels = read_layer("y", y, kernel, options, layout, groups)
    compute = Compute.parse(groups, precision, preferred_element_type, algorithm, workspace, exact)
    size = window.source(out, output_shape, output_padding)
    image = _SplitImage.of(mesh, spec, axes, y.shape, window, window.place(size))
    problem = pass_problem(Op.INPUT_GRAD, image.geometry, *channels, (y, kernel), compute)
    return _run(problem, image, y, kernel)


@dataclasses.dataclass(frozen=True)
class _SplitImage:
    """How an image lies over the mesh, and the windows that each device computes."""

    sharding: NamedSharding
    axes: Layout
    splits: tuple[tuple[int, halo.Split], ...]  # by spatial axis
    geometry: Geometry  # on one device, over its shard and halos

    @classmethod
    def of(
        cls, mesh: Any, spec: Any, axes: Layout, shape: Shape, window: Window, g: Geometry
    ) -> "_SplitImage":
        if not isinstance(mesh, Mesh | AbstractMesh) or not isinstance(spec, PartitionSpec):
            raise TypeError(
                f"mesh and spec must be a Mesh and a PartitionSpec, got {mesh}, {spec}."
            )
        if len(spec) > len(shape):
            raise ValueError(
                f"spec={spec} has more entries than the input of shape {shape} has axes."
            )
        sharding = NamedSharding(mesh, spec)
        entries = (*spec, *[None] * (len(shape) - len(spec)))
        names: Any = tuple((e,) if isinstance(e, str) else tuple(e or ()) for e in entries)
        batch, spatial, channel = axes.split("spec", names)
        if channel or any(len(each) > 1 for each in spatial):  # type: ignore[arg-type]
            raise ValueError(
                f"spec={spec} must leave the channels whole, and split each spatial axis over at "
                "most one mesh axis."
            )
        for axis, n in enumerate(shape[: len(batch)]):
            if n % (shards := math.prod(mesh.shape[name] for name in names[axis])):
                raise ValueError(
                    f"batch axis {axis} of size {n} cannot be split over {shards} devices. Sizes "
                    f"that would work: multiples of {shards}."
                )
        splits = tuple(
            (axis, _split(window, g, axis, name, mesh.shape[name]))
            for axis, each in enumerate(spatial)
            for name in each  # type: ignore[attr-defined]
            if mesh.shape[name] > 1
        )
        local = list(g.axes)
        for axis, split in splits:
            local[axis] = local[axis].replace(size=split.read, low=0, high=0, mode="zeros")
        return cls(sharding, axes, splits, Geometry(tuple(local)).check())

    def exchange(self, x: Array) -> Array:
        """Adds the halos one axis at a time, so that corners arrive with a later axis's halo."""
        for axis, split in self.splits:
            x = split.exchange(x, x.ndim - 1 - self.axes.rank + axis)
        return x

    def exchange_transpose(self, x: Array) -> Array:
        for axis, split in reversed(self.splits):
            x = split.exchange_transpose(x, x.ndim - 1 - self.axes.rank + axis)
        return x


def _split(window: Window, g: Geometry, axis: int, name: str, shards: int) -> halo.Split:
    def resized(n: int) -> halo.Split:
        size = (*g.size[:axis], n, *g.size[axis + 1 :])
        return halo.Split(**vars(window.place(size).axes[axis]), name=name, shards=shards)

    return halo.check(resized(g.size[axis]), axis, resized)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(p: Problem, image: _SplitImage, a: Array, kernel: Array) -> Array:
    mesh, spec = image.sharding.mesh, image.sharding.spec
    p = image.axes.with_kernel_form(p)
    # Every device shares the kernel, so the parts of its gradient stay wide until they are summed.
    p, kernel = widening.widen(p, "kernel", kernel.astype(p.operand_dtype), across_devices=True)

    def on_each_device(a: Array, kernel: Array) -> Array:
        a = image.axes.inward("x", a.astype(p.operand_dtype))
        if p.op is Op.FORWARD:
            # The gradient of a halo is added to its owner's, so it must stay wide until then.
            wide, a = widening.widen(p, "x", a, across_devices=True) if image.splits else (p, a)
            result = autodiff.apply(wide, image.exchange(a), kernel)
        else:
            # Halos are added to their owners' sums, so they stay wide until then.
            wide = p.replace(dtype=dtypes.widened(p.dtype))
            result = image.exchange_transpose(autodiff.apply(wide, a, kernel))
        return image.axes.outward(result.astype(p.dtype))

    if mesh.explicit_axes:
        a, kernel = jax.sharding.reshard(
            (a, kernel), (image.sharding, NamedSharding(mesh, jax.P()))
        )
    # Without automatic casts, JAX's own transposes of slices and pads fail its check of types.
    checked, specs = jax.auto_pcast.value, (spec, jax.P())
    f = jax.shard_map(on_each_device, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=checked)
    return f(a, kernel)
