"""Convolution as a product of spectra."""

from jaxconv._lowerings.fft.passes import LOWERING

__all__ = ["LOWERING"]
