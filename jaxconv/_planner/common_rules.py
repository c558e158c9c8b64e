"""Rules and conditions that hold on every platform."""

import math

import jax
from jax import lax

from jaxconv._planner.rule import Rule
from jaxconv._spec import dtypes
from jaxconv._spec.problem import PASSES, Task

PATCHES = Rule("im2col", "a copy of windows", lambda p: p.op not in PASSES)
HOLES = Rule("polyphase", "it skips the holes in a dilated input", lambda p: p.geometry.inflated)
SPLIT_IMAGES = Rule(
    "xla", "XLA exchanges the halos of a split image", lambda p: p.target.split_images
)


def winograd_is_accurate(p: Task) -> bool:
    """Whether its error stays within 1e-5 of the largest values nearby."""
    return (
        p.operand_dtype == p.accumulator == dtypes.FLOAT32
        and min(p.channels, p.features) >= 32
        # The error grows with the length of a sum over channels, and over taps that are not tiled.
        and max(p.channels, p.features) * math.prod(p.geometry.kernel[:-2]) <= 512
        and _default_precision(p)
    )


def fft_suits(p: Task) -> bool:
    """It wins only for many taps. Before JAX 0.12, XLA all-gathers a batch to transform it."""
    return (
        p.geometry.taps >= 64
        and (p.target.devices == 1 or jax.__version_info__ >= (0, 12))
        and _default_precision(p)
    )


def _default_precision(p: Task) -> bool:
    return p.precision in (lax.Precision.DEFAULT, (lax.Precision.DEFAULT,) * 2)
