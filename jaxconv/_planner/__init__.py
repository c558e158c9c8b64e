"""Chooses how to compute an operation, and runs that choice on one device."""
