"""Estimates of a plan's nanoseconds on a CPU, from counts of what it multiplies and copies.

The prices are fitted to timings: see "The planner" in `docs/architecture.md`. Only their ratios
matter. A typical estimate is off by a third.
"""

import math
from typing import NamedTuple

from jaxconv._arrays.gather import copies_runs
from jaxconv._arrays.loops import UNROLL
from jaxconv._arrays.overlap_add import terms_per_pixel
from jaxconv._arrays.schedule import positions_in
from jaxconv._planner.plan import Plan
from jaxconv._planner.rewrites import Mirror, SliceChannels
from jaxconv._spec.problem import ROLES, Op, Task
from jaxconv._spec.sizes import ceil_div, known

_VECTOR = 8  # What is left of a row after whole vectors is copied one element at a time.
_CALL = 150_000
_PRODUCT = 0.018  # in a GEMM


def products(plan: Plan) -> float:
    """What the multiplications alone would take in a GEMM."""
    p = plan.innermost
    return plan.repeats * _PRODUCT * _windows(p) * p.elements("kernel")


def gather_and_gemm(plan: Plan) -> float:
    p, g = plan.innermost, plan.innermost.geometry
    if p.op is Op.INPUT_GRAD:
        examples, *windows = map(known, plan.schedule.blocks.size)
        pixels = examples * math.prod(map(min, g.footprint(tuple(windows)), g.size))
        terms = plan.schedule.blocks.count * pixels * math.prod(terms_per_pixel(g, tuple(windows)))
        return _with_gemms(plan, terms * (2.5 + 0.55 * (p.channels + p.channels % _VECTOR)))
    taps, padded = (g.kernel[-1], g.reach > g.pixels) if copies_runs(p) else (1, False)
    rows = _windows(p) * g.taps / taps
    copying = rows * (1.2 + 0.3 * (taps * p.channels % _VECTOR))
    return _with_gemms(plan, copying + 2.2 * padded * p.known_batch * g.reach * p.channels)


def cells_and_gemm(plan: Plan) -> float:
    p, g = plan.innermost, plan.innermost.geometry
    reordered = g.taps > 1 or not g.unit_stride
    return _with_gemms(plan, 1.1 * reordered * _windows(p) * g.taps * p.channels)


def planes_and_gemm(plan: Plan) -> float:
    p = plan.innermost
    columns = _windows(p) * p.geometry.taps * p.channels
    return _with_gemms(plan, columns * (1.1 + 7 / plan.schedule.blocks.size[-1]) + 2 * _result(p))


def tiles_and_gemm(plan: Plan) -> float:
    count, rows, depth, width = plan.schedule.gemm or ()
    transformed = plan.schedule.blocks.count * count * depth * (0.7 * rows + 1.7 * width)
    return _with_gemms(plan, transformed + 2 * _result(plan.innermost))


def transforms(plan: Plan) -> float:
    """The FFT of each frame and filter, and the products of their spectra."""
    p, blocks = plan.innermost, plan.schedule.blocks
    count, rows, depth, width = plan.schedule.gemm or ()
    frames, points = blocks.count * positions_in(blocks), count // p.groups
    planes = frames * (p.channels + p.features) + 2 * p.group_channels * p.features
    transforming = planes * points * (4 + 2 * p.geometry.rank)
    return _total(plan, _CALL + transforming + 0.4 * blocks.count * count * rows * depth * width)


def loop_over_taps(plan: Plan) -> float:
    """One fused loop that is vectorised over the features."""
    p, g = plan.innermost, plan.innermost.geometry
    row = 0.14 * p.features + p.features % _VECTOR + 1
    repeated = p.elements("x") * p.group_features * (p.group_features > 1)
    if p.op is Op.KERNEL_GRAD:
        work = _windows(p) * g.taps * (1.2 * row + 2) + 0.3 * repeated + 1.1 * p.elements("y")
        return _total(plan, work + 0.4 * plan.schedule.workspace)
    if p.op is Op.FORWARD:
        return _total(plan, _windows(p) * g.taps * row + 0.7 * repeated)
    terms = p.known_batch * g.pixels * math.prod(terms_per_pixel(g, g.out))
    return _total(plan, terms * (row + 3 * (not g.unit_stride)) + 0.7 * repeated)


def loop_over_channels(plan: Plan) -> float:
    """One fused loop that broadcasts each channel over its group's features."""
    p, g = plan.innermost, plan.innermost.geometry
    terms, padded = _windows(p) * g.taps * p.group_channels, p.known_batch * g.reach * p.channels
    if p.op is Op.KERNEL_GRAD:
        product = 0.13 if p.group_features.bit_count() == 1 else 0.35
        work = terms * (11 + product * p.features) + 0.5 * padded + 46 * _result(p)
        return _total(plan, work + 0.4 * plan.schedule.workspace)
    loops = g.taps * p.group_channels > UNROLL
    product = 0.1 * (p.groups > 1) + 0.06 * loops + 0.55 / g.out[-1]
    product += 2.5 * (loops and _windows(p) == g.out[-1])  # A lone row is not vectorised.
    # Nor are few groups of several features, unless they fill half a vector or a whole one.
    product += 1.1 * (p.group_features > 1 and 1 < p.groups < 16 and p.groups not in (4, 8))
    scattered = g.stride[-1] > 1 or (p.groups == 1 and p.channels > 1)
    term = 0.12 + p.features * product + p.groups * (0.07 + 0.45 * scattered)
    return _total(plan, _CALL + terms * term + 0.9 * padded + 0.25 * _result(p))


class _Prices(NamedTuple):
    """Those of one of XLA's implementations, which all multiply windows by the kernel."""

    product: float
    element: float  # of a window
    remainder: float  # each channel of a tap that is left after whole vectors
    tap: float
    window: float
    operand: float  # each element of the first
    weight: float


_DOT = _Prices(_PRODUCT, 0, 0, 0, 0, 0.6, 0)
_YNN = _Prices(0, 0, 0.9, 0, 53, 1, 1)
_YNN_GROUPS = _Prices(0.07, 1.2, 0.9, 0, 53, 1, 1)
_EIGEN = _Prices(0.011, 0.34, 0.1, 0.5, 49, 0, 0.9)
_EIGEN_GROUPS = _Prices(0.011, 0.95, 3.3, 0, 90, 3, 2)
_EIGEN_3D = _Prices(0.011, 4.6, 15, 0, 230, 6.4, 4.4)
_KERNEL_GRAD = {
    1: _Prices(0.016, 0.23, 0.1, 0, 54, 3.3, 0),
    2: _Prices(0.041, 0.27, 1.4, 0, 0, 4.3, 0),
}


def convolution(plan: Plan) -> float:
    p, g = plan.innermost, plan.innermost.geometry
    if p.op is Op.KERNEL_GRAD:  # The batch takes the place of the channels.
        sizes = (g.taps * p.group_channels, g.windows, p.known_batch)
        return _total(plan, _CALL + _convolve(_KERNEL_GRAD.get(g.rank, _EIGEN_3D), p, *sizes))
    flipping = 3.5 * p.elements("kernel") * (p.op is Op.INPUT_GRAD)
    if p.op is Op.INPUT_GRAD and not g.unit_stride:
        columns = _windows(p) * g.taps * p.channels * (2.1 + 0.011 * p.group_features)
        taps = p.known_batch * g.pixels * g.taps * (8 * p.groups + 17 * p.features * (g.rank > 2))
        return _total(plan, flipping + columns + taps + _result(p))
    p = p.mirrored() if p.op is Op.INPUT_GRAD else p
    return _total(plan, flipping + _convolve(_prices(p), p, _windows(p), g.taps, p.group_channels))


def takes_ynn(p: Task) -> bool:
    """Whether XLA hands this forward pass to the YNNPACK library instead of Eigen."""
    shrinks = all(max(a.out, a.kernel) <= a.size for a in p.geometry.axes)
    return p.geometry.rank == 2 and max(p.channels, p.features) > 16 and shrinks


def _prices(p: Task) -> _Prices:
    g = p.geometry
    if g.taps == p.groups == 1 and g.unit_stride and g.size == g.out:
        return _DOT
    if g.rank > 2:
        return _EIGEN_3D
    if takes_ynn(p):  # Its GEMMs are as tall as one row of the result, and 16 features wide.
        prices = _YNN if p.groups == 1 else _YNN_GROUPS
        idle = 16 * ceil_div(p.group_features, 16) / p.group_features
        return prices._replace(product=prices.product + (0.017 + 0.1 / g.out[-1]) * idle)
    prices = _EIGEN if p.groups == 1 else _EIGEN_GROUPS
    return prices._replace(tap=prices.tap + (g.rank > 1) + 9 * (max(g.dilation) > 1))


def _convolve(prices: _Prices, p: Task, windows: int, taps: int, channels: int) -> float:
    tap = channels * (prices.element + prices.product * p.group_features)
    tap += prices.tap + prices.remainder * (channels % _VECTOR)
    whole = prices.operand * p.elements("x") + prices.weight * p.elements("kernel")
    return windows * p.groups * (prices.window + taps * tap) + whole


def _with_gemms(plan: Plan, rest: float) -> float:
    p, (count, rows, depth, width) = plan.innermost, plan.schedule.gemm or ()
    left, right = (1.3, 1.2) if p.op is Op.KERNEL_GRAD else (0.6, 0.4)  # It transposes them.
    one = depth * (_PRODUCT * rows * width + left * rows + right * width)
    one += 6 * rows * (min(depth, width) < _VECTOR and max(depth, width) < 2 * _VECTOR)
    return _total(plan, rest + plan.schedule.blocks.count * count * one + 0.35 * _result(p))


def _total(plan: Plan, innermost: float) -> float:
    """With the repeats of the innermost task, and what the rewrites copy for each."""
    for rewrite in plan.rewrites:
        p = rewrite.inner
        if isinstance(rewrite, SliceChannels):
            innermost += sum(p.elements(r) * (1.6 + 6.5 / p.shape(r, ())[-1]) for r in ROLES[p.op])
            if p.op is Op.FORWARD and rewrite.parts > 8:  # Some such loops take twice as long.
                innermost *= 1.25
        if isinstance(rewrite, Mirror):
            innermost += 3.5 * p.elements("kernel")
    return _CALL + plan.repeats * innermost


def _windows(p: Task) -> int:
    return p.known_batch * p.geometry.windows


def _result(p: Task) -> int:
    return p.elements(p.result_role)
