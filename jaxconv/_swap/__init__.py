"""`swap`: any function, run with jaxconv in place of XLA's convolution."""

from jaxconv._swap.function import swap

__all__ = ["swap"]
