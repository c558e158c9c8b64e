"""A script that compares one of oneDNN's calls with NumPy, for `onednn_guard`. It may crash.

All values are whole numbers, so the results must be equal. They are large enough to show rounded
operands and saturated sums. Floats also hold a NaN, which must stay in its windows.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from jaxconv._arrays import onednn
from jaxconv._spec import Axis, Geometry, KernelForm, Shape

_ROWS, _COLUMNS = Axis(9, 2, 2, 1, 1, 0), Axis(20, 3, 1, 2, 3, 1)
_PLANE = Geometry((_ROWS, _COLUMNS))

# The geometry, the channels, the features, the groups, and the order of the kernel's axes.
_DENSE = [
    (_PLANE, 32, 96, 1, "OCK"),
    (Geometry((Axis(21, 6, 3, 1, 2, 2),)), 160, 32, 1, "KOC"),
    (Geometry((Axis(4, 3, 1, 1, 1, 1), _ROWS, _COLUMNS)), 32, 64, 1, "COK"),
    (Geometry((Axis(9, 1), Axis(20, 1))), 64, 32, 1, "KCO"),
]
_NARROW = [(_PLANE, 3, 5, 1, "KCO"), (_PLANE, 1, 40, 1, "KCO")]
_GROUPED = [(Geometry((_ROWS, Axis(20, 3, low=2))), 32, 32, groups, "KCO") for groups in (32, 4)]
_LAYERS = {"float32": _DENSE + _NARROW + _GROUPED, "bfloat16": _DENSE, "uint8": _DENSE + _NARROW}

# For each type of image, the range of its values and that of the kernel's.
_RANGES = {
    "float32": ((-(2**13), 2**13), (-3, 4)),
    "bfloat16": ((-200, 200), (-3, 4)),
    "uint8": ((200, 256), (-128, 128)),
}


_Case = tuple[Callable[..., jax.Array], Any, Any]  # A call, its operands, and the right result.


def _operands(dtype: str, *shapes: Shape) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    a, b = (rng.integers(*limits, shape) for limits, shape in zip(_RANGES[dtype], shapes))
    if dtype == "uint8":
        return a.astype(dtype), b.astype("int8")
    a, b = a.astype(dtype), b.astype(dtype)
    a[tuple(n // 2 for n in a.shape[:-1])][0] = np.nan
    return a, b


def _by_numpy(x: Any, kernel: Any, g: Geometry, groups: int) -> Any:
    x = np.pad(x, [(0, 0), *g.padding, (0, 0)])
    x, kernel = (a.astype(float).reshape(*a.shape[:-1], groups, -1) for a in (x, kernel))
    total = 0
    for tap in np.ndindex(g.kernel):
        box = (slice(t * a.dilation, None, a.stride) for t, a in zip(tap, g.axes))
        total += np.einsum("...gc,cgo->...go", x[:, *box][:, *map(slice, g.out)], kernel[tap])
    return np.reshape(total, (len(x), *g.out, -1))


def _convolution(
    dtype: str, g: Geometry, channels: int, features: int, groups: int, order: str
) -> _Case:
    x, kernel = _operands(dtype, (2, *g.size, channels), (*g.kernel, channels // groups, features))
    expected, of_bytes = _by_numpy(x, kernel, g, groups), dtype == "uint8"
    result = np.dtype("int32" if of_bytes else "float32")
    if dtype == "bfloat16" and order != "KOC":  # A plan may ask for either type of result.
        result, expected = x.dtype, expected.astype(x.dtype).astype(float)
    bias = [np.arange(features, dtype="float32") * 1001] if of_bytes else []
    options: dict[str, Any] = {"g": g, "groups": groups, "dtype": result, "order": order}
    operands = x, kernel.transpose(KernelForm(order).axes(g.rank)), *bias
    return functools.partial(onednn.convolution, **options), operands, expected + sum(bias)


def _matmul(batch: Shape, transposed: bool) -> _Case:
    a, b = _operands("float32", (*batch, 71, 71), (*batch, 71, 37))
    expected = (a.swapaxes(-1, -2) if transposed else a) @ b
    return functools.partial(onednn.matmul, transposed=transposed), (a, b), expected


def main(call: str) -> None:
    if call == "matmul":
        cases = [_matmul((), True), _matmul((3,), False), _matmul((3,), True)]
    else:
        cases = [_convolution(call, *layer) for layer in _LAYERS[call]]
    calls, operands, expected = zip(*cases)

    def agrees(program: Any) -> bool:
        pairs = zip(program(operands), expected)
        return all(np.array_equal(np.asarray(y, float), e, equal_nan=True) for y, e in pairs)

    jitted = jax.jit(lambda operands: [call(*each) for call, each in zip(calls, operands)])
    program = jitted.lower(operands).compile()
    right = agrees(program)
    print("check: agrees" if right else "check: differs", flush=True)
    if right and agrees(
        serialize_executable.deserialize_and_load(*serialize_executable.serialize(program))
    ):
        print("check: stores", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
