"""Times streaming under `scan` against the same steps in lax, and packed sequences."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm import tqdm

import jaxconv
from benchmarks import contenders, timing

NUMBERS = ("NWC", "WIO", "NWC")


class Layer(NamedTuple):
    steps: int  # in one chunk of its input
    channels: int
    features: int
    taps: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    up: bool = False

    @property
    def kernel(self):
        pair = (self.channels // self.groups, self.features)
        return (self.taps, *(pair[::-1] if self.up else pair))

    def __str__(self):
        kind = f"{'up' if self.up else 'down'} {self.stride}" if self.stride > 1 else "conv"
        return f"{kind}, {self.taps} taps, {self.steps}x{self.channels} to {self.features}"


def codec():
    """EnCodec's convolutions, on 20 ms at 16 kHz."""
    encoder, steps, width = [Layer(320, 1, 32, 7)], 320, 32
    for stride in (2, 4, 5, 8):
        encoder += [Layer(steps, width, width // 2, 3), Layer(steps, width // 2, width, 1)]
        encoder += [Layer(steps, width, 2 * width, 2 * stride, stride)]
        steps, width = steps // stride, 2 * width
    encoder += [Layer(1, width, 128, 7)]
    decoder = [Layer(1, 128, width, 7)]
    for stride in (8, 5, 4, 2):
        decoder += [Layer(steps, width, width // 2, 2 * stride, stride, up=True)]
        steps, width = steps * stride, width // 2
        decoder += [Layer(steps, width, width // 2, 3), Layer(steps, width // 2, width, 1)]
    return encoder, [*decoder, Layer(320, 32, 1, 7)]


ENCODER, DECODER = codec()
# name: (batch, layers)
MODELS = {
    "codec's encoder": (1, ENCODER),
    "codec's decoder": (1, DECODER),
    **{str(layer): (1, [layer]) for layer in ENCODER + DECODER},
    "Mamba, batch 1": (1, [Layer(1, 1536, 1536, 4, groups=1536)]),
    "Mamba, batch 8": (8, [Layer(1, 1536, 1536, 4, groups=1536)]),
    "WaveNet, dilation 1": (1, [Layer(1, 64, 128, 2)]),
    "WaveNet, dilation 64": (1, [Layer(1, 64, 128, 2, dilation=64)]),
}
# name: (batch, steps, channels, taps)
PACKED = {"Mamba": (2, 2048, 1536, 4), "Conformer": (8, 512, 256, 31)}


def by_jaxconv(layer, x, kernel, state):
    step = jaxconv.causal_conv_transpose_step if layer.up else jaxconv.causal_conv_step
    return step(x, kernel, state, stride=layer.stride, dilation=layer.dilation, groups=layer.groups)


def by_lax(layer, x, kernel, state):
    """A transposed layer's kernel is in lax's own order, and its state is the overhanging sums."""
    kept = (layer.taps - 1) * layer.dilation + 1 - layer.stride
    if state is None:
        state = jnp.zeros((len(x), kept, layer.features if layer.up else layer.channels))
    if layer.up:
        y = lax.conv_transpose(x, kernel, (layer.stride,), "VALID", None, NUMBERS)
        return jnp.split(y.at[:, :kept].add(state), [x.shape[1] * layer.stride], 1)
    joined = jnp.concatenate([state, x], 1)
    window = (layer.stride,), "VALID", None, (layer.dilation,)
    y = lax.conv_general_dilated(joined, kernel, *window, NUMBERS, layer.groups)
    return y, joined[:, x.shape[1] :]


def stream(step, layers, kernels, chunks):
    def model(states, x):
        following = []
        for i, (layer, kernel, state) in enumerate(zip(layers, kernels, states)):
            x, state = step(layer, jax.nn.elu(x) if i else x, kernel, state)
            following.append(state)
        return following, x

    like, _ = jax.eval_shape(model, [None] * len(layers), chunks[0])
    return lax.scan(model, jax.tree.map(jnp.zeros_like, like), chunks)[1]


def stream_calls(rng, batch, layers, count):
    def normal(shape, terms=1):
        return jnp.asarray(rng.normal(0, terms**-0.5, shape), "float32")

    chunks = normal((count, batch, layers[0].steps, layers[0].channels))
    kernels = [normal(each.kernel, each.taps * each.kernel[1]) for each in layers]
    in_lax_order = [k[::-1].mT if each.up else k for each, k in zip(layers, kernels)]
    return {
        name: functools.partial(jax.jit(functools.partial(stream, step, layers)), weights, chunks)
        for name, step, weights in [("lax", by_lax, in_lax_order), ("jaxconv", by_jaxconv, kernels)]
    }


def packed_calls(rng, batch, steps, channels, taps):
    shapes = [(batch, steps, channels), (taps, 1, channels), (batch, steps, channels)]
    arrays = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]

    @jax.jit
    def train(ids, *arrays):
        step = functools.partial(jaxconv.causal_conv_step, groups=channels, segment_ids=ids)
        return contenders.training_step(lambda x, kernel: step(x, kernel)[0])(*arrays)

    ids = jnp.asarray(np.cumsum(rng.random((batch, steps)) < 0.01, 1))
    results = {"unpacked": train(None, *arrays), "one segment": train(0 * ids, *arrays)}
    timing.check_agreement("packed", results, timing.float32_tolerance())
    return {"unpacked": lambda: train(None, *arrays), "packed": lambda: train(ids, *arrays)}


def main(models=MODELS, packed=PACKED, chunks=100, rounds=7):
    rng, rows = np.random.default_rng(0), [["streamed", "µs per chunk", "vs lax"]]
    for name, (batch, layers) in tqdm(models.items(), unit="model"):
        calls = stream_calls(rng, batch, layers, chunks)
        results = {library: call() for library, call in calls.items()}
        timing.check_agreement(name, results, timing.float32_tolerance())
        ms = timing.race(calls, rounds)
        rows.append([name, 1e3 * ms["jaxconv"] / chunks, ms["lax"] / ms["jaxconv"]])
    timing.show(rows)

    rows = [["packed depthwise layer", "training step, ms", "time over the unpacked one's"]]
    for name, sizes in packed.items():
        ms = timing.race(packed_calls(rng, *sizes), rounds)
        rows.append([name, ms["packed"], ms["packed"] / ms["unpacked"]])
    print(f"\n{timing.table(rows)}")


if __name__ == "__main__":
    main()
