"""Oracles that share no code with the library: NumPy loops, and lax on a padded input.

Everything is channels last, with one batch axis and explicit `(low, high)` padding.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

NUMPY_MODES = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}


class Windows(NamedTuple):
    size: tuple
    kernel: tuple
    stride: tuple
    dilation: tuple
    padding: tuple
    modes: tuple

    def sources(self):
        """Per axis, the input position behind each padded position, or -1 for a zero."""
        for n, (lo, hi), mode in zip(self.size, self.padding, self.modes):
            grown = np.pad(
                np.arange(1, n + 1), (max(lo, 0), max(hi, 0)), NUMPY_MODES.get(mode, mode)
            )
            yield grown[max(-lo, 0) : len(grown) - max(-hi, 0)] - 1

    @property
    def out(self):
        axes = zip(self.sources(), self.kernel, self.stride, self.dilation)
        return tuple(len(range(0, len(line) - (k - 1) * d, s)) for line, k, s, d in axes)

    def reads(self):
        """Yields `(window, tap, pixel)` for every tap that lands on the input."""
        sources = list(self.sources())
        for window in np.ndindex(self.out):
            for tap in np.ndindex(self.kernel):
                axes = zip(sources, window, tap, self.stride, self.dilation)
                pixel = tuple(line[o * s + t * d] for line, o, t, s, d in axes)
                if min(pixel) >= 0:
                    yield window, tap, pixel


def widen(a):
    a = np.asarray(a)
    if a.dtype.kind in "biu":
        return a.astype(np.int64)
    return a.astype(np.complex128 if a.dtype.kind == "c" else np.float64)


def im2col(x, w, fill=0):
    columns = np.full((len(x), *w.out, *w.kernel, x.shape[-1]), fill, x.dtype)
    for window, tap, pixel in w.reads():
        columns[:, *window, *tap] = x[:, *pixel]
    return columns


def col2im(columns, w):
    columns = widen(columns)
    x = np.zeros((len(columns), *w.size, columns.shape[-1]), columns.dtype)
    for window, tap, pixel in w.reads():
        x[:, *pixel] += columns[:, *window, *tap]
    return x


def passes(x, kernel, dy, w, groups=1):
    """The result, the input gradient and the kernel gradient."""
    x, kernel, dy = widen(x), widen(kernel), widen(dy)
    y, dx, dk = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(kernel)
    c, o = x.shape[-1] // groups, dy.shape[-1] // groups
    for window, tap, pixel in w.reads():
        for g in range(groups):
            cs, os = slice(g * c, (g + 1) * c), slice(g * o, (g + 1) * o)
            y[:, *window, os] += x[:, *pixel, cs] @ kernel[*tap, :, os]
            dx[:, *pixel, cs] += dy[:, *window, os] @ kernel[*tap, :, os].T
            dk[*tap, :, os] += x[:, *pixel, cs].T @ dy[:, *window, os]
    return y, dx, dk


def lax_conv(x, kernel, stride=None, padding="VALID", dilation=None, groups=1):
    rank = kernel.ndim - 2
    spatial = "ABDE"[:rank]
    numbers = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    return lax.conv_general_dilated(
        x, kernel, stride or (1,) * rank, padding, None, dilation, numbers, groups
    )


def lax_conv_on(x, kernel, w, groups=1):
    """Pads first, since lax has no modes and is wrong for some negative padding."""
    for axis, line in enumerate(w.sources(), 1):
        x = jnp.take(x, np.where(line < 0, x.shape[axis], line), axis, mode="fill", fill_value=0)
    return lax_conv(x, kernel, w.stride, "VALID", w.dilation, groups)
