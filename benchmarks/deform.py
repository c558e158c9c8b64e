"""Times `deform_conv` beside ONNX Runtime's, and beside `conv` on the same layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import jaxconv
from benchmarks import timing

# name: (batch, channels, pixels a side, offset groups), for a masked 3x3 layer, channels first
LAYERS = {
    "64 channels, 56x56": (4, 64, 56, 1),
    "256 channels, 28x28": (4, 256, 28, 1),
    "64 channels, 64x64, 8 offset groups": (2, 64, 64, 8),
}
OPTIONS = {"padding": 1, "layout": "channels_first"}


def by_onnxruntime(arrays, offset_groups):
    inputs = ["x", "kernel", "offsets", "", "mask"]
    node = helper.make_node("DeformConv", inputs, ["y"], pads=[1] * 4, offset_group=offset_groups)
    feed = dict(zip(filter(None, inputs), arrays))
    *ins, out = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in (*feed, "y"))
    graph = helper.make_graph([node], "deform", ins, [out])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    runtime = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda: runtime.run(None, feed)[0]


def jax_calls(name, f, arrays):
    def step(dy, *arrays):
        y, pull_back = jax.vjp(f, *arrays)
        return y, pull_back(dy)

    arrays = [jnp.asarray(a) for a in arrays]
    calls = {
        name: functools.partial(jax.jit(f), *arrays),
        f"{name}, train": functools.partial(jax.jit(step), f(*arrays), *arrays),
    }
    jax.block_until_ready([call() for call in calls.values()])
    return calls


def main(layers=LAYERS, rounds=5):
    rng, rows = np.random.default_rng(0), []
    for name, (batch, channels, n, groups) in layers.items():
        shapes = [(batch, channels, n, n), (channels, channels, 3, 3)]
        shapes += [(batch, groups * 9 * per_tap, n, n) for per_tap in (2, 1)]
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
        calls = {
            "ONNX Runtime": by_onnxruntime(arrays, groups),
            **jax_calls("deform_conv", functools.partial(jaxconv.deform_conv, **OPTIONS), arrays),
            **jax_calls("conv", functools.partial(jaxconv.conv, **OPTIONS), arrays[:2]),
        }
        results = {each: calls[each]() for each in ("ONNX Runtime", "deform_conv")}
        timing.check_agreement(name, results, timing.float32_tolerance())
        rows.append([name, *timing.race(calls, rounds).values()])
    timing.show([[f"ms, with ONNX Runtime {onnxruntime.__version__}", *calls], *rows])


if __name__ == "__main__":
    main()
