"""Compiles training steps for an H100, which need not be there, and shows them beside lax's.

It needs jax[cuda13-local] and the CUDA toolkit's ptxas. Nothing is run or timed. It fails if a
program has more loops than lax's, if a layer calls cuDNN as lax does not, or if a program with all
of lax's calls to cuDNN has more kernels or bytes.
"""

import argparse
import functools
import os
import statistics
from collections import Counter
from importlib import metadata

import jax
import numpy as np
from jax.experimental import topologies
from tqdm import tqdm

import jaxconv
from benchmarks import contenders, patches, pooling, timing, variants
from benchmarks.networks.models import MODELS
from benchmarks.networks.work import Work
from benchmarks.programs import Program

# The card as XLA's compiler sees it.
LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
CONFIG = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in LIMITS.items())} }}
"""


@functools.cache
def mesh(devices):
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # The compiler needs no CUDA library.
    cards = topologies.get_topology_desc(
        "", "cuda", topology=f"1x1x{devices}", target_config=CONFIG
    )
    return jax.sharding.Mesh(cards.devices, "batch")


def operand(shape, dtype, devices=1, split=False):
    sharding = jax.NamedSharding(mesh(devices), jax.P("batch") if split else jax.P())
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def program(f, *operands):
    return Program.of(jax.jit(f).lower(*operands).compile())


def compare(layer, dtype, layout="channels_last", devices=1, per_example=False, algorithm="auto"):
    """Our training step, lax's, and our calls to cuDNN that lax has no match for."""
    shapes = layer.shapes()
    if layout == "channels_first":
        views = (np.broadcast_to(0, shape) for shape in shapes)
        shapes = [a.shape for a in contenders.channels_first(*views)]
    operands = [operand(s, dtype, devices, split) for s, split in zip(shapes, (True, False, True))]
    step = variants.per_example if per_example else contenders.training_step
    ours = program(
        step(contenders.by_jaxconv(layer, layout=layout, algorithm=algorithm)), *operands
    )
    theirs = program(step(contenders.by_lax(layer, layout)), *operands)
    calls = Counter(theirs.convolutions)
    if layer.op == "deconv":  # Its gradients are the passes of the layer that it transposes.
        forward = contenders.by_lax(layer.transposed(), layout)
        calls += Counter(program(step(forward), *operands[::-1]).convolutions)
    return ours, theirs, list(Counter(ours.convolutions) - calls)


def compare_patches(dtype, shape=(64, 32, 56, 56)):
    for layout in ("channels_last", "channels_first"):
        size = shape if layout == "channels_first" else (shape[0], *shape[2:], shape[1])
        x = operand(size, dtype)
        functions = patches.functions(x, layout)
        columns = operand(jax.eval_shape(functions["im2col"]["lax"], x).shape, dtype)
        for (name, pair), a in zip(functions.items(), (x, columns)):
            yield f"{name}, {layout}", (program(pair["jaxconv"], a), program(pair["lax"], a), [])


# name: (shape, kernel, stride), channels last
POOLS = {
    "2x2": ((64, 112, 112, 32), (2, 2), (2, 2)),
    "3x3 s2": ((64, 112, 112, 64), (3, 3), (2, 2)),
    "5x5 s1": ((64, 20, 20, 256), (5, 5), (1, 1)),
    "13x13 s1": ((64, 20, 20, 128), (13, 13), (1, 1)),
    "101x101 s1": ((4, 256, 256, 1), (101, 101), (1, 1)),
    "8x8": ((64, 64, 64, 32), (8, 8), (8, 8)),
    "global 7x7": ((64, 7, 7, 512), (7, 7), (7, 7)),
    "global 56x56": ((64, 56, 56, 64), (56, 56), (56, 56)),
    "1,024 points": ((32, 1024, 1024), (1024,), (1024,)),
    "400 samples s160": ((32, 16_000, 40), (400,), (160,)),
    "3x3x3 s2": ((4, 32, 56, 56, 32), (3, 3, 3), (2, 2, 2)),
}
NETWORKS = ["ResNet-18", "U-Net", "Equinox ResNet-18"]


def compare_pools(dtype, layout):
    """For each pool's training step: its name, and the programs of `swap`, our own and lax's."""
    for name, (shape, kernel, stride) in POOLS.items():
        shape = shape if layout == "channels_last" else (shape[0], shape[-1], *shape[1:-1])
        options = {"kernel_size": kernel, "stride": stride, "padding": "SAME", "layout": layout}
        for kind, pool in {"max": jaxconv.max_pool, "mean": jaxconv.avg_pool}.items():
            plain = functools.partial(pooling.lax_pool, **options, mean=kind == "mean")
            x = operand(shape, dtype)
            dy = operand(jax.eval_shape(plain, x).shape, dtype)
            pools = jaxconv.swap(plain), functools.partial(pool, **options), plain
            yield (
                f"{kind} {name}",
                *(program(functools.partial(pooling.train, f), x, dy) for f in pools),
            )


def compare_network(name):
    """A training step with each line, and plain. Calls to cuDNN may have other axis orders."""
    model = MODELS[name]
    work = Work(model._replace(batch=model.batch * contenders.ACCELERATOR_BATCH), training=True)
    operands = jax.tree.map(lambda a: operand(a.shape, a.dtype), work.arguments)
    with jax.default_device(mesh(1).devices.item()):  # `swap` asks for it.
        swapped, plain = (program(work.program(f), *operands) for f in (jaxconv.swap, lambda f: f))
    with contenders.installed():
        installed = program(work.program(lambda f: f), *operands)
    return {f"swap, {name}": (swapped, plain, []), f"install, {name}": (installed, plain, [])}


def faults(ours, theirs, foreign):
    if ours.gathers < theirs.gathers:  # The bytes between devices are far dearer.
        return []
    counts = ["loops", "gathers"]
    if len(ours.convolutions) == len(theirs.convolutions):  # Otherwise only a timing can tell.
        counts += ["kernels", "bytes"]
    more = [f"more {name}" for name in counts if getattr(ours, name) > getattr(theirs, name)]
    return more + [f"another call: {call}" for call in foreign]


def report(results):
    rows = [
        ["layer", "calls to cuDNN", "kernels", "MB moved", "MB of temporaries", "bytes / lax's"]
    ]
    for name, (ours, theirs, _) in results.items():
        counts = [
            (len(p.convolutions), p.kernels, round(p.bytes / 1e6), round(p.temporaries / 1e6))
            for p in (ours, theirs)
        ]
        rows.append([name, *map("{} ({})".format, *counts), ours.bytes / theirs.bytes])
    mean = statistics.geometric_mean(row[-1] for row in rows[1:])
    return timing.table([*rows, ["geometric mean", "", "", "", "", mean]])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    contenders.add_layer_arguments(parser)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--layout", default="channels_last")
    parser.add_argument("--devices", type=int, default=1, help="split the batch over this many")
    parser.add_argument("--per-example", action="store_true", help="compile vmap(grad)")
    parser.add_argument("--algorithm", default="auto")
    args = parser.parse_args(argv)
    layers = contenders.chosen_layers(parser, args, contenders.ACCELERATOR_BATCH)

    options = args.dtype, args.layout, args.devices, args.per_example, args.algorithm
    results = {layer.name: compare(layer, *options) for layer in tqdm(layers, unit="layer")}
    print(f"Compiled for an H100 and not run: {args.dtype}, JAX {metadata.version('jax')}.")
    print(f"In brackets: lax.\n\n{report(results)}\n")
    copies = dict(compare_patches(args.dtype))
    print(f"{report(copies)}\n")
    swapped, own = {}, {}
    for name, *programs, plain in tqdm(compare_pools(args.dtype, args.layout), unit="pool"):
        swapped[f"swap, {name}"], own[name] = ((each, plain, []) for each in programs)
    for name in tqdm(NETWORKS, unit="model"):
        swapped |= compare_network(name)
    print(f"{report(swapped)}\n\n{report(own)}")
    held = results | copies | swapped
    found = [f"{name}: {fault}" for name, each in held.items() for fault in faults(*each)]
    # Our own pools keep rules for NaNs and padding that lax's break, which may cost a kernel.
    found += [
        f"{name}: a loop" for name, (ours, plain, _) in own.items() if ours.loops > plain.loops
    ]
    if found and args.algorithm == "auto":
        raise SystemExit("\n".join(["Behind lax:", *found]))


if __name__ == "__main__":
    main()
