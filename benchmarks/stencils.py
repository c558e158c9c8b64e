"""Times a star stencil and three uses of `scan_windows` against slices written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jaxconv
from benchmarks import timing
from jaxconv.compat import ndimage

P = functools.partial


def by_hand(fn, carry, x, kernel_size, taps=None):
    """What `scan_windows` does with `padding="SAME"`, as a Python loop over slices."""
    rank, outs = len(kernel_size), []
    padded = jnp.pad(x, [(k // 2, k // 2) for k in kernel_size] + [(0, 0)] * (x.ndim - rank))
    for tap in range(np.prod(kernel_size)) if taps is None else taps:
        corner = np.unravel_index(tap, kernel_size)
        carry, out = fn(carry, padded[*(slice(i, i + n) for i, n in zip(corner, x.shape))], tap)
        outs.append(out)
    return carry, None if out is None else jnp.stack(outs)


def star(rank, reach):
    """Random weights on the axes through the centre, and zeros elsewhere."""
    on_axes = (np.indices((2 * reach + 1,) * rank) != reach).sum(0) <= 1
    return on_axes * np.random.default_rng(0).random(on_axes.shape, np.float32) / on_axes.sum()


def stencil(weights, steps):
    def hand(u):
        add = lambda total, pixels, tap: (total + weights.flat[tap] * pixels, None)  # noqa: E731
        return by_hand(add, 0, u, weights.shape, np.flatnonzero(weights))[0]

    ours = P(ndimage.correlate, weights=weights, mode="constant")
    return [
        P(lambda f, u: jax.lax.fori_loop(0, steps, lambda _, u: f(u), u), f) for f in (ours, hand)
    ]


def bilateral(scan, x, size):
    def add(sums, pixels, tap):
        distance = (tap // size - size // 2) ** 2 + (tap % size - size // 2) ** 2
        weight = jnp.exp(-distance / 8 - (pixels - x) ** 2)
        return (sums[0] + weight * pixels, sums[1] + weight), None

    (total, weights), _ = scan(add, (jnp.zeros_like(x),) * 2, x, (size, size))
    return total / weights


def cost_volume(scan, a, b, size):
    return scan(lambda _, pixels, tap: (None, (a * pixels).sum(-1)), None, b, (size, size))[1]


def kernel_per_position(scan, x, kernels, size):
    def add(total, pixels, tap):
        return total + kernels[tap] * pixels, None

    return scan(add, jnp.zeros_like(x), x, (size, size))[0]


def scanned(f, size):
    return [P(f, scan, size=size) for scan in (P(jaxconv.scan_windows, padding="SAME"), by_hand)]


IMAGE = (1024, 1024, 1)
CASES = {
    "star of 5 taps, 1024x1024": (stencil(star(2, 1), 1), [IMAGE[:2]]),
    "star of 25 taps, 128x128x128": (stencil(star(3, 4), 1), [(128,) * 3]),
    "star of 25 taps, 48x48x48, 10 steps": (stencil(star(3, 4), 10), [(48,) * 3]),
    "bilateral 5x5, 1024x1024": (scanned(bilateral, 5), [IMAGE]),
    "cost volume 9x9, 96x128x64": (scanned(cost_volume, 9), [(96, 128, 64)] * 2),
    "kernel per position 5x5, 1024x1024": (scanned(kernel_per_position, 5), [IMAGE, (25, *IMAGE)]),
}


def with_gradients(f, *arrays):
    y, pull_back = jax.vjp(f, *arrays)
    return y, pull_back(y)


def main(cases=CASES, rounds=7):
    rng = np.random.default_rng(0)
    rows = [["", "ms", "vs slices", "with gradients, ms", "vs slices", "MB", "slices', MB"]]
    for name, (functions, shapes) in tqdm(cases.items(), unit="case"):
        arrays, row = [jnp.asarray(rng.random(shape, np.float32)) for shape in shapes], [name]
        for wrap in (P, P(P, with_gradients)):
            programs = [jax.jit(wrap(f)).lower(*arrays).compile() for f in functions]
            calls = dict(zip(["jaxconv", "slices"], (P(each, *arrays) for each in programs)))
            timing.check_agreement(
                name, {k: f() for k, f in calls.items()}, timing.float32_tolerance()
            )
            ms = timing.race(calls, rounds)
            row += [ms["jaxconv"], ms["slices"] / ms["jaxconv"]]
        rows.append(row + [each.memory_analysis().temp_size_in_bytes / 1e6 for each in programs])
    timing.show(rows)


if __name__ == "__main__":
    main()
