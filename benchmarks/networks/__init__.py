"""Whole models: plain, under `swap` and in PyTorch."""
