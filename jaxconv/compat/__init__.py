"""Other libraries' functions, with their signatures and quirks, computed by jaxconv."""

from jaxconv.compat import image, lax, ndimage, signal, torch

__all__ = ["image", "lax", "ndimage", "signal", "torch"]
