"""The release."""

__version__ = "0.14.0"
