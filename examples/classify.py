"""Classifies a photograph with a pretrained PyTorch ResNet-18, whose weights are used as stored."""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

from jaxconv.compat import torch as F

MODEL = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # timm's repository does not name the ImageNet classes.
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def resnet18(weights, x, F=F):
    """Logits for images of shape (N, 3, H, W), from the functions `conv2d` and `max_pool2d`."""

    def conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        scale, bias, mean, variance = (
            weights[f"{norm}.{name}"][:, None, None]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        y = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return (y - mean) * jax.lax.rsqrt(variance + 1e-5) * scale + bias

    x = F.max_pool2d(jax.nn.relu(conv_norm(x, "conv1", "bn1", stride=2)), 3, 2, 1)
    for block in (f"layer{stage}.{i}" for stage in (1, 2, 3, 4) for i in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        h = jax.nn.relu(conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride == 2:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = jax.nn.relu(x + conv_norm(h, f"{block}.conv2", f"{block}.bn2"))
    return x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def preprocess(photo):
    """The central 95% at 224x224, normalised as in training."""
    photo, white = ImageOps.exif_transpose(photo), 255
    if photo.mode.startswith(("I", "F")):  # Converting deep grey to RGB would clip it or round it.
        photo, white = photo.convert("F"), np.max(photo) or 1
    else:
        photo = photo.convert("RGB")
    pixels = np.atleast_3d(np.asarray(ImageOps.fit(photo, (235, 235)), np.float32))
    pixels = pixels[5:229, 5:229] / np.float32(white)
    return ((pixels - MEAN) / STD).transpose(2, 0, 1)[None]


def locate(source, name):
    return Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="your own photograph (default: a cat)")
    parser.add_argument(
        "--model", default=MODEL, help="a Hugging Face name, or a folder with model.safetensors"
    )
    parser.add_argument(
        "--labels",
        help="a Hugging Face name, or a folder, whose config.json has id2label (default: "
        f"{LABELS}; for a model from a folder, classes are numbered and nothing is downloaded)",
    )
    args = parser.parse_args(argv)
    labels = args.labels or (None if Path(args.model).is_dir() else LABELS)
    try:
        photo = Image.open(args.image) if args.image else Image.fromarray(skimage.data.chelsea())
        weights = load_file(locate(args.model, "model.safetensors"))
        names = json.loads(locate(labels, "config.json").read_text())["id2label"] if labels else {}
    except (OSError, ValueError) as error:
        parser.error(str(error))

    probabilities = np.asarray(jax.nn.softmax(jax.jit(resnet18)(weights, preprocess(photo))[0]))
    for i in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[i]:6.1%}  {names.get(str(i), f'class {i}')}")


if __name__ == "__main__":
    main()
