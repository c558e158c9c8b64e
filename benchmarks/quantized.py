"""Times `quantized_conv` against jaxconv's float32 and ONNX Runtime's ConvInteger."""

import functools
import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from tqdm import tqdm

import jaxconv
from benchmarks import contenders, timing

LAYERS = [each for each in contenders.read_layers() if each.op == "conv" and each.groups == 1]
MIXES = list(itertools.product(["int8", "uint8"], repeat=2))


def onnx_call(layer, x, kernel, *zeros):
    """Channels first, the only layout that it has, and with a constant kernel."""
    x, kernel, _ = map(np.ascontiguousarray, contenders.channels_first(x, kernel, x))
    window = {"strides": layer.stride, "dilations": layer.dilation}
    node = helper.make_node("ConvInteger", "xwab", "y", pads=layer.pad_lo + layer.pad_hi, **window)
    graph = helper.make_graph(
        [node],
        layer.name,
        [helper.make_tensor_value_info("x", TensorProto.UINT8, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        [numpy_helper.from_array(np.asarray(a), name) for a, name in zip((kernel, *zeros), "wab")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda: np.moveaxis(session.run(None, {"x": x})[0], 1, -1)


def measure(layer, rounds):
    """Every mix holds the same real values, with zero points that are traced."""
    rng, by_jaxconv = np.random.default_rng(0), contenders.by_jaxconv(layer)
    values = [rng.integers(-100, 100, shape) for shape in layer.shapes()[:2]]
    quantized = jax.jit(functools.partial(jaxconv.quantized_conv, **by_jaxconv.keywords))
    calls = {}
    for mix in MIXES:
        zeros = [np.array(3 + 128 * (dtype == "uint8"), dtype) for dtype in mix]
        operands = [(a + zero).astype(zero.dtype) for a, zero in zip(values, zeros)] + zeros
        calls[mix] = functools.partial(quantized, *map(jnp.asarray, operands))
    calls["onnx"] = onnx_call(layer, *operands)
    timing.check_agreement(layer.name, {name: call() for name, call in calls.items()}, 0)
    plain = jax.jit(functools.partial(by_jaxconv, preferred_element_type="int32"))
    calls["conv"] = functools.partial(plain, jnp.uint8(values[0] + 128), jnp.int8(values[1]))
    floats = (jnp.asarray(a, "float32") for a in values)
    calls["float32"] = functools.partial(jax.jit(by_jaxconv), *floats)
    jax.block_until_ready([calls["conv"](), calls["float32"]()])  # These compile.
    return timing.race(calls, rounds)


def main(layers=LAYERS, rounds=5):
    header = ["layer", "slowest mix, ms", "vs float32", "vs ONNX Runtime", "conv vs float32"]
    rows = []
    for layer in tqdm(layers, unit="layer"):
        ms = measure(layer, rounds)
        slowest = max(ms[mix] for mix in MIXES)
        ratios = ms["float32"] / slowest, ms["onnx"] / slowest, ms["float32"] / ms["conv"]
        rows.append([layer.name, slowest, *ratios])
    means = map(statistics.geometric_mean, list(zip(*rows))[2:])
    timing.show([header, *rows, ["geometric mean", "", *means]])


if __name__ == "__main__":
    main()
