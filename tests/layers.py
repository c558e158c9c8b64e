"""For each lowering, a small layer that it can compute. Tests shared by all lowerings use these."""

import functools

import jaxconv
from tests.reference import lax_conv

# algorithm: (kernel shape, stride, groups), on an input of 5x7 pixels with 4 channels
LAYERS = {
    "auto": ((2, 3, 4, 6), (2, 1), 1),
    "im2col": ((2, 3, 2, 6), (1, 2), 2),
    "reshape": ((2, 3, 4, 6), (2, 3), 1),
    "depthwise": ((2, 3, 1, 8), (2, 1), 4),
    "grouped": ((2, 3, 2, 6), (1, 1), 2),
    "planar": ((2, 3, 4, 6), (1, 2), 1),
    "polyphase": ((2, 3, 4, 6), (2, 2), 1),
    "banded": ((2, 3, 2, 6), (1, 2), 2),
    "winograd": ((2, 3, 4, 6), (1, 1), 1),
    "fft": ((2, 3, 2, 6), (2, 1), 2),
    "xla": ((2, 3, 1, 4), (2, 1), 4),
    "onednn": ((2, 3, 2, 6), (2, 1), 2),
    "onednn_winograd": ((2, 3, 4, 6), (1, 1), 1),
    "autotune": ((2, 3, 4, 6), (1, 2), 1),
}


def layer(algorithm, batch=2, **options):
    """The layer in jaxconv, the layer in lax, and the shapes of their operands."""
    kernel, stride, groups = LAYERS[algorithm]
    shared = {"stride": stride, "padding": "SAME", "groups": groups}
    ours = functools.partial(jaxconv.conv, algorithm=algorithm, **shared, **options)
    return ours, functools.partial(lax_conv, **shared), ((batch, 5, 7, 4), kernel)
