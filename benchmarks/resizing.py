"""Times `compat.image.resize` against JAX's in training, and on a frame against its peers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders, timing
from benchmarks.pooling import train
from jaxconv.compat import image
from jaxconv.compat import torch as F

# shape, new height and width, channel axis
MAPS = [
    ((8, 16, 16, 256), (32, 32), -1),
    ((8, 256, 16, 16), (32, 32), 1),
    ((8, 256, 16, 16), (4, 4), 1),
    ((4, 128, 128, 32), (256, 256), -1),
    ((4, 128, 128, 32), (32, 32), -1),
    ((4, 16, 128, 128), (64, 64), 1),
    ((2, 21, 128, 128), (512, 512), 1),
    ((8, 256, 256, 3), (224, 224), -1),
]
FRAMES = [((1080, 1920), size) for size in [(224, 224), (540, 960), (2160, 3840)]]
METHODS = ["nearest", "linear", "cubic", "lanczos3"]
MODES = [("nearest", False), *((m, a) for m in ("bilinear", "bicubic") for a in (False, True))]


def speedup(calls, rounds):
    """Of the first call, over the fastest of the others."""
    timing.check_agreement("resize", {name: call() for name, call in calls.items()}, 1e-3)
    ours, *others = timing.race(calls, rounds).values()
    return min(others) / ours


def training(rng, shape, size, channel_axis, rounds):
    out = (*shape[:2], *size) if channel_axis == 1 else (shape[0], *size, shape[-1])
    x, dy = (jnp.asarray(rng.standard_normal(each, np.float32)) for each in (shape, out))

    def call(module, method):
        f = functools.partial(module.resize, shape=out, method=method)
        return functools.partial(jax.jit(functools.partial(train, f)), x, dy)

    races = ({"jaxconv": call(image, m), "JAX": call(jax.image, m)} for m in METHODS)
    return [f"{shape} to {size}", *(speedup(calls, rounds) for calls in races)]


def frame(rng, given, size, rounds):
    """PyTorch runs in the faster of its two memory formats."""
    torch, x = contenders.pytorch(), rng.standard_normal((1, 3, *given), np.float32)
    tensors = torch.tensor(x), torch.tensor(x).contiguous(memory_format=torch.channels_last)
    row = [f"{given} to {size}"]
    for mode, antialias in MODES:
        options = {"size": size, "mode": mode, "antialias": antialias}
        ours = jax.jit(functools.partial(F.interpolate, **options))
        theirs = functools.partial(torch.nn.functional.interpolate, **options)
        calls = [functools.partial(ours, jnp.asarray(x))]
        calls += [functools.partial(theirs, tensor) for tensor in tensors]
        row.append(speedup(dict(zip(["jaxconv", "PyTorch", "channels last"], calls)), rounds))
    return row


def beside_opencv(cv, rng, given, size, rounds):
    """Channels last, with no antialiasing. OpenCV's cubic is PyTorch's."""
    x, row = rng.standard_normal((*given, 3), np.float32), [f"{given} to {size}"]
    for method, flag in {"linear": cv.INTER_LINEAR, "cubic-pytorch": cv.INTER_CUBIC}.items():
        f = functools.partial(image.resize, shape=(*size, 3), method=method, antialias=False)
        calls = {"jaxconv": functools.partial(jax.jit(f), jnp.asarray(x))}
        calls["OpenCV"] = functools.partial(cv.resize, x, size[::-1], interpolation=flag)
        row.append(speedup(calls, rounds))
    return row


def main(maps=MAPS, frames=FRAMES, rounds=5):
    rng = np.random.default_rng(0)
    timing.show([["training, vs JAX", *METHODS], *(training(rng, *each, rounds) for each in maps)])
    if contenders.pytorch():
        names = [mode + ", antialiased" * antialias for mode, antialias in MODES]
        rows = (frame(rng, *each, rounds) for each in frames)
        print("", timing.table([["an RGB frame, vs PyTorch", *names], *rows]), sep="\n")
    if cv := contenders.peer("cv2"):
        rows = (beside_opencv(cv, rng, *each, rounds) for each in frames)
        print("", timing.table([["an RGB frame, vs OpenCV", "linear", "cubic"], *rows]), sep="\n")


if __name__ == "__main__":
    main()
