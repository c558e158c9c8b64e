"""oneDNN's convolution: an im2col and a GEMM that never stores its columns, near the CPU's peak."""

from jaxconv._arrays import onednn
from jaxconv._lowerings.interface import Lowering
from jaxconv._lowerings.onednn import eight_bits, forward, input_grad, kernel_grad
from jaxconv._spec import Op, Task, dtypes, is_symbolic

# An input gradient is planned phase by phase, and each of its parts is a call to compile.
_LONGEST_STRIDE, _MOST_PARTS = 4096, 64

# Each module has the functions `compute`, `schedule` and `counts`.
_PASSES = {Op.FORWARD: forward, Op.INPUT_GRAD: input_grad, Op.KERNEL_GRAD: kernel_grad}


def _available(p: Task) -> bool:
    g = p.geometry
    if g.inflated or not 0 < g.rank <= 3 or is_symbolic(p.batch):
        return False
    if forward.takes_bytes(p):
        summed = g.taps * (p.channels if p.op is Op.FORWARD else p.features)
        if p.op is Op.KERNEL_GRAD or p.groups > 1 or summed > eight_bits.LONGEST_SUM:
            return False
    elif p.accumulator != dtypes.FLOAT32:
        return False
    if p.op is Op.FORWARD:
        return forward.is_safe(p)
    if not onednn.fits(g, p.channels, p.features, 1):
        return False
    if p.op is Op.KERNEL_GRAD:
        return True
    few_parts = max(g.stride) <= _LONGEST_STRIDE and input_grad.parts(p) <= _MOST_PARTS
    return few_parts and all(map(forward.is_safe, input_grad.calls(p)))


def _reads_kernel(p: Task) -> bool:
    """oneDNN takes the axes in any order, but flips none. An input gradient picks its taps."""
    if p.op is Op.KERNEL_GRAD or p.groups > 1 or forward.takes_bytes(p):
        return False
    if p.op is Op.FORWARD:
        return not p.kernel_form.flipped
    return p.kernel_form.order[0] == "K" or p.geometry.unit_stride


def _call(p: Task) -> str:
    return kernel_grad.call(p) if p.op is Op.KERNEL_GRAD else forward.multiplied_type(p).name


def _worth_trying(p: Task) -> bool:
    """Its vectors would be mostly empty with a few channels, or with ragged groups.

    On a long row of one channel, its time can grow with the square of the length.
    """
    read = {Op.FORWARD: p.channels, Op.INPUT_GRAD: p.features}.get(p.op)
    if read == 1 and max(p.geometry.size) > 2**16:
        return False
    dense = p.groups == 1 or forward.is_depthwise(p)
    regular = dense or p.group_channels % 4 == p.group_features % 4 == 0
    return regular and max(p.channels, p.features) >= 8


LOWERING = Lowering(
    {op: module.compute for op, module in _PASSES.items()},
    lambda p: _PASSES[p.op].schedule(p),
    lambda p, schedule: _PASSES[p.op].counts(p, schedule),
    "oneDNN should be the fastest",
    _worth_trying,
    available=_available,
    onednn_call=_call,
    reads_kernel=_reads_kernel,
)
