"""`map_tiles`: its arguments, and the loop that runs a model over tiles and blends the results."""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxconv._arrays.loops import unravel
from jaxconv._ops.arguments import as_array
from jaxconv._ops.layout import Layout
from jaxconv._ops.options import PerAxis, Sizes, choice, integer, per_axis, require_static, sizes
from jaxconv._ops.tiles import scales
from jaxconv._ops.tiles.axis import BLENDS, TiledAxis
from jaxconv._ops.tiles.batches import Tiles
from jaxconv._primitive import autodiff
from jaxconv._spec import dtypes
from jaxconv._spec.sizes import Shape, ceil_div


def map_tiles(
    fn: Callable[[Array], Array],
    x: ArrayLike,
    tile_size: Sizes,
    *,
    overlap: PerAxis = 0,
    scale: scales.Scale | None = None,
    blend: str = "gaussian",
    batch_size: int = 1,
    layout: str = "channels_last",
) -> Array:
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
            axis, and trim its edges as a `"VALID"` network does.
        x: `(*batch, *S, C)`, or channels first `(*batch, C, *S)`.
        tile_size: A sequence, with one size per spatial axis.
        overlap: The pixels that neighbouring tiles share: an int, or one per axis. They share
            at least what `fn` trims, so that their results meet.
        scale: How many pixels `fn` returns for each that it takes, before any trim: a number such
            as 1, 2 or 1/2, or one per axis. It is needed where shapes cannot tell: for a downscale,
            for a trim to a size that divides the tile's, and for a scale together with a trim.
        blend: `"gaussian"` weighs a tile by a bell whose deviation is an eighth of its size, and
            `"uniform"` takes the mean; both turn integers into floats. `"crop"` takes each pixel
            from the tile where it lies deepest.
        batch_size: How many tiles `fn` gets at once.
        layout: `"channels_last"` or `"channels_first"`.

    Returns:
        An array laid out like `x`, with the channels, the scale and the trim of `fn`'s results.
    """
    x, tile = as_array("x", x), sizes("tile_size", tile_size)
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
    options = tiles, scales.parse(scale, len(tile)), choice("blend", blend, BLENDS)
    # The lambda spares `fn` from being hashable. `jit` lets the loop reuse the first trace.
    run = functools.partial(_run, jax.jit(lambda a: fn(a)), *options)

    @jax.jit
    def tiled(x: Array) -> Array:
        # An input may be split over a mesh that is not the current one, and the result must be too.
        mesh = jax.typeof(x).sharding.mesh
        with jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else nullcontext():
            return _on_each_device(run, len(batch), x)

    return tiled(x)


def _arrange(fn: Any, tiles: Tiles, scale: Any, x: Array) -> tuple[Tiles, Tiles, Any]:
    """The tiles of `x`, those of the result, and the type that `fn` returns."""

    def traced(tile: Shape) -> Any:
        cell = tiles.axes.join((tiles.batch_size,), tile, tiles.channels(x))
        return jax.eval_shape(lambda x: fn(jnp.zeros_like(x, shape=cell)), x)

    like = traced(tiles.tile)
    size = tiles.size_of_result(like)
    scale = scale or scales.infer(tiles.tile, size, lambda t: tiles.size_of_result(traced(t)))
    placed = map(scales.place, range(len(size)), tiles.tilings, size, scale)
    source, result = (dataclasses.replace(tiles, tilings=each) for each in zip(*placed))
    return source, result, like


@autodiff.with_casts
def _run(fn: Any, tiles: Tiles, scale: Any, blend: str, x: Array) -> Array:
    """`map_tiles` on one batch axis."""
    source, result, like = _arrange(fn, tiles, scale, x)
    count, n = x.shape[0] * math.prod(source.counts), source.batch_size

    def places(first: Array) -> tuple[list[Array], Array]:
        numbers = first + jnp.arange(n, dtype=np.int32)
        # The last batch is filled with repeats of the last tile.
        example, tile = jnp.divmod(jnp.minimum(numbers, count - 1), math.prod(source.counts))
        place = [example, *unravel(tile, source.counts)]
        return [jnp.broadcast_to(jnp.asarray(i, np.int32), (n,)) for i in place], numbers < count

    dtype, summed = _types(like.dtype, blend)
    shape = result.axes.join(
        x.shape[:1], tuple(t.size for t in result.tilings), result.channels(like)
    )
    total = autodiff.vary(
        jnp.zeros(shape, summed), tuple(jax.typeof(like).manual_axis_type.varying)
    )
    if total.size == 0:
        return total.astype(dtype)

    read = source.reader(x)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def share(first: Array) -> Array:
        place, counted = places(first)
        return result.weigh(fn(read(place)).astype(summed), place, blend, counted)

    def step(total: Array, first: Array) -> tuple[Array, None]:
        return result.add(total, places(first)[0], share(first)), None

    firsts = n * lax.iota(np.int32, ceil_div(count, n))
    return lax.scan(step, total, firsts)[0].astype(dtype)


def _types(returned: np.dtype, blend: str) -> tuple[np.dtype, np.dtype]:
    """The type of the result, and the one that it is summed in."""
    if blend == "crop":
        return returned, np.dtype("uint8") if returned == np.bool_ else dtypes.widened(returned)
    if dtypes.kind(returned) < dtypes.FLOAT:
        returned = np.dtype("float64" if returned.itemsize == 8 else "float32")
    return returned, dtypes.widened(returned)


def _on_each_device(run: Callable[[Array], Array], batch_axes: int, x: Array) -> Array:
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
            return lax.collapse(each(parts), axis, axis + 2)
    y = run(x.reshape(math.prod(x.shape[:batch_axes]), *x.shape[batch_axes:]))
    return y.reshape(*x.shape[:batch_axes], *y.shape[1:])
