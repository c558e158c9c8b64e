"""The matrix that resamples one axis, as a rule for its rows.

A short axis gets tables, which NumPy builds while JAX traces. For a long one they would dwarf the
signal, so JAX evaluates the same rule, a block of outputs at a time.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from scipy import sparse  # type: ignore[import-untyped]

from jaxconv._spec import ceil_div

Filter = Callable[[Any], Any]  # From distances in pixels to weights.
Place = Callable[[Any], Any]  # From the numbers of outputs to where they lie.

_LONGEST_TABLE = 750_000


@dataclasses.dataclass(frozen=True, eq=False)
class Band:
    """`y[i] = sum(matrix[i, j] * x[j])`. An output does not read a pixel whose weight is zero."""

    size: int
    out: int
    width: int  # How many neighbouring pixels an output may read.
    first: Place = dataclasses.field(repr=False)  # The first of them. It may lie beyond an edge.
    # From outputs `(n,)` and their pixels `(width, n)` to the weights. None makes each a copy.
    weigh: Callable[[Any, Any], Any] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.width > 2**24 or self.out * self.width > 2**30:
            raise ValueError(
                f"resampling from {self.size:,} to {self.out:,} values needs {self.width:,} "
                "weights for each. The limits are 2**24, and 2**30 in all. Resample it in pieces."
            )

    @property
    def is_long(self) -> bool:
        return max(self.out * self.width, self.size) > _LONGEST_TABLE

    def rows(self, outputs: Any) -> tuple[Any, Any]:
        """Pixels and weights, both `(width, n)`. A pixel beyond an edge stands for that edge."""
        xp, first = _xp(outputs), self.first(outputs)  # Few CPUs convert int64 a vector at a time.
        pixels = first.astype(np.int32) + xp.arange(self.width, dtype=np.int32)[:, None]
        weights = self.weigh(outputs, pixels) if self.weigh else xp.ones(pixels.shape)
        # sin(pi) is not quite zero.
        return pixels.clip(0, self.size - 1), xp.where(abs(weights) > 1e-12, weights, 0)

    @functools.cached_property
    def matrix(self) -> sparse.csr_array:
        pixels, weights = self.rows(np.arange(self.out))
        places = np.indices(pixels.shape)[1].ravel(), pixels.ravel()
        matrix = sparse.csr_array((weights.ravel(), places), (self.out, self.size))
        matrix.eliminate_zeros()
        return matrix

    def tables(self, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
        """Pixels and weights, both `(taps, out)`. A spare tap repeats a pixel, with weight zero."""
        m = self.matrix.T.tocsr() if transposed else self.matrix
        taps = max(np.diff(m.indptr).max(), 1)
        entry, stop = m.indptr[:-1] + np.arange(taps)[:, None], m.indptr[1:]
        kept = np.minimum(entry, stop - 1)
        return m.indices[kept].astype(np.int32), np.where(entry < stop, m.data[kept], 0)


def _xp(a: Any) -> Any:
    """NumPy or `jax.numpy`, whichever `a` is from."""
    return a.__array_namespace__()


def centres(scale: np.floating) -> Place:
    """Where the outputs lie among the pixels. It rounds once, as a fused multiply-add does."""
    info = np.finfo(scale)

    def place(i: Any) -> Any:
        wide = (i.astype(scale.dtype) + 0.5).astype(float) * scale - 0.5
        if _xp(i) is not np:  # A GPU skips the rounding of a value that is widened again.
            wide = lax.reduce_precision(wide, info.nexp, info.nmant)
        return wide.astype(scale.dtype)

    return place


def nearest(size: int, out: int, place: Place) -> Band:
    """Each output copies the pixel that holds its place. Pixel `j` lies from `j` to `j + 1`."""
    return Band(size, out, 1, place)


def sums(size: int, out: int) -> Band:
    """Output `i` is the sum from `floor(i * size / out)` up to `ceil((i + 1) * size / out)`."""
    width = ceil_div(size + out - math.gcd(size, out), out)

    def weigh(i: Any, j: Any) -> Any:
        return 1.0 * (j.astype(np.int64) * out < (i.astype(np.int64) + 1) * size)

    return Band(size, out, width, lambda i: i.astype(np.int64) * size // out, weigh)


def boxes(size: int, out: int, scale: np.floating) -> Band:
    """Each output is the mean over `scale` pixels. Its ends may lie within pixels."""

    def start(i: Any) -> Any:
        return i.astype(scale.dtype) * scale

    def weigh(i: Any, j: Any) -> Any:
        low, high = start(i).astype(float), (start(i) + scale).astype(float)
        return _normalised((high.clip(max=j + 1) - low.clip(min=j)).clip(0) * (j < size))

    return Band(size, out, math.ceil(float(scale) + size * np.finfo(scale).eps) + 1, start, weigh)


def filtered(
    size: int, out: int, centre: Place, name: str, stretch: float = 1, repeat_edge: bool = False
) -> Band:
    """Each output is a weighted mean around its centre. Pixel `j` is centred on `j`.

    Args:
        name: One of `FILTERS`.
        stretch: By how much the filter is widened, so that shrinking does not alias.
        repeat_edge: Whether the edge pixels go on outward. If not, only the image counts.
    """
    radius, shape = FILTERS[name]

    def first(i: Any) -> Any:
        return _xp(i).ceil(centre(i).astype(float) - radius * stretch)

    def weigh(i: Any, j: Any) -> Any:
        distances = abs(j - centre(i).astype(float)) / stretch
        weights = shape(distances) * (distances < radius)
        return weights if repeat_edge else _normalised(weights * ((j >= 0) & (j < size)))

    return Band(size, out, math.ceil(2 * radius * stretch), first, weigh)


def _normalised(weights: Any) -> Any:
    totals = weights.sum(0)
    return weights / (totals + (totals == 0))


def _lanczos(radius: int) -> Filter:
    return lambda d: _xp(d).sinc(d) * _xp(d).sinc(d / radius)


def _cubic(a: float) -> Filter:
    """Keys's cubic, whose slope at a distance of one pixel is `a`."""
    return lambda d: (d - 1) * _xp(d).where(d < 1, (a + 2) * d**2 - d - 1, a * (d - 2) ** 2)


FILTERS: dict[str, tuple[int, Filter]] = {
    "linear": (1, lambda d: 1 - d),
    "cubic": (2, _cubic(-0.5)),
    "sharp cubic": (2, _cubic(-0.75)),
    "lanczos3": (3, _lanczos(3)),
    "lanczos5": (5, _lanczos(5)),
}
