"""The three passes by the FFT, whose time hardly grows with the number of taps.

The input is cut into overlapping frames, each of which gives one tile of the result. Let `F` be the
Fourier transform of a frame, and `F*(a) = conj(F(conj(a)))` the transform of `a` reversed. Then
`F^-1(F(x) F*(w))` is a circular cross-correlation. Its first positions have not wrapped round, and
are the tile. A dilation puts zeros between the taps, and a stride drops results.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import kernels
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import gather_windows
from jaxconv._arrays.loops import interleave, materialize, read, sum_terms, write
from jaxconv._arrays.schedule import Counts, Schedule, fit, positions_in, workspace
from jaxconv._arrays.workarounds import fft_gathers_batch
from jaxconv._lowerings.fft.frames import Frames, cheapest_frames
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec import dtypes
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import Op, Problem, Task
from jaxconv._spec.sizes import Shape, is_symbolic

_FEW = 4  # Up to this many terms, a fused sum is faster than one small GEMM for each frequency.


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    """y = F^-1(F(frames(x)) @ F*(W))"""
    f, rank, features = cheapest_frames(p), p.geometry.rank, kernel.shape[-1]
    planes = jnp.moveaxis(kernel, (-2, -1), (0, 1)).astype(p.accumulator)
    weights = _reversed_spectra(_spread(planes, f, [a.axis.dilation for a in f.axes]), f)
    weights = weights.reshape(len(weights), p.groups, features // p.groups, -1).swapaxes(0, 1)
    times_weights = _multiplier(weights)

    def compute(block: Block) -> Array:
        spectra = times_weights(_input_spectra(x, f, block, p))
        tiles = _every(_inverse(spectra, f, p), f.tile, [a.axis.stride for a in f.axes])
        tiles = tiles.reshape(*block.size, features, *f.tile)
        order = interleave(range(rank + 1), range(rank + 2, 2 * rank + 2))
        return tiles.transpose(*order, rank + 1).astype(p.dtype)

    return _join(compute, blocks, f, features, p)


def input_grad(dy: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    """dx = F^-1(F(frames(dy with holes)) @ F*(W reversed).T)"""
    return forward(dy, kernels.mirrored(kernel, p), p, blocks)


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    """dW = F^-1(F(frames(x)).T @ F*(tiles(dy) with holes))"""
    f = cheapest_frames(p)
    strides = [a.axis.stride for a in f.axes]

    def part(block: Block) -> Array:
        tiles = _spread(_planes(dy, f.outputs, block, p, once=True), f, strides)
        right = _reversed_spectra(tiles, f)
        right = right.reshape(right.shape[0], p.groups, p.group_features, -1).swapaxes(0, 1)
        return _multiplier(right)(_input_spectra(x, f, block, p).swapaxes(0, 2))

    like = jax.eval_shape(lambda: part(blocks.block(0)))
    total = _inverse(blocks.sum(part, like.shape, like.dtype), f, p)
    taps = _every(total, p.geometry.kernel, [a.axis.dilation for a in f.axes])
    return taps.reshape(-1, p.geometry.taps).T


def _planes(a: Array, windows: Geometry, block: Block, p: Task, once: bool = False) -> Array:
    """A block of windows as `(windows, channels, *window)`, since XLA transforms the last axes."""

    def gather() -> Array:
        columns = gather_windows(a, windows, block).astype(p.accumulator)
        return block.zero_repeats(columns) if once else columns

    columns = materialize(gather, p.target).reshape(-1, *windows.kernel, a.shape[-1])
    return jnp.moveaxis(columns, -1, 1)


def _input_spectra(x: Array, f: Frames, block: Block, p: Task) -> Array:
    """`F` of a block of frames, as `(frames, groups, channels, frequencies)`."""
    steps, shifts = zip(*((a.axis.inflation, a.shift) for a in f.axes))
    spectra = _spectra(_spread(_planes(x, f.inputs, block, p), f, steps, shifts), f)
    return spectra.reshape(spectra.shape[0], p.groups, x.shape[-1] // p.groups, -1)


def _spread(a: Array, f: Frames, steps: Sequence[int], shifts: Sequence[int] = ()) -> Array:
    """Frames of zeros, with the values of `a` at `shift + i * step`."""
    axes = zip(a.shape[2:], f.lengths, steps, shifts or [0] * len(steps))
    amounts = [(low, length - low - (n - 1) * s - 1, s - 1) for n, length, s, low in axes]
    return lax.pad(a, jnp.zeros((), a.dtype), [(0, 0, 0)] * 2 + amounts)


def _every(frames: Array, counts: Shape, steps: Sequence[int]) -> Array:
    return frames[:, *(slice(0, (n - 1) * s + 1, s) for n, s in zip(counts, steps))]


def _transformed(f: Frames) -> Shape:
    return tuple(n for n in f.lengths if n > 1) or (1,)


def _spectra(frames: Array, f: Frames) -> Array:
    """`F` of all but the first two axes. XLA transforms at most three at once."""
    a = frames.reshape(*frames.shape[:2], *_transformed(f))
    axes = range(2, a.ndim)
    a = (jnp.fft.fftn if jnp.iscomplexobj(a) else jnp.fft.rfftn)(a, axes=axes[-3:])
    for axis in axes[:-3]:
        a = jnp.fft.fft(a, axis=axis)
    return a


def _reversed_spectra(frames: Array, f: Frames) -> Array:
    return _spectra(frames.conj(), f).conj()


def _inverse(spectra: Array, f: Frames, p: Task) -> Array:
    """From `(..., frequencies)` to `(frames, *f.lengths)`."""
    *lengths, last = _transformed(f)
    real = dtypes.kind(p.accumulator) != dtypes.COMPLEX
    a = spectra.reshape(-1, *lengths, last // 2 + 1 if real else last)
    axes = range(1, a.ndim)
    for axis in axes[:-3]:
        a = jnp.fft.ifft(a, axis=axis)
    a = (jnp.fft.irfftn if real else jnp.fft.ifftn)(a, (*lengths, last)[-3:], axes[-3:])
    return a.reshape(-1, *f.lengths)


def _multiplier(right: Array) -> Callable[[Array], Array]:
    """The function that takes `left` to `einsum("mgkf,gknf->mgnf", left, right)`."""
    _, terms, width, _ = right.shape
    if not is_symbolic(terms) and min(terms, width) <= _FEW:
        return lambda left: sum_terms(
            terms,
            lambda k: (
                read(left, [0, 0, k], (*left.shape[:2], 1))
                * read(right, [0, k], (len(right), 1)).swapaxes(0, 1)
            ),
        )
    right = right.transpose(0, 3, 1, 2)
    return lambda left: jnp.einsum("mgkf,gfkn->mgnf", left, right, precision="highest")


def _join(
    tiles: Callable[[Block], Array], blocks: Blocks, f: Frames, features: int, p: Task
) -> Array:
    """The result from its tiles, of which the last on each axis may stick out."""

    def extent(size: Shape) -> Shape:
        return (size[0], *(n * tile for n, tile in zip(size[1:], f.tile)))

    def add(block: Block, result: Array) -> Array:
        box = tiles(block).reshape(*extent(block.size), features)
        return write(result, extent(tuple(block.start)), box)

    result = blocks.fold(add, jnp.zeros((*extent(blocks.grid), features), p.dtype))
    return result[:, *(slice(a.axis.out) for a in f.axes)]


def _schedule(p: Task) -> Schedule:
    f, size = cheapest_frames(p), p.accumulator.itemsize
    frame, filters = f.points * size, p.group_channels * p.features
    cap = workspace(p, f.points * filters)
    fitted = fit(p, f.counts, 2 * frame * max(p.channels, p.features), cap)
    # The kernel is copied three times: padded, transformed and transposed. A lone frame that
    # exceeds the cap has such copies too.
    copies = 3 * frame * filters + 2 * max(fitted.workspace - cap, 0)
    if p.op is not Op.KERNEL_GRAD and any(a.axis.out % a.tile for a in f.axes):
        copies += p.nbytes(p.result_role)
    sizes = (positions_in(fitted.blocks), p.group_channels, p.group_features)
    order = {Op.FORWARD: (0, 1, 2), Op.INPUT_GRAD: (0, 2, 1), Op.KERNEL_GRAD: (1, 0, 2)}[p.op]
    gemm = (p.groups * f.points, *(sizes[i] for i in order))
    return fitted.replace(gemm=gemm, copies=copies)


def _counts(p: Task, schedule: Schedule) -> Counts:
    f, frames = cheapest_frames(p), schedule.blocks.count * positions_in(schedule.blocks)
    filters = p.group_channels * p.features
    return {
        "fft_point": f.points * frames * (p.channels + p.features),
        "fft_axis_point": f.points * frames * (p.channels + p.features) * (p.geometry.rank - 1),
        "fft_filter_point": f.points * filters,
        "fft_product": f.points * frames * filters,
        "fft_call": 1,
    }


def _worth_trying(p: Task) -> bool:
    many_taps = p.geometry.taps >= 64
    return (
        many_taps and dtypes.is_default_precision(p.precision) and not fft_gathers_batch(p.target)
    )


def _obstacle(p: Problem) -> str | None:
    if dtypes.kind(p.operand_dtype) < dtypes.FLOAT:
        return f"its transforms round, so it cannot be exact in {p.operand_dtype}"
    return None


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.INPUT_GRAD: input_grad, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    _counts,
    "its time hardly grows with the number of taps",
    _worth_trying,
    _obstacle,
    exact=False,
    slices_channels=True,
)
