"""The rules for a CPU."""

from jaxconv._arrays import planes
from jaxconv._planner import common_rules, cpu_costs
from jaxconv._planner.plan import Plan
from jaxconv._planner.rule import Rule, Table
from jaxconv._spec import dtypes
from jaxconv._spec.problem import Op, Task
from jaxconv._spec.sizes import MIB


def _rows_are_read(p: Task) -> bool:
    """Planes are unfolded whole, which is waste where a stride skips most rows."""
    g = p.geometry
    return p.taps_first and planes.held(g, g.out) <= 2 * max(g.pixels, g.windows * g.taps)


def _wide_depthwise(p: Task) -> bool:
    return p.group_channels == p.group_features == 1 and p.groups >= 16


def _wide_pointwise(p: Task) -> bool:
    g = p.geometry
    return g.rank == 2 and g.taps == p.groups == 1 and min(p.channels, p.features) >= 16


def _small_window(p: Task) -> bool:
    return p.geometry.windows == p.groups == 1 and p.known_batch * p.elements("kernel") <= 2**18


def _lone_window(p: Task) -> bool:
    return p.op is Op.FORWARD and p.geometry.windows == p.groups == p.known_batch == 1


def _onto_few_channels(p: Task) -> bool:
    if p.target.devices > 1 and (p.groups > 1 or p.op is Op.FORWARD):
        return False  # It would gather features that are split over the devices.
    return (p.group_channels if p.op is Op.INPUT_GRAD else p.group_features) <= 24


def _xla_gathers(p: Task) -> bool:
    """XLA all-gathers the batch for groups of several channels."""
    return min(p.target.devices, p.groups, max(p.group_channels, p.group_features)) > 1


def _xla_is_safe(p: Task) -> bool:
    """Whether it has an optimised form for the task, within the memory bound and on every shard."""
    g = p.geometry
    if g.rank > 3 or _xla_gathers(p) or p.target.lanes > 1:
        return False
    if p.op is Op.KERNEL_GRAD:
        usual = (
            p.groups == 1
            and g.rank < 3
            and 1 < g.taps <= g.pixels
            and max(g.stride + g.dilation[1:]) == 1
        )
        return usual and (g.rank == 1 or p.channels >= 8) and p.accumulator == dtypes.FLOAT32
    if p.op is Op.INPUT_GRAD and not g.unit_stride:
        # It allocates all the columns at once, outside the memory that the program declares.
        return p.accumulator == dtypes.FLOAT32 and 4 * p.elements("columns") <= 24 * MIB
    p = p.mirrored() if p.op is Op.INPUT_GRAD else p
    if g.taps > p.geometry.pixels:  # It exchanges the operands, and falls back on a plain loop.
        return False
    return p.accumulator == dtypes.FLOAT32 or (
        p.accumulator.name == "float64" and p.groups == 1 and cpu_costs.takes_ynn(p)
    )


def _favouring_xla(plan: Plan) -> float:
    """It is level with lax on any CPU, so another lowering must promise clearly more.

    That counts most in the forward pass, which also runs alone. What differs between CPUs is the
    cost of everything but the products, so that is what is discounted.
    """
    p, estimate = plan.task, cpu_costs.convolution(plan)
    share = 0.47 if p.op is Op.FORWARD else 0.75 if p.geometry.unit_stride else 1.1
    products = min(cpu_costs.products(plan), estimate)
    return products + share * (estimate - products)


def _worth_timing(name: str, p: Task) -> bool:
    if name == "xla":
        return _xla_is_safe(p) and not _wide_depthwise(p)
    if name == "polyphase":
        return p.op is Op.INPUT_GRAD and not p.geometry.unit_stride and p.group_channels > 1
    if name == "winograd":
        return common_rules.winograd_is_accurate(p)
    if name == "fft":
        return common_rules.fft_suits(p)
    if name in ("depthwise", "grouped"):
        return p.groups > 1 or (name == "grouped" and p.op is not Op.KERNEL_GRAD)
    return not _wide_depthwise(p) and (name != "planar" or _onto_few_channels(p))


TABLE = Table(
    [
        Rule("planar", "channels-first columns are rows of positions", _rows_are_read),
        common_rules.PATCHES,
        common_rules.HOLES,
        common_rules.SPLIT_IMAGES,
        Rule(
            "depthwise",
            "one channel per group leaves no GEMM",
            lambda p: _wide_depthwise(p) and (p.exact or not common_rules.fft_suits(p)),
        ),
        Rule("reshape", "a 1x1 layer is one GEMM", _wide_pointwise),
        Rule("reshape", "one small window is one GEMM, with no call to a library", _small_window),
        Rule("reshape", "a matrix times a vector needs no packed copy of the kernel", _lone_window),
        Rule(
            "depthwise",
            "one channel per group makes a poor GEMM",
            estimate=cpu_costs.loop_over_taps,
        ),
        Rule(
            "grouped",
            "so few channels make a poor GEMM",
            lambda p: p.groups > 1 or p.op is not Op.KERNEL_GRAD,
            cpu_costs.loop_over_channels,
        ),
        Rule("reshape", "disjoint windows need no gather", estimate=cpu_costs.cells_and_gemm),
        Rule(
            "winograd",
            "it saves more products than its transforms cost",
            common_rules.winograd_is_accurate,
            cpu_costs.tiles_and_gemm,
        ),
        Rule(
            "fft",
            "its time hardly grows with the number of taps",
            common_rules.fft_suits,
            cpu_costs.transforms,
        ),
        Rule(
            "planar",
            "rows of positions are longer than rows of channels",
            _onto_few_channels,
            cpu_costs.planes_and_gemm,
        ),
        Rule("xla", "nothing else should be clearly faster", _xla_is_safe, _favouring_xla),
        Rule("im2col", "the GEMM pays for the gather", estimate=cpu_costs.gather_and_gemm),
    ],
    _worth_timing,
)
