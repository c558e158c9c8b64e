"""Random problems for the property tests. Hypothesis draws the seed."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies

from tests.helpers import random
from tests.reference import Windows

MODES = ["zeros", "reflect", "symmetric", "replicate", "circular"]

seeds = strategies.integers(0, 2**32)


def pick(rng, options):
    return options[rng.integers(len(options))]


def named_padding(name, n, span, s):
    total = max((math.ceil(n / s) - 1) * s + span - n, 0)
    return {
        "VALID": (0, 0),
        "SAME": (total // 2, (total + 1) // 2),
        "SAME_LOWER": ((total + 1) // 2, total // 2),
        "CAUSAL": (span - 1, 0),
        "FULL": (span - 1, span - 1),
    }[name]


def draw_axis(rng, rank, name, algorithm, first):
    while True:
        k = int(rng.integers(1, 6 if rank < 3 else 4))
        s, d = pick(rng, [1, 1, 2, 3]), pick(rng, [1, 1, 2, 3])
        if algorithm == "reshape":
            s, d = k + pick(rng, [0, 0, 1]), 1
        if "winograd" in algorithm:
            k, s = max(k, 2) if first else k, 1
        n, span = int(rng.integers(1, [24, 12, 7, 5][rank - 1])), (k - 1) * d + 1
        pair = tuple(map(int, rng.integers(-2, 7 if rank < 3 else 3, 2)))
        pair = named_padding(name, n, span, s) if name else pair
        if n + sum(pair) >= span:
            return n, k, s, d, pair


class Case(NamedTuple):
    windows: Windows
    batch: tuple
    options: dict

    @classmethod
    def draw(cls, rng, rank, algorithm="auto"):
        name = pick(rng, ["VALID", "SAME", "SAME_LOWER", "CAUSAL", None, None, None])
        axes = [draw_axis(rng, rank, name, algorithm, axis == 0) for axis in range(rank)]
        modes = pick(rng, [("zeros",) * rank, tuple(pick(rng, MODES) for _ in axes)])
        windows = Windows(*zip(*axes), modes)
        options = {
            "stride": windows.stride,
            "padding": name or windows.padding,
            "dilation": windows.dilation,
            "padding_mode": modes,
            "layout": pick(rng, ["channels_last", "channels_first"]),
        }
        return cls(windows, pick(rng, [(), (1,), (3,), (5,), (2, 3)]), options)

    @property
    def channels_first(self):
        return self.options["layout"] == "channels_first"

    def values(self, rng, spatial, channels, dtype):
        return random(rng, (math.prod(self.batch), *spatial, channels), dtype)

    def image(self, a):
        """From the reference's form to the case's batch shape and layout."""
        a = np.moveaxis(a, -1, 1) if self.channels_first else a
        return a.reshape(*self.batch, *a.shape[1:])

    def kernel(self, a):
        return np.moveaxis(a, (-1, -2), (0, 1)) if self.channels_first else a

    def columns(self, a, flatten):
        w, rank = self.windows, len(self.windows.size)
        if self.channels_first:
            a = a.transpose(0, -1, *range(rank + 1, 2 * rank + 1), *range(1, rank + 1))
            return a.reshape(*self.batch, *((-1, *w.out) if flatten else a.shape[1:]))
        return a.reshape(*self.batch, *((*w.out, -1) if flatten else a.shape[1:]))

    def passes(self, arrays):
        """`(y, dx, dkernel)` in the case's form."""
        y, dx, dk = map(np.asarray, arrays)
        return self.image(y), self.image(dx), self.kernel(dk)
