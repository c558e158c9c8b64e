"""`swap`: any function, run with jaxconv in place of XLA's convolution."""

from jaxconv.compat._swap.function import swap

__all__ = ["swap"]
