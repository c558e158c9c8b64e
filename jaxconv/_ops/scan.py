"""`scan_windows`: a scan over the taps of a window, each a slice of the padded image."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxprs_in_params
from jax.typing import ArrayLike

from jaxconv._arrays import padding as edges
from jaxconv._arrays.loops import CHUNK, Index, entry, in_one_piece
from jaxconv._arrays.walk import Taps
from jaxconv._ops.arguments import checked_fill, read_image
from jaxconv._ops.names import LayoutName, Padding, PaddingMode, PerAxis, Sizes
from jaxconv._ops.operands import as_array, in_leaf
from jaxconv._ops.programs import compiled, either
from jaxconv._primitive import autodiff, narrow
from jaxconv._primitive.operation import gathered
from jaxconv._spec import MIB, Geometry, dtypes, known

Carry = TypeVar("Carry")

MOST_TAPS = 2**24

# How the names of the primitives start that XLA does not fuse into an elementwise loop.
_UNFUSED = re.compile(
    "arg|cond|conv_|cum|dot|dynamic_update|fft|jaxconv|reduce_|scan|scatter|sort|top_k|while"
)


def scan_windows(
    fn: Callable[[Carry, Array, Array], tuple[Carry, Any]],
    init: Carry,
    x: ArrayLike,
    kernel_size: Sizes,
    *,
    footprint: ArrayLike | None = None,
    fill_value: ArrayLike = 0,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    padding_mode: PaddingMode = "zeros",
    layout: LayoutName = "channels_last",
) -> tuple[Carry, Any]:
    """`jax.lax.scan` over the taps of a window, for what is not a sum of products.

    >>> import jax.numpy as jnp, jaxconv
    >>> x = jnp.array([3, 1, 4, 1, 5]).reshape(5, 1)
    >>> def count_smaller(count, pixels, tap):
    ...     return count + (pixels < x), None
    >>> count, _ = jaxconv.scan_windows(
    ...     count_smaller, jnp.zeros_like(x), x, (3,), padding="SAME", fill_value=9
    ... )
    >>> print(count[:, 0])
    [1 0 2 0 1]

    It makes no columns, so it holds a few images whatever the window's size. The gradient runs `fn`
    again, and holds as little unless the derivative of `fn` depends on the carry. Then it keeps the
    carry of every tap, as for a running maximum.

    Args:
        fn: Takes `(carry, pixels, tap)` and returns `(carry, out)`. `pixels` is what one tap reads
            in every window, shaped like a pool's result. `tap` is that tap's row-major index in
            the kernel, as a traced int32.
        init: The first carry: any pytree, with the shapes and dtypes that `fn` returns.
        x: `(*batch, *S, C)`, or channels first `(*batch, C, *S)`.
        kernel_size: A sequence with one size per spatial axis.
        footprint: Concrete booleans of shape `kernel_size`. Only the true taps are visited.
        fill_value: What `padding_mode="zeros"` pads with.

    The other options are those of `conv`.

    Returns:
        The last carry, and the outs of all visited taps, stacked on a new first axis.
    """
    x, init = as_array("x", x), jax.tree.map(functools.partial(in_leaf, "init"), init)
    g, axes = read_image(x, kernel_size, (stride, padding, dilation, padding_mode), layout)
    first = axes.first_spatial_axis(x.ndim)
    taps, fill = _taps(footprint, g), checked_fill(fill_value, dtypes.of(x))

    @compiled()
    def run(init: Carry, x: Array, fill: Array) -> tuple[Carry, Any]:
        # Inside `shard_map`, a carry that starts as a constant comes to vary as `x` does.
        init = jax.tree.map(lambda a: autodiff.vary(a, autodiff.replicated_axes(a, x)[0]), init)
        image = gathered(x, range(first, first + g.rank))
        return _scan(fn, init, image, fill, g, first, taps)

    return run(init, x, jnp.asarray(0 if fill is None else fill, dtypes.of(x)))


def _taps(footprint: Any, g: Geometry) -> np.ndarray:
    if g.taps > MOST_TAPS:
        raise ValueError(
            f"kernel_size={g.kernel} has {g.taps:,} taps, but at most {MOST_TAPS:,} may be scanned."
        )
    if footprint is None:
        return np.arange(g.taps, dtype=np.int32)
    if isinstance(footprint, jax.core.Tracer):
        raise TypeError("footprint must be static, but is traced. Build it with NumPy.")
    mask = np.asarray(jax.device_get(footprint))
    if mask.dtype != bool or mask.shape != g.kernel:
        raise ValueError(
            f"footprint must be booleans of shape kernel_size={g.kernel}, got {mask.dtype} of "
            f"shape {mask.shape}."
        )
    return np.flatnonzero(mask).astype(np.int32)


def _scan(
    fn: Any, init: Any, x: Array, fill: Any, g: Geometry, first_axis: int, taps: np.ndarray
) -> Any:
    """`scan_windows` on checked arguments.

    A loop of single taps holds the least, and has the fastest derivatives. But where XLA can fuse
    many taps into one pass over the image, that gives the values several times faster.
    """
    once = jax.jit(lambda *args: fn(*args))  # It is traced once, however often it is called.

    # A padded copy, and for floats its gradient, which has at least 4 bytes for each element.
    held = x.itemsize + max(x.itemsize, 4) * (dtypes.kind(x.dtype) >= dtypes.FLOAT)
    excess = math.prod(map(known, x.shape)) * (held * g.reach / max(g.pixels, 1) - 3 * x.itemsize)

    def walk(x: Array, fill: Array) -> Taps:
        if excess > 32 * MIB:
            return Taps.taken(x, g, fill, first_axis)  # It is slower, but keeps the bound.
        return Taps.sliced(edges.padded(x, g, fill, first_axis), g, first_axis)

    read, chosen = narrow.reader(lambda *a: walk(*a).read, x, fill), walk(x, fill).among(taps)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry: Any, tap: Array) -> Any:
        return once(carry, read(tap), tap)

    last, outs = lax.scan(step, init, taps)
    if not taps.size or jax.tree.leaves(outs):
        return last, outs
    start = jax.tree.map(lambda a, like: jnp.asarray(a, like.dtype), init, last)
    traced = once.trace(start, chosen.read(0), np.int32(0))
    if not _is_one_loop(traced.jaxpr, jax.tree.leaves(last)):
        return last, outs

    def values(carry: Any, pixels: Array, i: Index) -> Any:
        return once(carry, pixels, jnp.int32(entry(taps, i)))[0]

    return either(_fused(values, start, chosen), last), outs


def _is_one_loop(step: Any, carry: list[Array]) -> bool:
    """Whether a run of steps would store nothing but its last carry."""

    def is_elementwise(jaxpr: Any) -> bool:
        inner = (each for eqn in jaxpr.eqns for each in jaxprs_in_params(eqn.params))
        fuses = not any(_UNFUSED.match(eqn.primitive.name) for eqn in jaxpr.eqns)
        return fuses and not jaxpr.effects and all(map(is_elementwise, inner))

    alike = len({jax.typeof(a) for a in carry}) == 1
    is_pair = len(carry) == 2 and alike and carry[0].dtype in (np.float32, np.float64)
    return (len(carry) == 1 or is_pair) and is_elementwise(step)


def _fused(step: Callable[[Any, Array, Index], Any], init: Any, taps: Taps) -> Any:
    """The last carry, from runs of taps.

    A fused loop has one result. So a pair, such as a weighted sum and its weights, travels as one
    complex array. Otherwise XLA would store what the two share, for every tap of a run.
    """
    leaves, tree = jax.tree.flatten(init)
    if len(leaves) == 1:
        return taps.fold(step, init, 2 * CHUNK)

    def unpacked(a: Array) -> Any:
        return jax.tree.unflatten(tree, [a.real, a.imag])

    def packed(a: Array, pixels: Array, i: Index) -> Array:
        return lax.complex(*jax.tree.leaves(step(unpacked(a), pixels, i)))

    return unpacked(in_one_piece(lambda: taps.fold(packed, lax.complex(*leaves), 2 * CHUNK)))
