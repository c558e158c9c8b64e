"""Resampling along axes by banded matrices: resizing, and the adaptive pools."""
