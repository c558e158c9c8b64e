"""Which implementation XLA picks for a convolution on a CPU, and the work that each does."""

from jaxconv._arrays.kernels import mirrored_weights, moved_weights
from jaxconv._arrays.loops import VECTOR
from jaxconv._arrays.schedule import Counts, Schedule
from jaxconv._spec import MIB, Op, Task, ceil_div, dtypes


def has_fast_form(p: Task) -> bool:
    """Whether XLA calls a library, keeps the memory bound, and leaves a sharded batch sharded."""
    g = p.geometry
    gathers_batch = min(p.target.devices, p.groups, max(p.group_channels, p.group_features)) > 1
    one_gemm = g.taps == p.groups == 1  # As in "reshape", or else slower.
    if g.rank > 3 or gathers_batch or one_gemm or p.target.lanes > 1:
        return False
    usual = p.groups == 1 and g.rank < 3 and p.accumulator == dtypes.FLOAT32
    if p.op is Op.KERNEL_GRAD:
        dense = max(g.stride + g.dilation[1:]) == 1
        # In 2-D it wins only on narrow layers, where a gather costs as much as the GEMM.
        narrow = g.rank == 1 or all(16 <= n <= 32 for n in (p.channels, p.features))
        return usual and dense and narrow and g.taps <= g.pixels
    if p.op is Op.INPUT_GRAD and not g.unit_stride:
        # XLA allocates all the columns at once, outside the memory that the program declares.
        small = 4 * p.elements("columns") <= 24 * MIB
        return usual and small and max(g.dilation) == 1 and g.taps <= g.windows
    p = p.mirrored() if p.op is Op.INPUT_GRAD else p
    if g.taps > p.geometry.pixels:  # XLA exchanges the operands, and falls back on a plain loop.
        return False
    return p.accumulator == dtypes.FLOAT32 or (
        p.accumulator.name == "float64" and p.groups == 1 and _takes_ynn(p)
    )


def _takes_ynn(p: Task) -> bool:
    """Whether XLA hands this forward pass to the YNNPACK library instead of Eigen."""
    shrinks = all(max(a.out, a.kernel) <= a.size for a in p.geometry.axes)
    return p.geometry.rank == 2 and max(p.channels, p.features) > 16 and shrinks


def copied_weights(p: Task) -> int:
    """How many weights are copied into the one form of kernel that XLA reads fast."""
    return mirrored_weights(p) if p.op is Op.INPUT_GRAD else moved_weights(p)


def counts(p: Task, _: Schedule) -> Counts:
    """Each implementation multiplies windows by a kernel, at prices of its own."""
    g = p.geometry
    if p.op is Op.KERNEL_GRAD:  # The batch takes the place of the channels, and `dy` of the kernel.
        sizes = g.taps * p.channels, g.windows, p.known_batch
        return _of_library("xla_kernel_grad", p, *sizes)
    if p.op is Op.INPUT_GRAD and not g.unit_stride:  # It multiplies the holes of the stride too.
        return {
            "mirrored_weight": mirrored_weights(p),
            "xla_strided_product": p.windows * p.elements("kernel"),
            "xla_strided_element": p.elements("columns"),
            "xla_strided_tap": p.known_batch * g.pixels * g.taps,
        }
    counts: Counts = {"mirrored_weight": copied_weights(p)}
    p = p.mirrored() if p.op is Op.INPUT_GRAD else p
    g, sizes = p.geometry, (p.windows, g.taps, p.group_channels)
    if not _takes_ynn(p):
        library = "eigen_3d" if g.rank > 2 else "eigen_grouped" if p.groups > 1 else "eigen"
        taps = p.windows * p.groups * g.taps
        counts["eigen_2d_tap"] = taps * (g.rank > 1)
        counts["eigen_dilated_tap"] = taps * (max(g.dilation) > 1)
        return _of_library(library, p, *sizes) | counts
    # YNNPACK takes 16 features at a time. For each row, it copies all that the windows span.
    library = "ynn_grouped" if p.groups > 1 else "ynn"
    if p.groups == g.dilation[1] == 1:  # The taps of a row are then one run of memory.
        sizes = p.windows, g.kernel[0], g.kernel[1] * p.channels
    weights = g.taps * p.channels * 16 * ceil_div(p.group_features, 16)
    counts[f"{library}_product"] = p.windows * weights
    counts["ynn_spanned_element"] = p.windows // g.out[1] * g.span[0] * g.padded[1] * p.channels
    return _of_library(library, p, *sizes) | counts


def _of_library(name: str, p: Task, windows: int, taps: int, channels: int) -> Counts:
    windows *= p.groups
    return {
        f"{name}_window": windows,
        f"{name}_element": windows * taps * channels,
        f"{name}_leftover": windows * taps * (channels % VECTOR),
        f"{name}_product": windows * taps * channels * p.group_features,
        f"{name}_input": p.elements("x"),
        f"{name}_output": p.elements("y"),
        f"{name}_weight": p.elements("kernel"),
    }
