"""Other libraries' convolutions, with their signatures and quirks, computed by jaxconv."""

from jaxconv.compat import lax, torch

__all__ = ["lax", "torch"]
