"""Streams a WAV file through a small codec, 320 samples at a time, and checks it offline.

The codec has the shape of MP3's. A strided layer splits the signal into 16 bands, a grouped one
splits each band into 20, and the results are rounded to 8 bits. Two transposed layers undo the
splits. The kernels are cosines, so nothing needs training.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.io import wavfile
from tqdm import tqdm

import jaxconv

STAGES = [{"stride": 16, "groups": 1}, {"stride": 20, "groups": 16}]
CHUNK = 16 * 20  # 20 ms at 16 kHz
DELAY = 16 + CHUNK  # Each stage's output lags its input by one of its frames.
LOUDEST, MU = 2 * CHUNK**0.5, 4095


def cosines(stride, groups):
    """The modified discrete cosine transform, which its transpose inverts."""
    t, band = np.ogrid[0.5 : 2 * stride, 0.5:stride]
    window = np.sin(np.pi * t / (2 * stride)) * (2 / stride) ** 0.5
    kernel = window * np.cos(np.pi / stride * (t + stride / 2) * band)
    return np.tile(kernel, groups)[:, None].astype(np.float32)


KERNELS = [cosines(**stage) for stage in STAGES]


def to_bytes(x):
    level = jnp.log1p(MU * jnp.minimum(jnp.abs(x) / LOUDEST, 1)) / np.log1p(MU)
    return jnp.round(127 * jnp.sign(x) * level).astype(jnp.int8)


def from_bytes(code):
    return jnp.sign(code) * jnp.expm1(jnp.abs(code) / 127 * np.log1p(MU)) * LOUDEST / MU


@jax.jit
def encode(x, states):
    following = []
    for kernel, stage, state in zip(KERNELS, STAGES, states):
        x, state = jaxconv.causal_conv_step(x, kernel, state, **stage, precision="highest")
        following.append(state)
    return to_bytes(x), following


@jax.jit
def decode(code, states):
    y, following = from_bytes(code), []
    for kernel, stage, state in zip(KERNELS[::-1], STAGES[::-1], states):
        y, state = jaxconv.causal_conv_transpose_step(
            y, kernel, state, **stage, precision="highest"
        )
        following.append(state)
    return y, following


def stream(signal):
    """The code and the decoded signal, for `(channels, samples, 1)`."""
    code, encoder = encode(signal[:, :0], [None, None])  # An empty chunk gives states of zeros.
    _, decoder = decode(code, [None, None])
    codes, decoded = [], []
    for start in tqdm(range(0, signal.shape[1], CHUNK), unit="chunk"):
        code, encoder = encode(signal[:, start : start + CHUNK], encoder)
        chunk, decoder = decode(code, decoder)
        codes.append(np.asarray(code))
        decoded.append(np.asarray(chunk))
    return np.concatenate(codes, 1), np.concatenate(decoded, 1)


def check_offline(signal, code, decoded):
    x, y = signal, from_bytes(code)
    for kernel, stage in zip(KERNELS, STAGES):
        x = jaxconv.conv(x, kernel, padding=[(stage["stride"], 0)], **stage, precision="highest")
    for kernel, stage in zip(KERNELS[::-1], STAGES[::-1]):
        padding = [(0, stage["stride"])]
        y = jaxconv.conv_transpose(y, kernel, padding=padding, **stage, precision="highest")
    # Sums in another order can round a value to the next byte.
    levels, error = np.abs(to_bytes(x) - code.astype(int)).max(), np.abs(y - decoded).max()
    print(f"Streamed against offline: codes within {levels} level, samples within {error:.1e}")
    if levels > 1 or not error < 1e-5:
        raise SystemExit("The streamed and the offline results disagree.")


def chimes(rate=16_000):
    t = np.arange(rate) / rate
    notes = [np.sin(2 * np.pi * pitch * t) * np.exp(-4 * t) / 2 for pitch in (659, 523, 587, 392)]
    return rate, np.concatenate(notes)


def read_wav(path):
    """The sampling rate, and `(channels, samples)` between -1 and 1."""
    rate, samples = wavfile.read(path) if path else chimes()
    if samples.dtype.kind != "f":
        info = np.iinfo(samples.dtype)
        samples = 2 * (samples - float(info.min)) / (info.max - info.min + 1) - 1
    return rate, np.atleast_2d(samples.T).astype(np.float32)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wav", type=Path, help="your own recording (default: synthetic chimes)")
    parser.add_argument("--output", type=Path, default="decoded.wav")
    args = parser.parse_args(argv)
    try:
        rate, samples = read_wav(args.wav)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read --wav: {error}")
    if not samples.any():
        parser.error(f"{args.wav} is silent or empty")

    length = samples.shape[1]
    signal = np.pad(samples, [(0, 0), (0, DELAY + -(length + DELAY) % CHUNK)])[..., None]
    code, decoded = stream(signal)
    check_offline(signal, code, decoded)

    result = decoded[:, DELAY : DELAY + length, 0]
    ratio = 10 * np.log10(np.sum(samples**2) / np.sum((result - samples) ** 2))
    print(f"Signal to noise, at one byte per sample: {ratio:.1f} dB")
    wavfile.write(args.output, rate, np.round(32767 * result.T.clip(-1, 1)).astype(np.int16))
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
