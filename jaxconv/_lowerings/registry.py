"""Every lowering, by the name that `algorithm` takes."""

from jaxconv._lowerings import (
    depthwise,
    fft,
    grouped,
    im2col,
    planar,
    polyphase,
    reshape,
    winograd,
    xla,
)

LOWERINGS = {
    "im2col": im2col.LOWERING,
    "reshape": reshape.LOWERING,
    "depthwise": depthwise.LOWERING,
    "grouped": grouped.LOWERING,
    "planar": planar.LOWERING,
    "polyphase": polyphase.LOWERING,
    "winograd": winograd.LOWERING,
    "fft": fft.LOWERING,
    "xla": xla.LOWERING,
}
