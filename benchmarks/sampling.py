"""Times `compat.torch.grid_sample` against PyTorch's, forward and with both gradients."""

import functools

import jax
import numpy as np

from benchmarks import contenders, timing
from benchmarks.beside_scipy import GROWTH, array, growth
from jaxconv.compat import torch as F

# the input's shape, and the mode
WARPS = [
    ((4, 3, 256, 256), "bilinear"),
    ((4, 16, 128, 128), "bilinear"),
    ((4, 64, 64, 64), "bilinear"),
    ((4, 256, 32, 32), "bilinear"),
    ((1, 3, 1024, 1024), "bilinear"),
    ((4, 3, 256, 256), "bicubic"),
    ((2, 4, 64, 64, 64), "bilinear"),
]


def arrays(shape):
    """An image, a grid that turns it and shakes it by a pixel or two, and a cotangent."""
    rng, rank = np.random.default_rng(0), len(shape) - 2
    theta = np.eye(rank, rank + 1) + 0.1 * rng.standard_normal((shape[0], rank, rank + 1))
    grid = np.asarray(F.affine_grid(theta.astype("float32"), shape))
    x, dy = rng.standard_normal((2, *shape), np.float32)
    return x, grid + rng.standard_normal(grid.shape, np.float32) * 2 / shape[-1], dy


def torch_calls(torch, mode, given):
    x, grid, dy = (torch.tensor(a, requires_grad=True) for a in given)
    f = functools.partial(torch.nn.functional.grid_sample, x, grid, mode, align_corners=False)

    def train():
        y = f()
        return [a.detach().numpy() for a in (y, *torch.autograd.grad(y, (x, grid), dy))]

    return {"forward": torch.no_grad()(lambda: f().numpy()), "train": train}


def row(shape, mode, rounds):
    torch, given, cells = contenders.pytorch(), arrays(shape), [f"{shape}, {mode}"]
    ours = contenders.jax_calls(functools.partial(F.grid_sample, mode=mode), given)
    for kind, call in ours.items():
        calls = {"jaxconv": call} | (
            {"PyTorch": torch_calls(torch, mode, given)[kind]} if torch else {}
        )
        # Rounding can move a point across a pixel, where the grid's gradient jumps.
        results = {name: jax.tree.leaves(f())[:2] for name, f in calls.items()}
        timing.check_agreement(shape, results, 1e-3)
        ms = timing.race(calls, rounds)
        cells += [ms["PyTorch"] / ms["jaxconv"] if torch else "-", ms["jaxconv"]]
    return cells


def warp_step(x):
    """A step on the grid that the image's own values shake."""
    grid = (
        F.affine_grid(np.eye(2, 3, dtype="f")[None], x.shape) + x[:, :2].transpose(0, 2, 3, 1) / 1e5
    )
    return contenders.training_step(F.grid_sample)(x, grid, x)


def main(warps=WARPS, image=(256, 256), rounds=5):
    header = ["input", "forward, vs PyTorch", "ms", "training, vs PyTorch", "ms"]
    timing.show([header, *(row(shape, mode, rounds) for shape, mode in warps)])
    grown = growth(warp_step, image, lambda size: array((1, 16, *size)), rounds)
    timing.show([GROWTH, ["a step of 16 channels", *grown]])


if __name__ == "__main__":
    main()
