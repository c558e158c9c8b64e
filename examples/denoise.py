"""Trains a small denoiser on the left of a photograph, and tests it on the right."""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage.data
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from tqdm import trange

import jaxconv

NOISE, PATCH, BATCH, WIDTH = 0.1, 32, 16, 32


def initial_kernels(rng):
    block = {"depthwise": (3, 3, 1, WIDTH), "mix": (1, 1, WIDTH, WIDTH)}
    shapes = {"down": (4, 4, 3, WIDTH), "blocks": [block] * 3, "up": (4, 4, 3, WIDTH)}
    kernels = jax.tree.map(
        lambda shape: rng.standard_normal(shape, np.float32) / np.prod(shape[:-1]) ** 0.5,
        shapes,
        is_leaf=lambda shape: isinstance(shape, tuple),
    )
    return kernels | {"up": 0 * kernels["up"]}  # The untrained network returns its input.


def denoise(kernels, noisy, layers=jaxconv):
    h = layers.conv(noisy - 0.5, kernels["down"], stride=2, padding="SAME")
    for block in kernels["blocks"]:
        spread = layers.conv(h, block["depthwise"], padding="SAME", groups=WIDTH)
        h += layers.conv(jax.nn.relu(spread), block["mix"])
    size = noisy.shape[-3:-1]
    return noisy + layers.conv_transpose(
        h, kernels["up"], stride=2, padding="SAME", output_shape=size
    )


class LaxLayers:
    """The same two layers by lax, for a batch of patches."""

    NUMBERS = ("NHWC", "HWIO", "NHWC")

    @classmethod
    def conv(cls, x, kernel, stride=1, padding="VALID", groups=1):
        options = {"dimension_numbers": cls.NUMBERS, "feature_group_count": groups}
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, **options)

    @staticmethod
    def conv_transpose(y, kernel, stride, padding, output_shape):
        return jax.lax.conv_transpose(y, kernel, (stride, stride), padding, transpose_kernel=True)


def add_noise(rng, image):
    return image + NOISE * rng.standard_normal(image.shape, np.float32)


def draw_batch(rng, image):
    corners = rng.integers(0, np.subtract(image.shape[:2], PATCH - 1), (BATCH, 2))
    clean = np.stack([image[i : i + PATCH, j : j + PATCH] for i, j in corners])
    return add_noise(rng, clean), clean


def training_step(optimizer, layers):
    def loss(kernels, noisy, clean):
        return jnp.mean((denoise(kernels, noisy, layers) - clean) ** 2)

    @jax.jit
    def step(kernels, state, noisy, clean):
        value, grads = jax.value_and_grad(loss)(kernels, noisy, clean)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(kernels, updates), state, value

    return step


def train(rng, image, steps):
    kernels = initial_kernels(rng)
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, steps))
    state, step = optimizer.init(kernels), training_step(optimizer, jaxconv)
    for _ in (progress := trange(steps, desc="training")):
        kernels, state, loss = step(kernels, state, *draw_batch(rng, image))
        progress.set_postfix(loss=f"{loss:.5f}", refresh=False)
    compare(step, training_step(optimizer, LaxLayers), kernels, state, *draw_batch(rng, image))
    return kernels


def compare(ours, by_lax, *arguments):
    """Prints the median time and the loss of both steps. They take turns, after compiling."""
    seconds, losses = {ours: [], by_lax: []}, {}
    for step in [ours, by_lax] * 21:
        start = time.perf_counter()
        *_, losses[step] = jax.block_until_ready(step(*arguments))
        seconds[step].append(time.perf_counter() - start)
    for name, step in {"jaxconv": ours, "lax": by_lax}.items():
        milliseconds = 1e3 * np.median(seconds[step][1:])
        print(f"Training step with {name}: {milliseconds:.1f} ms, loss {losses[step]:.6f}")


def psnr(image, clean):
    return -10 * np.log10(np.mean((np.clip(image, 0, 1) - clean) ** 2))


def read_photograph(path):
    if path is None:
        return skimage.data.chelsea()
    with Image.open(path) as photo:
        photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith(("I", "F")):  # Converting deep grey to RGB would clip it or round it.
        levels = np.asarray(photo, np.float64)
        if not (np.isfinite(levels).all() and 0 <= levels.min() < levels.max()):
            raise OSError("its grey levels must be finite, not negative, and not all alike")
        photo = Image.fromarray(np.round(255 * levels / levels.max()).astype(np.uint8))
    photo = photo.convert("RGB")
    photo.thumbnail((1024, 1024))
    return np.asarray(photo)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="your own photograph (default: a cat)")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--output", type=Path, default="denoised.png")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    try:
        image = read_photograph(args.image).astype(np.float32) / 255
    except OSError as error:
        parser.error(f"cannot read --image: {error}")
    if min(image.shape[:2]) < 2 * PATCH:
        parser.error(f"the image must be at least {2 * PATCH} pixels a side, got {image.shape[:2]}")

    rng = np.random.default_rng(0)
    seen, clean = np.split(image, [image.shape[1] * 3 // 5], axis=1)
    kernels = train(rng, seen, args.steps)
    noisy = add_noise(rng, clean)
    denoised = np.asarray(denoise(kernels, noisy))
    before, after = psnr(noisy, clean), psnr(denoised, clean)
    print(f"PSNR on the part not trained on: {before:.1f} dB before, {after:.1f} dB after")

    panels = {
        "original": clean,
        f"noisy, {before:.1f} dB": noisy,
        f"denoised, {after:.1f} dB": denoised,
    }
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(1, 3), panels.items()):
        axes.imshow(np.clip(panel, 0, 1))
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(args.output)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
