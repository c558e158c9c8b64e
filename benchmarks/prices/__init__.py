"""Fits the prices behind the CPU's plans."""
