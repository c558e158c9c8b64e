"""Which lowering runs a problem."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax

from jaxconv import _autotune, _dtypes
from jaxconv._geometry import is_symbolic
from jaxconv._lowerings import LOWERINGS, planar, winograd
from jaxconv._options import choice
from jaxconv._problem import Op, Problem

_RGB = 3
_FEW_CHANNELS = 16  # one vector register of float32
_MANY_CHANNELS = 32


def parse_algorithm(algorithm: Any) -> str:
    return choice("algorithm", algorithm, ("auto", "autotune", *LOWERINGS))


def check_algorithm(p: Problem) -> None:
    if p.algorithm in LOWERINGS and (why := LOWERINGS[p.algorithm].obstacle(p)):
        raise ValueError(f"algorithm={p.algorithm!r} does not apply: {why}. Use 'auto'.")


def choose(p: Problem) -> str:
    if p.algorithm in LOWERINGS:
        return p.algorithm
    seconds = measurements(p)
    return min(seconds, key=seconds.__getitem__) if seconds else _by_rules(p)


def measurements(p: Problem) -> dict[str, float]:
    """The seconds that each candidate takes, or nothing where the rules decide."""
    measurable = (
        p.platform == _autotune.default_device().platform
        and not is_symbolic(p.batch)
        and jax.process_count() == 1  # Processes must compile one program, but would time apart.
    )
    if p.algorithm != "autotune" or not measurable:
        return {}
    names = (n for n in LOWERINGS if n == _by_rules(p) or (_applies(n, p) and _may_win(n, p)))
    return _autotune.measure(p, tuple(names))


def _by_rules(p: Problem) -> str:
    return next(name for name, wanted in _rules(p) if wanted and _applies(name, p))


def _rules(p: Problem) -> Iterator[tuple[str, bool]]:
    """Each lowering and whether it is wanted. The first that is wanted and applies runs."""
    grouped = p.groups > 1
    if not p.on_cpu:
        # No tricks for caches or vector width: fuse what has no GEMM, and gather only overlaps.
        yield from [("depthwise", grouped), ("reshape", True), ("im2col", True)]
    # A GEMM over one channel per group is all overhead. The fused loop wants a vector of channels.
    yield "depthwise", grouped and p.features >= _FEW_CHANNELS
    # So are GEMMs over a handful. The kernel gradient's loop wants many groups side by side.
    yield "grouped", grouped and (p.op is not Op.KERNEL_GRAD or p.groups >= 8)
    # An image filter is one small group. Its loop wins where it reads contiguous rows.
    read = p.channels if p.op is Op.FORWARD else p.features
    yield "grouped", p.op is not Op.KERNEL_GRAD and p.geometry.unit_stride and read <= _RGB
    # Disjoint windows need no gather.
    yield "reshape", True
    # Winograd must save enough multiplications to pay for its transforms.
    yield "winograd", _winograd_allowed(p) and _applies("winograd", p) and winograd.saving(p) > 1.1
    # col2im onto a few channels sums rows of positions instead, if those are longer.
    yield "planar", _col2im_within(min(_RGB + 1, 2 * p.geometry.out[-1]), p)
    yield "im2col", True


def _may_win(name: str, p: Problem) -> bool:
    """False for candidates that are known to lose, some of them by minutes."""
    if name == "xla":
        if _dtypes.kind(p.operand_dtype) == _dtypes.INTEGER or p.geometry.rank > 3:
            return False  # slow on CPU, and refused on GPU
        # On CPU it loops over groups, and multiplies the zeros that a stride inserts.
        strided_transpose = p.op is Op.INPUT_GRAD and not p.geometry.unit_stride
        return not (p.on_cpu and (p.groups > 1 or strided_transpose))
    if name == "winograd":
        return _winograd_allowed(p)
    if name in ("depthwise", "grouped"):
        return p.groups > 1 or (name == "grouped" and p.op is not Op.KERNEL_GRAD)
    # The rest are GEMMs, which lose on a wide depthwise layer.
    wide_depthwise = p.group_channels == 1 and p.groups >= _FEW_CHANNELS
    return not wide_depthwise and (name != "planar" or _col2im_within(_MANY_CHANNELS, p))


def _col2im_within(channels: int, p: Problem) -> bool:
    gradient = planar.as_input_grad(p)
    return gradient is not None and gradient.group_channels <= channels


def _winograd_allowed(p: Problem) -> bool:
    """It mixes windows, so it needs `exact=False`. Even then it must stay within 1e-5."""
    return (
        not p.exact
        and p.operand_dtype == p.accumulator == _dtypes.FLOAT32
        and min(p.channels, p.features) >= _MANY_CHANNELS
        # The error grows with the length of a sum over channels, and over taps that are not tiled.
        and max(p.channels, p.features) * math.prod(p.geometry.kernel[:-2]) <= 512
        and p.precision in (lax.Precision.DEFAULT, (lax.Precision.DEFAULT,) * 2)
    )


def _applies(name: str, p: Problem) -> bool:
    return LOWERINGS[name].obstacle(p) is None
