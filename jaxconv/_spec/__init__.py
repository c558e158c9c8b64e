"""Descriptions of what to compute and where. No arrays."""
