"""Fast, exact convolution for JAX, built on `im2col`, `einsum` and their adjoints."""

from jaxconv._conv import conv, conv_kernel_grad, conv_transpose
from jaxconv._explain import explain
from jaxconv._patches import col2im, im2col

__all__ = ["col2im", "conv", "conv_kernel_grad", "conv_transpose", "explain", "im2col"]
