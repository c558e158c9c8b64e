"""Winograd's minimal filtering."""

from jaxconv._lowerings.winograd.passes import LOWERING, saving

__all__ = ["LOWERING", "saving"]
