"""Whole models: plain, under `swap`, and in other libraries."""
