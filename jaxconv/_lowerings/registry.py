"""Every lowering, by the name that `algorithm` takes."""

from typing import Literal

from jaxconv._lowerings import depthwise, grouped, im2col, planar, polyphase
from jaxconv._lowerings.banded import passes as banded
from jaxconv._lowerings.fft import passes as fft
from jaxconv._lowerings.onednn import passes as onednn
from jaxconv._lowerings.winograd import passes as winograd
from jaxconv._lowerings.xla import passes as xla

LoweringName = (
    Literal["im2col", "reshape", "depthwise", "grouped", "planar", "polyphase", "banded"]
    | Literal["winograd", "fft", "xla", "onednn", "onednn_winograd"]
)
LOWERINGS = {
    "im2col": im2col.LOWERING,
    "reshape": im2col.BY_CELLS,
    "depthwise": depthwise.LOWERING,
    "grouped": grouped.LOWERING,
    "planar": planar.LOWERING,
    "polyphase": polyphase.LOWERING,
    "banded": banded.LOWERING,
    "winograd": winograd.LOWERING,
    "fft": fft.LOWERING,
    "xla": xla.LOWERING,
    "onednn": onednn.LOWERING,
    "onednn_winograd": winograd.BY_ONEDNN,
}
