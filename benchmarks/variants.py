"""Times a few layers in other dtypes, channels first and per example, against lax."""

import functools

import jax
import jax.numpy as jnp
from tqdm import tqdm

from benchmarks import contenders, timing

LAYERS = ("resnet_3x3_28", "resnet_3x3_s2", "depthwise_3x3_s2", "whisper_s2", "dcgan_up")


def per_example(f):
    def step(x, kernel, dy):
        return contenders.training_step(f)(x[None], kernel, dy[None])

    return jax.vmap(step, (0, None, 0))


def forward(f):
    return lambda x, kernel, dy: f(x, kernel)


def promoting(f):
    return lambda x, kernel: f(*(a.astype(jnp.result_type(x, kernel)) for a in (x, kernel)))


def speedup(layer, dtype="float32", step=contenders.training_step, rounds=3, exact=True, **options):
    arrays = layer.arrays()
    if options.get("layout") == "channels_first":
        arrays = contenders.channels_first(*arrays)
    if dtype.endswith("int8"):
        arrays = [(20 * a).clip(-127, 127) for a in arrays]
    tolerance = timing.tolerance(dtype)
    with jax.enable_x64(dtype == "float64"):
        by_lax = contenders.by_lax(layer, **options)
        if dtype == "uint8":
            # With an int8 kernel. lax takes one type, so it gets their common one.
            arrays = [
                jnp.asarray(arrays[0] + 128, dtype),
                *(jnp.asarray(a, "int8") for a in arrays[1:]),
            ]
            by_lax = promoting(by_lax)
        else:
            arrays = [jnp.asarray(a, dtype) for a in arrays]
        functions = {
            "lax": by_lax,
            "jaxconv": contenders.by_jaxconv(layer, exact=exact, **options),
        }
        calls = {
            name: functools.partial(jax.jit(step(f)), *arrays) for name, f in functions.items()
        }
        timing.check_agreement(layer.name, {name: f() for name, f in calls.items()}, tolerance)
        ms = timing.race(calls, rounds)
    return ms["lax"] / ms["jaxconv"]


VARIANTS = {
    "float32": {},
    "exact=False": {"exact": False},
    "bfloat16": {"dtype": "bfloat16"},
    "float64": {"dtype": "float64"},
    "int8, forward": {"dtype": "int8", "step": forward, "preferred_element_type": "int32"},
    "uint8 by int8, forward": {
        "dtype": "uint8",
        "step": forward,
        "preferred_element_type": "int32",
    },
    "channels first": {"layout": "channels_first"},
    "vmap(grad)": {"step": per_example},
}


def main(layers=None, rounds=3):
    layers = layers or [contenders.sized(e) for e in contenders.read_layers() if e.name in LAYERS]
    variants = VARIANTS
    if jax.default_backend() != "cpu":  # There, lax lacks some of these types.
        variants = {name: v for name, v in VARIANTS.items() if v.get("dtype") in (None, "bfloat16")}
    rows = [
        [layer.name, *(speedup(layer, rounds=rounds, **each) for each in variants.values())]
        for layer in tqdm(layers, unit="layer")
    ]
    timing.show([["speed-up over lax", *variants], *rows])


if __name__ == "__main__":
    main()
