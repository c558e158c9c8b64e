"""The passes by the FFT, whose time hardly grows with the number of taps.

The input is cut into overlapping frames, each of which gives one tile of the result. Let `F` be the
Fourier transform of a frame, and `F*(a) = conj(F(conj(a)))` the transform of `a` reversed. Then
`F^-1(F(x) F*(w))` is a circular cross-correlation. Its first positions have not wrapped round, and
are the tile. A dilation puts zeros between the taps, and a stride drops results.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import cells
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import gather_windows
from jaxconv._arrays.loops import materialize, read, sum_terms
from jaxconv._arrays.schedule import Counts, Schedule, fit, positions_in, workspace
from jaxconv._arrays.workarounds import fft_gathers_batch
from jaxconv._lowerings.fft.frames import Frames, cheapest_frames
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec import Geometry, Op, Shape, Task, dtypes, is_symbolic

_FEW = 4  # Up to this many terms, a fused sum is faster than one small GEMM for each frequency.


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    """y = F^-1(F(frames(x)) @ F*(W))"""
    f = cheapest_frames(p)
    planes = jnp.moveaxis(kernel, (-2, -1), (0, 1)).astype(p.accumulator)
    weights = _spectra(_spread(planes, f, [a.axis.dilation for a in f.axes]), f, reverse=True)
    weights = weights.reshape(len(weights), p.groups, p.group_features, -1).swapaxes(0, 1)
    times_weights = _multiplier(weights)

    def tiles(block: Block) -> Array:
        spectra = times_weights(_input_spectra(x, f, block, p))
        found = _every(_inverse(spectra, f, p), f.tile, [a.axis.stride for a in f.axes])
        return jnp.moveaxis(found.reshape(-1, p.features, *f.tile), 1, -1)

    return cells.col2im(tiles, blocks, p.replace(geometry=f.outputs, channels=p.features))


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    """dW = F^-1(F(frames(x)).T @ F*(tiles(dy) with holes))"""
    f = cheapest_frames(p)
    strides = [a.axis.stride for a in f.axes]

    def part(block: Block) -> Array:
        tiles = _spread(_planes(dy, f.outputs, block, p, once=True), f, strides)
        right = _spectra(tiles, f, reverse=True)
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


def _spectra(frames: Array, f: Frames, reverse: bool = False) -> Array:
    """`F`, or if `reverse` then `F*`, of all but the first two axes."""
    a = frames.reshape(*frames.shape[:2], *_transformed(f))
    fft = jnp.fft.fftn if jnp.iscomplexobj(a) else jnp.fft.rfftn
    return fft(a.conj(), axes=range(2, a.ndim)).conj() if reverse else fft(a, axes=range(2, a.ndim))


def _inverse(spectra: Array, f: Frames, p: Task) -> Array:
    """From `(..., frequencies)` to `(frames, *f.lengths)`."""
    *lengths, last = _transformed(f)
    real = dtypes.kind(p.accumulator) != dtypes.COMPLEX
    a = spectra.reshape(-1, *lengths, last // 2 + 1 if real else last)
    a = (jnp.fft.irfftn if real else jnp.fft.ifftn)(a, (*lengths, last), range(1, a.ndim))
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
    rows, depth = positions_in(fitted.blocks), p.group_channels
    sizes = (depth, rows) if p.op is Op.KERNEL_GRAD else (rows, depth)
    gemm = (p.groups * f.points, *sizes, p.group_features)
    return fitted._replace(gemm=gemm, copies=copies)


def _counts(p: Task, schedule: Schedule) -> Counts:
    f, frames = cheapest_frames(p), schedule.blocks.count * positions_in(schedule.blocks)
    filters = p.group_channels * p.features
    return {
        "fft_point": f.points * frames * (p.channels + p.features),
        "fft_axis_point": f.points * frames * (p.channels + p.features) * (p.geometry.rank - 1),
        "fft_filter_point": f.points * filters,
        "fft_product": f.points * frames * filters,
    }


def _worth_trying(p: Task) -> bool:
    many_taps = p.geometry.taps >= 64
    return (
        many_taps and dtypes.is_default_precision(p.precision) and not fft_gathers_batch(p.target)
    )


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    _counts,
    "its time hardly grows with the number of taps",
    _worth_trying,
    available=lambda p: p.op is Op.FORWARD or not p.geometry.inflated,
    exact=False,
    slices_channels=True,
)
