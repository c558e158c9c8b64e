"""How a training step's time and memory grow with ten times the batch, or the pixels."""

import dataclasses

from tqdm import tqdm

from benchmarks import contenders, timing

LAYERS = ("resnet_3x3_56", "resnet_3x3_s2", "depthwise_3x3", "dcgan_up")


def sizes(layer):
    extra = 9 * layer.input[0]
    grown = extra // layer.stride[0] if layer.op == "conv" else extra * layer.stride[0]
    taller = {
        "input": [layer.input[0] + extra, *layer.input[1:]],
        "output": [layer.output[0] + grown, *layer.output[1:]],
    }
    return {
        "base": layer,
        "batch": dataclasses.replace(layer, batch=10 * layer.batch),
        "pixels": dataclasses.replace(layer, **taller),
    }


def memory(call):
    """The bytes of arguments, results and temporaries."""
    used = call.func.lower(*call.args).compile().memory_analysis()
    return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes


def main(layers=None, rounds=5):
    suite = (layer for layer in contenders.read_layers() if layer.name in LAYERS)
    layers = layers or [dataclasses.replace(layer, batch=2) for layer in suite]
    libraries = {"jaxconv": contenders.by_jaxconv, "lax": contenders.by_lax}
    rows = [["growth", "time", "lax's time", "memory", "lax's memory"]]
    for layer in tqdm(layers, unit="layer"):
        calls = {
            (name, size): contenders.jax_calls(make(each), each.arrays())["train"]
            for size, each in sizes(layer).items()
            for name, make in libraries.items()
        }
        for size in sizes(layer):
            results = {name: calls[name, size]() for name in libraries}
            timing.check_agreement(layer.name, results, timing.float32_tolerance())
        costs = timing.race(calls, rounds), {key: memory(call) for key, call in calls.items()}
        for size in ("batch", "pixels"):
            growth = [c[name, size] / c[name, "base"] for c in costs for name in libraries]
            rows.append([f"{layer.name}, 10x {size}", *growth])
    timing.show(rows)


if __name__ == "__main__":
    main()
