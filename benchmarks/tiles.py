"""What `map_tiles` adds to a small U-Net, and how tiling and streaming grow with their input."""

import functools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from benchmarks import streaming, timing

P = functools.partial
CHANNELS, WIDTH = 4, 8
KERNELS = [
    (3, 3, 3, CHANNELS, WIDTH),
    (2, 2, 2, WIDTH, 2 * WIDTH),
    (3, 3, 3, 2 * WIDTH, 2 * WIDTH),
    (2, 2, 2, WIDTH, 2 * WIDTH),
    (3, 3, 3, WIDTH, 3),
]


def unet(kernels, x):
    first, down, middle, up, last = kernels
    skip = jax.nn.relu(jaxconv.conv(x, first, padding="SAME"))
    h = jax.nn.relu(jaxconv.conv(skip, down, stride=2))
    h = jax.nn.relu(jaxconv.conv(h, middle, padding="SAME"))
    return jaxconv.conv(skip + jaxconv.conv_transpose(h, up, stride=2), last, padding="SAME")


def tiled(tile, kernels, x):
    return jaxconv.map_tiles(P(unet, kernels), x, (tile,) * 3, overlap=tile // 2)


def alone(count, kernels, tiles):
    """The network's own time: `count` runs in one program, with nothing cut or blended."""
    like = jax.eval_shape(unet, kernels, tiles[0])
    return jax.lax.fori_loop(
        0, count, lambda i, _: unet(kernels, tiles[i % 2]), jnp.zeros_like(like)
    )


def compiled(f, *arrays):
    """The call, the seconds to trace and compile it, and its megabytes of temporaries."""
    jax.clear_caches()
    start = time.perf_counter()
    program = jax.jit(f).lower(*arrays).compile()
    seconds = time.perf_counter() - start
    return P(program, *arrays), seconds, program.memory_analysis().temp_size_in_bytes / 1e6


def compare(programs, rounds):
    ms = timing.race({name: call for name, (call, _, _) in programs.items()}, rounds)
    return [[name, ms[name], seconds, mb] for name, (_, seconds, mb) in programs.items()]


def main(volume=(240, 240, 155), tile=96, layers=streaming.ENCODER, rounds=3):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32) / 8)

    def tile_count(size, tile):
        return math.prod(1 + math.ceil((n - tile) / (tile // 2)) for n in size)

    kernels, count = [normal(*shape) for shape in KERNELS], tile_count(volume, tile)
    programs = {
        f"U-Net on {count} tiles": (P(alone, count), normal(2, 1, tile, tile, tile, CHANNELS)),
        "map_tiles": (P(tiled, tile), normal(*volume, CHANNELS)),
    }
    rows = compare({name: compiled(f, kernels, x) for name, (f, x) in programs.items()}, rounds)

    small, weights = max(tile // 3, 4), [normal(*layer.kernel) for layer in layers]
    sizes = [(n * small, 2 * small, 2 * small) for n in (4, 40)]
    programs = {
        f"map_tiles, {tile_count(size, small)} small tiles": compiled(
            P(tiled, small), kernels, normal(*size, CHANNELS)
        )
        for size in sizes
    }
    for n in (100, 1000):
        chunks = normal(n, 1, layers[0].steps, layers[0].channels)
        encode = P(streaming.stream, streaming.by_jaxconv, layers)
        programs[f"encoder, {n} chunks"] = compiled(encode, weights, chunks)
    rows += compare(programs, rounds)
    timing.show([["program", "ms", "compiling, s", "temporaries, MB"], *rows])


if __name__ == "__main__":
    main()
