"""The matrix that resamples one axis. It is built in NumPy, while JAX traces."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import sparse  # type: ignore[import-untyped]

Filter = Callable[[np.ndarray], np.ndarray]  # From distances in pixels to weights.

_MOST_WEIGHTS = 2**26


@dataclasses.dataclass(frozen=True, eq=False)
class Band:
    """`y[i] = sum(matrix[i, j] * x[j])`. An output does not read a pixel whose weight is zero."""

    matrix: sparse.csr_array = dataclasses.field(repr=False)

    @classmethod
    def of(cls, size: int, pixels: np.ndarray, weights: np.ndarray) -> "Band":
        """From a row of each for every output. A pixel beyond an edge stands for that edge."""
        outputs = np.indices(pixels.shape)[0]
        entries = np.where(abs(weights) > 1e-12, weights, 0).ravel()  # sin(pi) is not quite zero.
        places = outputs.ravel(), pixels.clip(0, size - 1).ravel()
        matrix = sparse.csr_array((entries, places), (len(pixels), size))
        matrix.eliminate_zeros()
        return cls(matrix)

    @property
    def out(self) -> int:
        return self.matrix.shape[0]

    @property
    def size(self) -> int:
        return self.matrix.shape[1]

    @property
    def counts(self) -> np.ndarray:
        """How many pixels each output reads."""
        return np.diff(self.matrix.indptr)

    @property
    def taps(self) -> int:
        """The most pixels that one output reads."""
        return max(int(self.counts.max()), 1)

    @property
    def copies(self) -> bool:
        """Whether every output is a copy of one pixel."""
        return self.taps == 1 and self.matrix.nnz == self.out and (self.matrix.data == 1).all()

    @functools.cached_property
    def transposed(self) -> "Band":
        return Band(self.matrix.T.tocsr())

    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Pixels and weights, both `(taps, out)`. A spare tap repeats a pixel, with weight zero."""
        m = self.matrix
        entry, stop = m.indptr[:-1] + np.arange(self.taps)[:, None], m.indptr[1:]
        kept = np.minimum(entry, stop - 1)
        return m.indices[kept].astype(np.int32), np.where(entry < stop, m.data[kept], 0)


def outputs(out: int, dtype: type = np.int64) -> np.ndarray:
    """The number of each output."""
    check_size(out)
    return np.arange(out).astype(dtype)


def centres(outputs: np.ndarray, scale: np.floating) -> np.ndarray:
    """Where `outputs` lie among the pixels. It rounds once, as a fused multiply-add does."""
    return ((outputs + 0.5).astype(float) * scale - 0.5).astype(outputs.dtype)


def _runs(starts: np.ndarray, taps: int) -> np.ndarray:
    check_size(len(starts), taps)
    return starts.astype(np.int64)[:, None] + np.arange(taps)


def check_size(out: int, taps: int = 1) -> None:
    if out * taps > _MOST_WEIGHTS:
        raise ValueError(
            f"resampling an axis to {out:,} values needs a table of {out * taps:,} weights, and "
            f"the limit is {_MOST_WEIGHTS:,}. Resample a long signal in pieces."
        )


def nearest(size: int, positions: np.ndarray) -> Band:
    """Each output copies the pixel that holds its position. Pixel `j` lies from `j` to `j + 1`."""
    return Band.of(size, _runs(np.floor(positions), 1), np.ones((len(positions), 1)))


def sums(size: int, starts: np.ndarray, stops: np.ndarray) -> Band:
    """Each output is the sum of the pixels from its start up to its stop."""
    pixels = _runs(starts, int((stops - starts).max()))
    return Band.of(size, pixels, 1.0 * (pixels < stops[:, None]))


def boxes(size: int, starts: np.ndarray, stops: np.ndarray) -> Band:
    """Each output is the mean from its start to its stop, which may lie within pixels."""
    pixels = _runs(np.floor(starts), int((np.ceil(stops) - np.floor(starts)).max()))
    overlap = np.minimum(stops[:, None], pixels + 1) - np.maximum(starts[:, None], pixels)
    return _normalised(size, pixels, overlap.clip(0) * (pixels < size))


def filtered(
    size: int, centres: np.ndarray, name: str, stretch: float = 1, repeat_edge: bool = False
) -> Band:
    """Each output is a weighted mean around its centre. Pixel `j` is centred on `j`.

    Args:
        name: One of `FILTERS`.
        stretch: By how much the filter is widened, so that shrinking does not alias.
        repeat_edge: Whether the edge pixels go on outward. If not, only the image counts.
    """
    radius, weigh = FILTERS[name]
    reach = radius * stretch
    pixels = _runs(np.ceil(centres.astype(float) - reach), math.ceil(2 * reach))
    distances = abs(pixels - centres[:, None]) / stretch
    counts = (distances < radius) & (repeat_edge | (pixels >= 0) & (pixels < size))
    return _normalised(size, pixels, np.where(counts, weigh(distances), 0))


def _normalised(size: int, pixels: np.ndarray, weights: np.ndarray) -> Band:
    totals = weights.sum(1, keepdims=True)
    return Band.of(size, pixels, weights / np.where(totals == 0, 1, totals))


def _cubic(a: float) -> Filter:
    """Keys's cubic, whose slope at a distance of one pixel is `a`."""
    return lambda d: (d - 1) * np.where(d < 1, (a + 2) * d**2 - d - 1, a * (d - 2) ** 2)


FILTERS: dict[str, tuple[int, Filter]] = {
    "linear": (1, lambda d: 1 - d),
    "cubic": (2, _cubic(-0.5)),
    "sharp cubic": (2, _cubic(-0.75)),
    "lanczos3": (3, lambda d: np.sinc(d) * np.sinc(d / 3)),
    "lanczos5": (5, lambda d: np.sinc(d) * np.sinc(d / 5)),
}
