"""The seeded layers that prices are fitted to. None is taken from the benchmark's suite."""

import math

import numpy as np

from benchmarks import contenders, odd


def draw(number):
    """Layer `number`. They take each of `KINDS` in turn."""
    rng, kind = np.random.default_rng([2, number]), KINDS[number % len(KINDS)]
    while True:
        layer = kind(rng)
        x, kernel, y = map(math.prod, layer.shapes())
        windows = layer.batch * math.prod(layer.output if layer.op == "conv" else layer.input)
        least = 0 if kind is step else 1e6
        if (
            least <= windows * kernel <= 1.5e9
            and max(x, kernel, y) <= 5e6
            and min(layer.output) > 0
        ):
            return layer


def network(rng):
    """A dense layer of a typical network: round numbers of channels, and a small kernel."""
    rank = _pick(rng, 1, 2, 2, 2, 3)
    k, stride = _pick(
        rng, *[(3, 1)] * 4, *[(3, 2), (4, 2)] * 2, (2, 2), (5, 1), (7, 2), (7, 1), (1, 1)
    )
    if rank == 1 and stride > 1:  # An audio model's strides are larger.
        stride = _pick(rng, 2, 4, 5, 8)
        k = 2 * stride
    widths = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
    channels = _pick(rng, 1, 3, 3, *widths)
    features = _pick(rng, 3, *widths) if rng.random() < 0.5 else max(channels, 32)
    size = _between(rng, *[(100, 16000), (6, 240), (6, 48)][rank - 1])
    layer = _layer(_batch(rng, 64), 1, channels, features, [size] * rank, [k] * rank, stride)
    heavy = layer.batch * math.prod(layer.output) * math.prod(layer.shapes()[1]) > 2e7
    return layer if heavy else network(rng)


def grouped(rng):
    """Groups as in ResNeXt and RegNet, or a depthwise layer with a channel multiplier."""
    rank, groups = _pick(rng, 1, 2, 2), _pick(rng, 2, 3, 4, 8, 12, 16, 32, 64)
    channels = _pick(rng, 1, 2, 4, 4, 8, 8, 16, 24)
    features = channels * _pick(rng, 1, 1, 2, 4)
    size = _between(rng, *[(100, 8000), (7, 112)][rank - 1])
    sizes = [size] * rank, [_pick(rng, 3, 3, 5, 7)] * rank, _pick(rng, 1, 1, 2)
    return _layer(_between(rng, 1, 16), groups, channels, features, *sizes)


def mobile(rng):
    """A wide depthwise or 1x1 layer, as in MobileNet and ConvNeXt."""
    rank, width = _pick(rng, 1, 2, 2, 2), 8 * _between(rng, 4, 128)
    batch, size = _batch(rng, 32), [_between(rng, *[(100, 4000), (7, 112)][rank - 1])] * rank
    stride = _pick(rng, 1, 1, 1, 2)
    if rng.random() < 0.35:
        return _layer(batch, 1, width, 8 * _between(rng, 2, 128), size, [1] * rank, stride)
    return _layer(batch, width, 1, 1, size, [_pick(rng, 3, 3, 5, 7, 9, 13)] * rank, stride)


def step(rng):
    """A step of a stream, which has a few windows and no padding."""
    width, k, windows = 16 * _between(rng, 2, 48), _pick(rng, 1, 2, 3, 4, 7), _pick(rng, 1, 1, 2, 8)
    groups, features = _pick(rng, (1, width), (1, 2 * width), (1, width // 2), (width, width))
    sizes = [windows + k - 1], [windows], [k], [1], [1], [0], [0]
    return contenders.Layer("", "conv", _pick(rng, 1, 1, 4, 16), groups, width, features, *sizes)


def signal(rng):
    """A filter of up to 1,000 taps over one or two channels of any length, odd ones included."""
    rank, groups = _pick(rng, 1, 1, 2), _pick(rng, 1, 1, 2)
    channels, features = _pick(rng, (1, 1), (1, 1), (1, 2), (2, 1), (2, 2), (1, 16))
    size, kernel = [((5000, 600000), (3, 1000)), ((60, 1100), (2, 31))][rank - 1]
    axes = [[_between(rng, *limits) for _ in range(rank)] for limits in (size, kernel)]
    return _layer(_pick(rng, 1, 1, 2, 8), groups, channels, features, *axes, _pick(rng, 1, 1, 2, 3))


def dilated(rng):
    """A dilation from 2 up to the size of the input."""
    rank = _pick(rng, 1, 2, 2)
    size = _between(rng, *[(500, 16000), (16, 200)][rank - 1])
    channels, features = (_pick(rng, 4, 16, 32, 64, 128, 256) for _ in range(2))
    sizes = [size] * rank, [_pick(rng, 2, 3, 3, 5)] * rank, 1, _between(rng, 2, size - 1)
    return _layer(_between(rng, 1, 8), 1, channels, features, *sizes)


def unusual(rng):
    return odd.draw(rng, (1e6, 5e8))


KINDS = (network, unusual, signal, mobile, network, unusual, grouped)
KINDS += (network, mobile, unusual, dilated, network, step)


def _layer(batch, groups, channels, features, size, kernel, stride, dilation=1):
    """With "SAME" padding, and `channels` and `features` in each group."""
    out = [-(-n // stride) for n in size]
    axes = zip(size, out, kernel)
    padding = [max((m - 1) * stride + (k - 1) * dilation + 1 - n, 0) for n, m, k in axes]
    low, high = [n // 2 for n in padding], [n - n // 2 for n in padding]
    steps = [stride] * len(size), [dilation] * len(size)
    widths = groups * channels, groups * features
    return contenders.Layer(
        "", "conv", batch, groups, *widths, size, out, kernel, *steps, low, high
    )


def _batch(rng, most):
    """A third are one example, as in inference."""
    return _pick(rng, 1, *(_between(rng, 2, most) for _ in range(2)))


def _pick(rng, *options):
    return options[rng.integers(len(options))]


def _between(rng, low, high):
    """Each factor of two is as likely as the next."""
    return min(int(math.exp(rng.uniform(math.log(low), math.log(high + 1)))), high)
