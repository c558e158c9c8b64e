"""`swap`: any function or model, run with jaxconv in place of XLA's convolution."""

from jaxconv.compat._swap.entry import swap

__all__ = ["swap"]
