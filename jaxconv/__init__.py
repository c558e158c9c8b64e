"""Fast, exact convolution for JAX, built on `im2col`, `einsum` and their adjoints."""

from jaxconv import compat
from jaxconv._ops.chunks import PackedState as PackedState
from jaxconv._ops.conv import conv, conv_kernel_grad, conv_transpose
from jaxconv._ops.explain import Explanation as Explanation
from jaxconv._ops.explain import explain
from jaxconv._ops.patches import col2im, im2col
from jaxconv._ops.pool.functions import avg_pool, max_pool
from jaxconv._ops.quantized import quantized_conv
from jaxconv._ops.sampling.deform import deform_conv
from jaxconv._ops.scan import scan_windows
from jaxconv._ops.sharded import sharded_conv, sharded_conv_transpose
from jaxconv._ops.streaming import causal_conv_step, causal_conv_transpose_step
from jaxconv._ops.tiles.function import map_tiles
from jaxconv._spec.version import __version__ as __version__
from jaxconv._swap.costs import Profile as Profile
from jaxconv._swap.entry import Swapped as Swapped
from jaxconv._swap.entry import swap
from jaxconv._swap.installing import install, uninstall
from jaxconv._swap.profiling import profile
from jaxconv._swap.report import Report as Report

__all__ = [
    "avg_pool",
    "causal_conv_step",
    "causal_conv_transpose_step",
    "col2im",
    "compat",
    "conv",
    "conv_kernel_grad",
    "conv_transpose",
    "deform_conv",
    "explain",
    "im2col",
    "install",
    "map_tiles",
    "max_pool",
    "profile",
    "quantized_conv",
    "scan_windows",
    "sharded_conv",
    "sharded_conv_transpose",
    "swap",
    "uninstall",
]
