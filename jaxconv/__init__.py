"""Fast, exact convolution for JAX, built on `im2col`, `einsum` and their adjoints."""

from jaxconv import compat
from jaxconv._conv import conv, conv_kernel_grad, conv_transpose
from jaxconv._deform import deform_conv
from jaxconv._explain import explain
from jaxconv._patches import col2im, im2col
from jaxconv._sharded import sharded_conv, sharded_conv_transpose
from jaxconv._streaming import causal_conv_step
from jaxconv._swap import swap

__version__ = "0.2.0"

__all__ = [
    "causal_conv_step",
    "col2im",
    "compat",
    "conv",
    "conv_kernel_grad",
    "conv_transpose",
    "deform_conv",
    "explain",
    "im2col",
    "sharded_conv",
    "sharded_conv_transpose",
    "swap",
]
