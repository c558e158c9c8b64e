"""Other libraries' convolutions, with their signatures and quirks, computed by jaxconv."""

from jaxconv.compat import lax, signal, torch

__all__ = ["lax", "signal", "torch"]
