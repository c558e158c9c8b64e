"""What a user's type checker must accept and refuse. `make lint` runs mypy on it.

mypy reports an `ignore` that hides nothing, so each one here is an error that must be found.
"""

from typing import assert_type

import jax
import numpy as np
from jax import Array

import jaxconv
from jaxconv.compat import image, lax, ndimage, signal
from jaxconv.compat import torch as F


def model(x: Array, scale: float = 1.0) -> tuple[Array, int]:
    return x * scale, 0


class Network:
    @jaxconv.swap
    def apply(self, x: Array) -> Array:
        return x

    @jaxconv.swap(algorithm="im2col")
    def __call__(self, x: Array, *, train: bool) -> Array:
        return x


def swap_keeps_the_signature(x: Array) -> None:
    swapped = jaxconv.swap(model, exact=False)
    assert_type(swapped(x, scale=2), tuple[Array, int])
    assert_type(swapped.explain(jax.ShapeDtypeStruct((1,), "float32")), jaxconv.Report)
    assert_type(Network().apply(x), Array)
    assert_type(Network().apply.explain(x), jaxconv.Report)
    assert_type(jaxconv.swap(Network())(x, train=True), Array)
    jaxconv.swap(Network()).apply(x)
    jax.jit(jax.grad(swapped, has_aux=True))(x)

    swapped(x, scale="2")  # type: ignore[arg-type]
    swapped(x, scales=2)  # type: ignore[call-arg]
    Network().apply()  # type: ignore[call-arg]
    jaxconv.swap(model, algorithm="fastest")  # type: ignore[call-overload]


def the_lines_have_their_options(x: Array) -> None:
    jaxconv.install(exact=False)
    assert_type(jaxconv.profile(model, x, scale=2).speedup, float)

    jaxconv.install(algorithm="fastest")  # type: ignore[arg-type]


def options_have_their_names(x: Array, kernel: np.ndarray) -> None:
    assert_type(jaxconv.explain(x, kernel, platform="cuda"), jaxconv.Explanation)
    jaxconv.conv(x, kernel, padding="same", layout="CHANNELS_FIRST", algorithm="onednn")
    jaxconv.conv(x, kernel, padding=["CAUSAL", (1, 2), 3], padding_mode=("wrap", "zeros", "edge"))
    jaxconv.conv(x, kernel, stride=np.int64(2), padding=np.ones((2, 2), int), dilation=[1, 2])
    jaxconv.col2im(x, (4, 4), [2, 2], reduce="mean")
    jaxconv.map_tiles(model, x, (8, 8), blend="crop")

    jaxconv.conv(x, kernel, layout="NCHW")  # type: ignore[arg-type]
    jaxconv.conv(x, kernel, padding="reflect")  # type: ignore[arg-type]
    jaxconv.max_pool(x, (2, 2), padding_mode="mirror")  # type: ignore[arg-type]
    jaxconv.conv(x, kernel, strides=2)  # type: ignore[call-arg]
    jaxconv.conv(x, kernel, custom_vjp=False)  # type: ignore[call-arg]


def drop_ins_have_their_parameters(x: Array, kernel: np.ndarray) -> None:
    assert_type(F.conv2d(x, kernel, None, 2, padding=(1, 2), groups=2, exact=False), Array)
    assert_type(F.avg_pool1d(input=x, kernel_size=2, ceil_mode=True), Array)
    F.max_pool3d(x, 2, return_indices=True)
    F.interpolate(kernel, scale_factor=2, mode="bilinear")
    lax.conv(x, kernel, (1, 1), "SAME", algorithm="autotune")
    image.resize(kernel, (4, 4), "cubic")
    ndimage.correlate([[1, 2]], [[1, 0]], mode="wrap")
    ndimage.binary_opening(x, iterations=2)
    F.grid_sample(x, F.affine_grid(x, x.shape), "bicubic", padding_mode="border")
    signal.upfirdn([0.5, 1, 0.5], x, up=2)

    F.conv2d(x, kernel, strides=2)  # type: ignore[call-arg]
    F.conv_transpose1d(x)  # type: ignore[call-arg]
    F.adaptive_avg_pool2d(x, size=2)  # type: ignore[call-arg]
    F.unfold(x, 2, algorithm="auto")  # type: ignore[call-arg]
    lax.conv(x, kernel, (1, 1), "SAME", groups=2)  # type: ignore[call-arg]
    ndimage.gaussian_filter(x, 2, axis=0)  # type: ignore[call-arg]
    ndimage.grey_erosion(x, iterations=2)  # type: ignore[call-arg]
    F.grid_sample(x, x, "linear")  # type: ignore[arg-type]
    signal.convolve(x, x, boundary="wrap")  # type: ignore[call-arg]
