"""An axis's arithmetic, against a list of everything that its windows read."""

import numpy as np

from jaxconv._spec.axis import Axis


def axes(count=400, strides=4):
    rng = np.random.default_rng(0)
    while count:
        sizes = rng.integers((1, 1, 1, 1, -3, -3), (12, 7, strides, 9, 20, 20)).tolist()
        axis = Axis(*sizes)
        if axis.padded >= axis.span:
            count -= 1
            yield axis


def reads(a):
    """`(window, tap, pixel)` wherever a tap lands on the input."""
    starts = range(-a.low, a.size + a.high - (a.kernel - 1) * a.dilation, a.stride)
    assert len(starts) == a.out
    places = ((o, t, s + t * a.dilation) for o, s in enumerate(starts) for t in range(a.kernel))
    return {place for place in places if 0 <= place[2] < a.size}


def test_fitted_padding_is_the_least_that_keeps_every_window():
    for a in axes():
        fitted = a.fitted()
        assert (fitted.out, reads(fitted)) == (a.out, reads(a))
        assert fitted.replace(high=fitted.high - 1).out == a.out - 1


def test_the_mirror_image_exchanges_windows_and_pixels():
    for a in axes(strides=2):
        assert reads(a.mirrored()) == {(i, a.kernel - 1 - t, o) for o, t, i in reads(a)}


def test_live_taps_read_all_that_the_kernel_reads():
    dropped = 0
    for a in axes():
        live = a.live_taps
        assert {t for _, t, _ in reads(a)} <= set(live)
        if live:
            assert {(o, t + live.start, i) for o, t, i in reads(a.with_taps(live))} == reads(a)
            dropped += a.kernel - len(live)
    assert dropped > 100
