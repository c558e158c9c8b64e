"""Small groups (ResNeXt, image filters): each channel is broadcast over its group and added.

For GEMMs this narrow, copying the columns would be most of the time. So shifted slices are read in
place.
"""

from jax import Array, lax

from jaxconv._arrays import gemm, partial_sums
from jaxconv._arrays.blocks import Blocks
from jaxconv._arrays.loops import CHUNK, UNROLL, VECTOR, Index, read, unravel, unrolled
from jaxconv._arrays.schedule import Counts, Schedule, padded_bytes, running_total_bytes
from jaxconv._arrays.walk import Taps, row_length, walk
from jaxconv._arrays.workarounds import as_bits, from_bits
from jaxconv._lowerings.interface import Lowering
from jaxconv._spec import Op, Problem, Task

_WIDEST = 8


def forward(x: Array, kernel: Array, p: Task, blocks: Blocks) -> Array:
    weights = _by_group(kernel.reshape(-1, p.features), p).astype(p.accumulator)

    def total(taps: Taps) -> Array:
        def term(number: Index) -> Array:
            tap, channel = unravel(number, (taps.length, p.group_channels))
            pixels = _by_group(taps.read(tap), p)
            pixels = read(pixels, [*[0] * (pixels.ndim - 1), channel], (*pixels.shape[:-1], 1))
            weight = lax.broadcast_to_rank(read(weights, [number], (1,)), pixels.ndim)
            return from_bits(pixels, x.dtype).astype(p.accumulator) * weight

        return Taps(term, len(weights)).reduce(unroll=_unroll(p)).astype(p.dtype)

    return walk(total, p.geometry, p.target, as_bits(x), may_gather=False)


def kernel_grad(x: Array, dy: Array, p: Task, blocks: Blocks) -> Array:
    def multiply(columns: Array, rows: Array) -> Array:
        return _by_group(columns, p)[..., None] * _by_group(rows, p)[..., None, :]

    total = partial_sums.kernel_grad(x, dy, multiply, p, blocks)
    return total.reshape(-1, p.groups, p.group_channels, p.group_features).swapaxes(1, 2)


def _unroll(p: Task) -> int:
    """With few features, a longer sum is slower than a loop. With two, it is not vectorised."""
    return UNROLL if p.features >= VECTOR else CHUNK * (3 if p.features == 1 else 2)


def _by_group(a: Array, p: Problem) -> Array:
    return a.reshape(*a.shape[:-1], p.groups, -1)


def _schedule(p: Task) -> Schedule:
    if p.op is Op.KERNEL_GRAD:
        return partial_sums.schedule(p)
    total = running_total_bytes(p, p.geometry.taps * p.group_channels > _unroll(p))
    row = row_length(p.geometry, p.batch, p.target)
    cropped = p.nbytes("y") * (p.geometry.windows % (row or 1) > 0)
    copies = (padded_bytes(p) or p.nbytes("x")) + max(total, cropped)
    return Schedule.at_once(p, copies, unrolled(p.geometry.taps * p.group_channels, _unroll(p)))


def _counts(p: Task, schedule: Schedule) -> Counts:
    g = p.geometry
    terms = p.windows * g.taps * p.group_channels
    products = terms * p.features
    # LLVM cannot vectorise small groups unless together they fill whole vectors.
    small = p.group_features <= 4 and p.group_channels * p.group_features > 1
    ragged = small and 1 < p.groups < 16 and p.groups not in (4, 8)
    ragged |= p.features == p.groups in (2, 3) and g.stride[-1] > 1  # Nor a few strided channels.
    if p.op is Op.KERNEL_GRAD:
        kind = "ragged" if ragged or p.group_features not in (1, 4, 8) else "aligned"
        return {
            "grouped_kernel_grad_row": terms,
            f"grouped_kernel_grad_{kind}_product": products,
            "partial_sum_byte": schedule.workspace,
        }
    scattered = g.stride[-1] > 1 or (p.groups == 1 and p.channels > 1)
    return {
        "grouped_product": products,
        "grouped_row_product": products / g.out[-1],
        "grouped_ragged_product": products * ragged,
        "grouped_scattered_pixel": terms * p.groups * scattered,
        "grouped_padded_element": p.known_batch * g.reach * p.channels,
    }


def _worth_trying(p: Task) -> bool:
    """It serves a CPU's vector registers. With one group, a GEMM wins the kernel gradient."""
    return p.target.is_cpu and gemm.can_win(p) and (p.groups > 1 or p.op is not Op.KERNEL_GRAD)


def _obstacle(p: Problem) -> str | None:
    if max(p.group_channels, p.group_features) > _WIDEST:
        return (
            f"it takes at most {_WIDEST} channels per group, but each group maps "
            f"{p.group_channels} to {p.group_features}"
        )
    return None


LOWERING = Lowering(
    {Op.FORWARD: forward, Op.KERNEL_GRAD: kernel_grad},
    _schedule,
    _counts,
    "so few channels make a poor GEMM",
    _worth_trying,
    _obstacle,
)
