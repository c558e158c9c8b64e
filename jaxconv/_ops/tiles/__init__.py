"""A model run over overlapping tiles."""
