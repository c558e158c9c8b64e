"""Each differentiable public function, with the shapes of its operands, for the shared tests."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv
from jaxconv.compat import image, ndimage, signal
from jaxconv.compat import lax as compat_lax
from jaxconv.compat import torch as compat_torch
from tests.helpers import cpu_mesh

P = functools.partial
# The names that compute an array. `install` has the same tests in `tests/swap/test_install.py`.
COMPUTING = set(jaxconv.__all__) - {"explain", "install", "profile", "uninstall"}


def on_two_devices(f):
    mesh = cpu_mesh({"rows": 2}, jax.sharding.AxisType.Auto)
    return P(f, mesh=mesh, spec=jax.P(None, "rows"), padding="SAME")


def weighted_taps(x, weights, kernel_size=(2,)):
    def add(total, pixels, tap):
        return total + pixels * weights[tap], None

    zeros = jnp.zeros_like(x)
    return jaxconv.scan_windows(add, zeros, x, kernel_size, padding="SAME")[0]


def chooses(name):
    """Whether it picks among values, and so needs an order and is not linear."""
    return any(part in name for part in ("max_pool", "minimum", "median", "grey", "tophat"))


def is_linear(name):
    """Whether it is linear in each of its first two operands."""
    return not chooses(name) and "magnitude" not in name and "grid_sample" not in name


X, KERNEL, Y = (2, 6, 3), (2, 3, 4), (2, 5, 4)
IDS = np.array([[0, 0, 1, 0, 0, 0], [2, 1, 1, 1, 3, 3]], "int32")
FIRST = [(2, 3, 6), (4, 3, 2)]
FUNCTIONS = {
    "conv": (jaxconv.conv, [X, KERNEL]),
    "conv_transpose": (jaxconv.conv_transpose, [Y, KERNEL]),
    "conv_kernel_grad": (P(jaxconv.conv_kernel_grad, kernel_size=(2,)), [X, Y]),
    "causal_conv_step": (lambda *a: jaxconv.causal_conv_step(*a)[0], [X, KERNEL, (2, 1, 3)]),
    "causal_conv_step.packed": (
        lambda *a: jaxconv.causal_conv_step(*a, groups=3, segment_ids=IDS)[0],
        [X, (2, 1, 3), (2, 1, 3)],
    ),
    "causal_conv_transpose_step": (
        lambda *a: jaxconv.causal_conv_transpose_step(*a)[0],
        [Y, KERNEL, (2, 1, 4)],
    ),
    "map_tiles": (
        lambda x, k: jaxconv.map_tiles(lambda t: jaxconv.conv(t, k, padding="SAME"), x, (4,)),
        [X, KERNEL],
    ),
    "max_pool": (lambda x, scale: jaxconv.max_pool(x * scale, (3,), stride=2), [X, (3,)]),
    "avg_pool": (lambda x, scale: jaxconv.avg_pool(x * scale, (3,), stride=2), [X, (3,)]),
    "deform_conv": (jaxconv.deform_conv, [X, KERNEL, (2, 5, 2)]),
    "im2col": (lambda x, scale: jaxconv.im2col(x, (2,)) * scale, [X, (6,)]),
    "col2im": (lambda cols, scale: jaxconv.col2im(cols, (6,), (2,)) * scale, [Y, (2,)]),
    "sharded_conv": (on_two_devices(jaxconv.sharded_conv), [X, KERNEL]),
    "sharded_conv_transpose": (on_two_devices(jaxconv.sharded_conv_transpose), [(2, 6, 4), KERNEL]),
    "swap": (jaxconv.swap(P(lax.conv, window_strides=(1,), padding="SAME")), FIRST),
    "compat.lax": (P(compat_lax.conv, window_strides=(1,), padding="SAME"), FIRST),
    "compat.signal": (signal.convolve, [(3,), (6,)]),
    "compat.signal.fftconvolve": (P(signal.fftconvolve, axes=1), [(2, 3), (1, 6)]),
    "compat.signal.upfirdn": (P(signal.upfirdn, up=3, down=2, mode="line"), [(5,), (2, 6)]),
    "compat.ndimage": (ndimage.convolve, [X, (1, 4, 2)]),
    "compat.ndimage.sparse": (
        lambda x, scale: ndimage.correlate(x, [[[0, 2], [3, -1]]], mode="wrap") * scale,
        [X, (3,)],
    ),
    "compat.ndimage.uniform_filter": (
        lambda x, scale: ndimage.uniform_filter(x, (1, 4, 2)) * scale,
        [X, (3,)],
    ),
    "compat.ndimage.minimum_filter": (
        lambda x, scale: ndimage.minimum_filter(x * scale, (1, 4, 2)),
        [X, (3,)],
    ),
    "compat.ndimage.median_filter": (
        lambda x, scale: ndimage.median_filter(x * scale, (1, 3, 2)),
        [X, (3,)],
    ),
    "compat.ndimage.grey_dilation": (
        lambda x, heights: ndimage.grey_dilation(x, structure=heights),
        [X, (1, 4, 2)],
    ),
    "compat.ndimage.white_tophat": (
        lambda x, scale: ndimage.white_tophat(x * scale, None, np.tri(10), axes=(1, 2)),
        [(2, 12, 3), (3,)],
    ),
    "compat.ndimage.gaussian_gradient_magnitude": (
        lambda x, scale: ndimage.gaussian_gradient_magnitude(x * scale, 0.6),
        [X, (3,)],
    ),
    "scan_windows": (weighted_taps, [X, (2, 3)]),
    "compat.torch": (compat_torch.conv1d, FIRST),
    "compat.image": (lambda x, scale: image.resize(x * scale, (2, 9, 2), "cubic"), [X, (3,)]),
    "compat.torch.interpolate": (
        lambda x, scale: compat_torch.interpolate(x * scale, 5, mode="linear"),
        [X, (3,)],
    ),
    "compat.torch.grid_sample": (compat_torch.grid_sample, [(2, 2, 4, 3), (2, 3, 2, 2)]),
    "compat.torch.affine_grid": (
        lambda theta, scale: compat_torch.affine_grid(theta * scale, (len(theta), 1, 4, 3)),
        [(2, 2, 3), (3,)],
    ),
    "compat.torch.adaptive_avg_pool": (
        lambda x, scale: compat_torch.adaptive_avg_pool2d(x * scale, (4, 2)),
        [X, (3,)],
    ),
    "compat.torch.adaptive_max_pool": (
        lambda x, scale: compat_torch.adaptive_max_pool2d(x * scale, (4, 2), True)[0],
        [X, (3,)],
    ),
    "compat.torch.max_unpool": (
        lambda x, scale: compat_torch.max_unpool1d(x * scale, np.arange(36).reshape(X) % 5 // 2, 2),
        [X, (3,)],
    ),
}
