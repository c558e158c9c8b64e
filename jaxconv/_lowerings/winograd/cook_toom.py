"""The matrices of Winograd's minimal filtering, by Cook-Toom interpolation."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

# Mixing 1/2 with -2 halves the rounding error of the usual +-2. With more points than these, and
# the one at infinity, the error passes 1e-5 in float32.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)
MAX_TILE = len(_POINTS) + 1


class Transforms(NamedTuple):
    """`y = output.T @ ((kernel @ w) * (input @ x))` for one tile."""

    input: np.ndarray
    kernel: np.ndarray
    output: np.ndarray


def _one_axis(outputs: int, taps: int) -> Transforms:
    points = np.array(_POINTS[: outputs + taps - 2])
    others = [np.delete(points, i) for i in range(len(points))]

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's numerators go to the input, where they are exact, and denominators to the kernel.
    numerators = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    denominators = [np.prod(point - roots) for point, roots in zip(points, others)]
    return Transforms(
        np.vstack([*numerators, polynomial.polyfromroots(points)]),
        evaluation(taps) / np.array([*denominators, 1])[:, None],
        evaluation(outputs),
    )


def transforms(axes: list[tuple[int, int]]) -> Transforms:
    """For row-major tiles over several axes, each given as `(outputs, taps)`."""
    per_axis = [_one_axis(*axis) for axis in axes]
    return Transforms(*(functools.reduce(np.kron, matrices) for matrices in zip(*per_axis)))
