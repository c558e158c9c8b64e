"""`map_tiles`: its arguments, and its loop as one JAX program."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxconv._ops.layout import Layout
from jaxconv._ops.names import LayoutName, PerAxis, Sizes
from jaxconv._ops.operands import as_array, unread
from jaxconv._ops.options import choice, integer, per_axis, require_static, sizes
from jaxconv._ops.programs import compiled
from jaxconv._ops.tiles import on_host
from jaxconv._ops.tiles.axis import Blend, TiledAxis
from jaxconv._ops.tiles.batches import Tiles, Total
from jaxconv._ops.tiles.job import Job, Result
from jaxconv._primitive import autodiff
from jaxconv._spec import ceil_div, dtypes


def map_tiles(
    fn: Callable[[Array], Any],
    x: ArrayLike,
    tile_size: Sizes,
    *,
    overlap: PerAxis = 0,
    scale: Any = None,
    blend: Blend = "gaussian",
    batch_size: int = 1,
    layout: LayoutName = "channels_last",
    out: Any = None,
) -> Any:
    """Runs `fn` over tiles of `x`, and blends the results into one array.

    >>> import jax.numpy as jnp, jaxconv
    >>> x, kernel = jnp.arange(2100).reshape(30, 35, 2), jnp.ones((3, 3, 2, 4), int)
    >>> model = lambda tiles: jaxconv.conv(tiles, kernel, padding="SAME")
    >>> y = jaxconv.map_tiles(model, x, (16, 16), overlap=2, blend="crop")
    >>> bool((y == model(x)).all())
    True

    The last tile on an axis moves back to end with it, and an axis shorter than a tile is padded
    with zeros at its end. `fn` is traced once, and once more to confirm a trim with no `scale`. It
    runs in a loop that holds the result and one batch of tiles. The gradient runs `fn` again, so it
    too holds one batch.

    Args:
        fn: Takes `(batch_size, *tile_size, C)`, or channels first `(batch_size, C, *tile_size)`,
            and treats each tile on its own. It may change the channels, scale each spatial
            axis, and trim its edges as a `"VALID"` network does. It may return a pytree.
        x: `(*batch, *S, C)`, or channels first `(*batch, C, *S)`.
        tile_size: A sequence, with one size per spatial axis.
        overlap: The pixels that neighbouring tiles share: an int, or one per axis. They share
            at least what `fn` trims, so that their results meet.
        scale: How many pixels `fn` returns for each that it takes, before any trim: a number such
            as 1, 2 or 1/2, or one per axis. It is needed where shapes cannot tell: for a downscale,
            for a trim to a size that divides the tile's, and for a scale together with a trim.
            If `fn` returns a pytree, it may be that pytree with a scale or None for each array.
        blend: `"gaussian"` weighs a tile by a bell whose deviation is an eighth of its size, and
            `"uniform"` takes the mean; both turn integers into floats. `"crop"` takes each pixel
            from the tile where it lies deepest.
        batch_size: How many tiles `fn` gets at once.
        layout: `"channels_last"` or `"channels_first"`.
        out: A NumPy array or a memory map to write the result into, or a pytree of them. The loop
            then runs on the host, so neither `x` nor the result needs to fit in memory. It cannot
            be traced.

    Returns:
        An array laid out like `x`, with the channels, the scale and the trim of `fn`'s results.
        For a pytree, one such array for each of its own. With `out`, that is returned.
    """
    x, tile = (as_array if out is None else unread)("x", x), sizes("tile_size", tile_size)
    axes = Layout.parse(layout, len(tile))
    batch, size, _ = axes.split("x", x.shape)
    require_static(size)
    shared = per_axis("overlap", overlap, len(tile), 0)
    if any(o >= t for o, t in zip(shared, tile)):
        raise ValueError(
            f"overlap={overlap!r} must be less than tile_size={tile} on every axis, or the tiles "
            f"would not advance. Half a tile is overlap={tuple(t // 2 for t in tile)}."
        )
    tilings = tuple(TiledAxis(n, t, t - o) for n, t, o in zip(size, tile, shared))
    tiles = Tiles(axes, tilings, integer("batch_size", batch_size, 1))
    # The lambda spares `fn` from being hashable. `jit` lets the loop reuse the first trace.
    options = jax.jit(lambda a: fn(a)), tiles, scale, choice("blend", blend, get_args(Blend))
    if out is not None:
        return on_host.run(*options, x, out)
    run = functools.partial(_run, *options)

    @compiled()
    def tiled(x: Array) -> Any:
        # An input may be split over a mesh that is not the current one, and the result must be too.
        mesh = jax.typeof(x).sharding.mesh
        with jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else nullcontext():
            return _on_each_device(run, len(batch), x)

    return tiled(x)


def _run(fn: Any, tiles: Tiles, scale: Any, blend: str, x: Array) -> Any:
    """`map_tiles` on one batch axis."""
    job = Job.of(fn, tiles, scale, blend, x, x.shape[0])

    def zeros(result: Result) -> Total:
        axes = tuple(jax.typeof(result.like).manual_axis_type.varying)
        types = [result.summed] + [result.dtype] * dtypes.is_narrow_float(result.dtype)
        return tuple(autodiff.vary(jnp.zeros(result.shape(x.shape[:1]), t), axes) for t in types)

    totals, read = list(map(zeros, job.results)), job.source.reader(x)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def shares(first: Array) -> list[Array]:
        return job.shares(read(job.place(first)), first)

    def step(totals: list[Total], first: Array) -> tuple[list[Total], None]:
        parts = zip(job.results, totals, shares(first))
        return [r.tiles.add(total, job.place(first), share) for r, total, share in parts], None

    if any(total[0].size for total in totals):
        firsts = tiles.batch_size * lax.iota(np.int32, ceil_div(job.count, tiles.batch_size))
        totals, _ = lax.scan(step, totals, firsts)
    results = (sum(rest, sums.astype(r.dtype)) for (sums, *rest), r in zip(totals, job.results))
    return jax.tree.unflatten(job.tree, results)


def _on_each_device(run: Callable[[Array], Any], batch_axes: int, x: Array) -> Any:
    """`run` on the merged batch axes. Where their type splits them, each part runs its own loop."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec[batch_axes:]):
        raise ValueError(
            f"map_tiles needs each example whole on a device, but x is split as {sharding.spec}. "
            "Split only its batch axes, or use sharded_conv."
        )
    for axis, names in enumerate(sharding.spec):
        if names:
            local = sharding.shard_shape(x.shape)[axis]
            shape = (*x.shape[:axis], x.shape[axis] // local, local, *x.shape[axis + 1 :])
            spec = jax.P(*sharding.spec[: axis + 1], None, *sharding.spec[axis + 1 :])
            parts = x.reshape(shape, out_sharding=sharding.update(spec=spec))
            each = jax.vmap(functools.partial(_on_each_device, run, batch_axes), axis, axis)
            merge = functools.partial(lax.collapse, start_dimension=axis, stop_dimension=axis + 2)
            return jax.tree.map(merge, each(parts))
    y = run(x.reshape(math.prod(x.shape[:batch_axes]), *x.shape[batch_axes:]))
    return jax.tree.map(lambda a: a.reshape(*x.shape[:batch_axes], *a.shape[1:]), y)
