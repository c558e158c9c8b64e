"""Winograd's minimal filtering."""

from jaxconv._lowerings.winograd.passes import LOWERING

__all__ = ["LOWERING"]
