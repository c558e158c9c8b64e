"""Fine-tunes a pretrained ResNet-18 on your images, and measures what jaxconv gains on a step."""

import argparse
import functools
import json
from pathlib import Path

import jax
import numpy as np
import optax
import skimage.data
from jax import lax
from PIL import Image
from safetensors.numpy import load_file, save_file
from tqdm import trange

import jaxconv
from examples.classify import MODEL, locate, preprocess, resnet18


class Lax:
    """The network's layers in plain JAX. They know nothing of jaxconv."""

    @staticmethod
    def conv2d(x, kernel, stride, padding):
        return lax.conv_general_dilated(x, kernel, (stride, stride), [(padding, padding)] * 2)

    @staticmethod
    def max_pool2d(x, k, stride, padding):
        margins = [(0, 0)] * 2 + [(padding, padding)] * 2
        return lax.reduce_window(x, -np.inf, lax.max, (1, 1, k, k), (1, 1, stride, stride), margins)


# The one line. A channels-first network is faster under `swap` than after `jaxconv.install()`.
network = jaxconv.swap(functools.partial(resnet18, F=Lax))


def bundled(rng):
    """Ten random crops from each of four photographs."""

    def crop(photo):
        top, left = (rng.integers(n - 200) for n in photo.shape[:2])
        return Image.fromarray(photo[top : top + 200, left : left + 200])

    names = "astronaut", "cat", "coffee", "rocket"
    photos = {name: getattr(skimage.data, name)() for name in names}
    return {name: [crop(photo) for _ in range(10)] for name, photo in photos.items()}


def in_folder(folder):
    """The image files under each subfolder. Hidden files and folders are left out."""
    classes, suffixes = {}, Image.registered_extensions()
    for path in sorted(folder.glob("*/**/*")):
        parts = path.relative_to(folder).parts
        if suffixes.get(path.suffix.lower()) in Image.OPEN and not any(p[0] == "." for p in parts):
            Image.open(path).close()  # A file that is no image should fail before any training.
            classes.setdefault(parts[0], []).append(path)
    if len(classes) < 2:
        raise ValueError(f"{folder} needs a subfolder of images for each of two or more classes.")
    return classes


def batch_of(examples):
    def pixels(image):
        with Image.open(image) if isinstance(image, Path) else image.copy() as photo:
            return preprocess(photo)

    images, labels = zip(*examples)
    return np.concatenate(list(map(pixels, images))), np.int32(labels)


def trainer(statistics, optimizer):
    """The batch norms keep their `statistics`, which a small batch would spoil."""

    def loss(params, x, labels):
        logits = network(params | statistics, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params, state, x, labels):
        value, gradients = jax.value_and_grad(loss)(params, x, labels)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    return step


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--images", type=Path, help="a folder with a subfolder for each class (default: bundled)"
    )
    parser.add_argument(
        "--model", default=MODEL, help="a Hugging Face name, or a folder with model.safetensors"
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--output", type=Path, help="a folder to save to, for classify.py to read")
    args, rng = parser.parse_args(argv), np.random.default_rng(0)
    if min(args.steps, args.batch) < 1:
        parser.error("--steps and --batch must be at least 1.")
    try:
        classes = in_folder(args.images) if args.images else bundled(rng)
        weights = load_file(locate(args.model, "model.safetensors"))
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    training, held_out = [], []
    for label, images in enumerate(classes.values()):
        for i, image in enumerate(images):
            (held_out if i % 5 == 4 else training).append((image, label))
    statistics = {name: a for name, a in weights.items() if "running_" in name}
    params = {name: a for name, a in weights.items() if name.endswith(("weight", "bias"))}
    params["fc.weight"] = np.zeros((len(classes), weights["fc.weight"].shape[1]), np.float32)
    params["fc.bias"] = np.zeros(len(classes), np.float32)
    # The new last layer has everything to learn, and the others little.
    kinds = {name: name.startswith("fc.") for name in params}
    optimizer = optax.partition({True: optax.adam(3e-3), False: optax.adam(3e-5)}, kinds)
    state, step = optimizer.init(params), trainer(statistics, optimizer)

    for _ in (bar := trange(args.steps, desc="training", unit="step")):
        batch = batch_of(training[i] for i in rng.integers(len(training), size=args.batch))
        params, state, loss = step(params, state, *batch)
        bar.set_postfix(loss=f"{loss:.3f}")
    weights, predict = params | statistics, jax.jit(network)
    if held_out:
        right = sum(predict(weights, batch_of([e])[0]).argmax() == e[1] for e in held_out)
        print(f"{right} of {len(held_out)} held-out images are classified correctly.")
    if args.output:
        save_file(jax.tree.map(np.asarray, weights), args.output / "model.safetensors")
        (args.output / "config.json").write_text(json.dumps({"id2label": dict(enumerate(classes))}))
    print(jaxconv.profile(step, params, state, *batch))


if __name__ == "__main__":
    main()
