"""The kernel gradient, for which XLA has no call, as a sum over blocks of windows.

There are two forms. One gathers a block's columns, and multiplies them by `dy`. The other copies
only the pixels under the block, and slides `dy` over them as a kernel.

Groups run in turn, one slab of channels at a time. A slab joins enough small groups to fill a
vector. Its products across groups are dropped, so a NaN stays in its group.
"""

import math
import operator
from collections.abc import Callable, Iterator

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays import onednn
from jaxconv._arrays.blocks import Block, Blocks
from jaxconv._arrays.gather import copies_runs, gather_windows, take_pixels, window_reader
from jaxconv._arrays.loops import Index, materialize, plus, times
from jaxconv._arrays.schedule import (
    Counts,
    Schedule,
    fit,
    gemm_shape,
    padded_bytes,
    positions_in,
    workspace,
)
from jaxconv._arrays.workarounds import as_bits_if_needed, from_bits
from jaxconv._lowerings.onednn.forward import LANES, is_depthwise
from jaxconv._spec import Axis, Geometry, Shape, Task, ceil_div, dtypes


def compute(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    if _is_one_product(p):
        return onednn.matmul(x.reshape(-1, p.channels), dy.reshape(-1, p.features), transposed=True)
    s, padded = _slab(p), _takes_padding(p, blocks)
    count, shape = p.groups // s.groups, (_depth(s), s.features)
    read_x, read_dy = _reader(x, p, blocks, None if padded else _x_reader), _reader(dy, p, blocks)

    def part(block: Block, slab: Index) -> Array:
        a, b = read_x(block, slab), read_dy(block, slab).reshape(-1, s.features)
        if not _slides(s):
            return onednn.matmul(a.reshape(len(b), -1), b, transposed=True)
        axes = zip(p.geometry.axes, block.size[1:])
        under = [a if padded else Axis(a.footprint(n), a.kernel, a.stride) for a, n in axes]
        return _by_sliding(a, b, block.size[0], under, s).reshape(shape)

    def of_slab(slab: Index) -> Array:
        if blocks.count == 1:
            return part(blocks.block(0), slab)
        total = jnp.zeros(shape, dtypes.FLOAT32)
        for piece, corner in _without_overlap(blocks):

            def step(block: Block, total: Array, corner: Shape = corner) -> Array:
                start = list(map(plus, block.start, corner))
                return total + part(Block(start, block.size), slab)

            total = piece.fold(step, total)
        return total

    grad = of_slab(0) if count == 1 else lax.map(of_slab, jnp.arange(count, dtype="int32"))
    if p.groups == 1 or _by_channel(p):
        return grad
    grad = grad.reshape(count, -1, s.groups, s.group_channels, s.groups, s.group_features)
    return jnp.diagonal(grad, 0, 2, 4).transpose(1, 2, 0, 4, 3)


def _by_sliding(x: Array, dy: Array, examples: int, under: list[Axis], p: Task) -> Array:
    """A forward call with the block's `dy` as its kernel, whose windows are our taps.

    oneDNN would sum over the channels, which the gradient must keep apart. So `x` goes from
    `(N, H, W, C)` to `(1, N, H, W * C, 1)`, and its taps lie `C` apart on that last spatial axis.
    That needs no transpose, and gives oneDNN long rows of results.
    """
    axes = [Axis(examples, examples)] * (examples > 1) + [a.exchanged() for a in under]
    groups = p.groups if _by_channel(p) else 1
    last, width = axes[-1], p.channels // groups
    g = Geometry((*axes[:-1], last.replace(size=last.size * width, dilation=last.dilation * width)))
    x, dy = x.reshape(1, *g.size, groups), dy.reshape(*g.kernel, 1, p.features)
    return onednn.convolution(x, dy, g=g, groups=groups, dtype=dtypes.FLOAT32)


_Reader = Callable[[Block, Index], Array]


def _reader(
    a: Array, p: Task, blocks: Blocks, make: Callable[[Array, Task], _Reader] | None = None
) -> _Reader:
    """Stores what `make` reads from `a`. By default, that is a block of its pixels."""
    if not make and blocks.count == 1 and _slab(p).groups == p.groups:
        return lambda *_: a.astype(dtypes.FLOAT32)
    copy = (make or _pixel_reader)(as_bits_if_needed(a), p)
    return lambda block, slab: materialize(
        lambda: from_bits(copy(block, slab), a.dtype).astype(dtypes.FLOAT32), p.target
    )


def _with_slabs(a: Array, p: Task) -> Array:
    """`a`, with its slabs as one more spatial axis.

    Each read reshapes anew. XLA would copy an array that enters a loop with an axis of size 1.
    """
    return a.reshape(*a.shape[:-1], p.groups // _slab(p).groups, -1)


def _x_reader(x: Array, p: Task) -> _Reader:
    g, slabs, slides = p.geometry, p.groups // _slab(p).groups, _slides(_slab(p))
    if slabs == 1 and not slides:
        columns = window_reader(x, p)
        return lambda block, _: columns(block)
    taps = g.map(lambda a: a.replace(kernel=1, stride=1)) if slides else g

    def read(block: Block, slab: Index) -> Array:
        if slides:
            start = list(map(times, block.start, (1, *g.stride)))
            block = Block(start, (block.size[0], *g.footprint(block.size[1:])))
        windows = Geometry((*taps.axes, Axis(slabs, 1)))
        return gather_windows(_with_slabs(x, p), windows, _in_slab(block, slab))

    return read


def _pixel_reader(a: Array, p: Task) -> _Reader:
    def read(block: Block, slab: Index) -> Array:
        if block.size[1:] == p.geometry.out:  # Of whole examples, which are larger in `x`.
            block = Block(block.start, (block.size[0], *a.shape[1:-1]))
        return take_pixels(_with_slabs(a, p), _in_slab(block, slab).coordinates(), None)

    return read


def _takes_padding(p: Task, blocks: Blocks) -> bool:
    """Whether oneDNN gets whole examples of `x` as they are. Only its depthwise code pads fast."""
    modest = (0 <= n < min(a.kernel, a.out, 16) for a in p.geometry.axes for n in (a.low, a.high))
    return _by_channel(p) and blocks.size[1:] == p.geometry.out and all(modest)


def _in_slab(block: Block, slab: Index) -> Block:
    return Block([*block.start, slab], (*block.size, 1))


def _without_overlap(blocks: Blocks) -> Iterator[tuple[Blocks, Shape]]:
    """The whole blocks and then any shorter ones, each with the corner at which they start.

    An overlap would be masked by zeros in `dy`, which turn an infinity in `x` into a NaN.
    """
    rests = tuple(map(operator.mod, blocks.grid, blocks.size))
    whole = tuple(map(operator.sub, blocks.grid, rests))
    yield Blocks(whole, blocks.size), (0,) * len(whole)
    if any(rests):  # Only one axis has a rest.
        grid, size = ([r or n for r, n in zip(rests, each)] for each in (whole, blocks.size))
        yield Blocks(tuple(grid), tuple(size)), tuple(n * (r > 0) for n, r in zip(whole, rests))


def _is_one_product(p: Task) -> bool:
    """Whether the image is its own column matrix, so that blocks would only add copies."""
    plain = all(a.plain for a in p.geometry.axes) and p.groups == 1
    small = max(p.elements("x"), p.elements("y")) < onednn.MOST_ELEMENTS
    return plain and small and p.operand_dtype == dtypes.FLOAT32 and not _slides(p)


def _by_channel(p: Task) -> bool:
    """Whether oneDNN's depthwise code takes all the groups at once."""
    g = p.geometry
    return is_depthwise(p) and max(g.stride + g.dilation) == 1 and g.rank < 3


def _slab(p: Task) -> Task:
    """The task of the groups that run together."""
    if _by_channel(p):
        return p
    most = max(LANES // max(p.group_channels, p.group_features), 1)
    n = max(n for n in range(1, most + 1) if p.groups % n == 0)
    return p.replace(groups=n, channels=n * p.group_channels, features=n * p.group_features)


def _depth(slab: Task) -> int:
    return slab.geometry.taps * (1 if _by_channel(slab) else slab.channels)


def _slides(slab: Task) -> bool:
    """Sliding copies less. That pays where few features share each copied column."""
    g = slab.geometry
    if max(g.dilation) == 1 and "matmul" not in slab.target.onednn:
        return True
    dense = max(g.stride + g.dilation) == 1 and min(g.rank, g.taps // g.kernel[-1]) > 1
    narrow = slab.features < 128 and g.kernel[-1] * slab.channels >= 24
    # A call has three spatial axes, so in 3-D it takes one example, which must not be tiny.
    large = g.rank < 3 or g.windows >= 1024
    return _by_channel(slab) or (dense and narrow and large)


def call(p: Task) -> str:
    return "float32" if _slides(_slab(p)) else "matmul"


def schedule(p: Task) -> Schedule:
    s, g = _slab(p), p.geometry
    if _is_one_product(p):
        return Schedule.at_once(p)._replace(gemm=gemm_shape(p, p.windows))
    totals = 4 * _depth(s) * p.features * (2 + (p.groups > 1))
    converted = (p.nbytes("x") + p.nbytes("y")) * (p.operand_dtype.itemsize < 4)
    if not _slides(s):
        position = 4 * max(_depth(s), s.features)
        fitted = fit(p, g.out, position, min(workspace(p, _depth(s) * s.features), 2**30))
        gemm = (p.groups // s.groups, _depth(s), positions_in(fitted.blocks), s.features)
        padded = padded_bytes(p) * copies_runs(p)
        return fitted._replace(gemm=gemm, copies=totals + converted + padded)
    most = min(onednn.MOST_TAPS, 2 * workspace(p) // (4 * p.features))
    if _takes_padding(p, blocks := Blocks.of_at_most(most, (p.batch, *g.out))):
        size = 4 * positions_in(blocks) * p.features
        return Schedule(blocks, size * (blocks.count > 1), copies=totals + converted + size)
    # Each row of results reads a whole block again, so a block should fit in a core's cache.
    cap = min(workspace(p), max(p.target.workspace)) // 2
    limit = cap // (4 * (s.channels * math.prod(g.stride) + max(s.features, LANES)))
    limit = min(limit, onednn.MOST_TAPS, g.windows if g.rank == 3 else limit)
    while True:
        blocks = Blocks.of_at_most(limit, (p.batch, *g.out))
        size = 4 * blocks.size[0] * math.prod(g.footprint(blocks.size[1:])) * s.channels
        if size <= 2 * cap or limit <= 1:
            return Schedule(blocks, size, copies=totals + converted)
        limit //= 2


def counts(p: Task, schedule: Schedule) -> Counts:
    s, g = _slab(p), p.geometry
    slabs = p.groups // s.groups
    calls, features = slabs * schedule.blocks.count, LANES * ceil_div(s.features, LANES)
    products = slabs * p.windows * _depth(s) * features
    results = {"onednn_block": calls, "onednn_block_result": calls * _depth(s) * features}
    if not _slides(s):
        taps = g.kernel[-1] if slabs == 1 and copies_runs(p) else 1
        gathered = slabs * p.windows * (not _is_one_product(p))
        return results | {
            "onednn_gemm_product": products,
            "onednn_gemm_column_element": slabs * p.windows * _depth(s),
            "onednn_gemm_dy_element": slabs * p.windows * features,
            "onednn_gathered_row": gathered * (g.taps // taps + (calls > 1)),
            "onednn_gathered_element": gathered * (_depth(s) + s.features * (calls > 1)),
            "padded_element": (taps > 1) * padded_bytes(p) // p.operand_dtype.itemsize,
        }
    name = "channelwise_sliding" if _by_channel(p) else "sliding"
    return results | {
        f"onednn_{name}_product": products,
        f"onednn_{name}_window": slabs * p.windows * g.taps // g.kernel[-1],
        f"onednn_{name}_element": calls * schedule.workspace // 4 + slabs * p.windows * features,
    }
