"""Other libraries' functions, with their signatures and quirks, computed by jaxconv."""

from jaxconv.compat import image, lax, signal, torch

__all__ = ["image", "lax", "signal", "torch"]
