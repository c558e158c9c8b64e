"""The ways to compute an operation. None imports another."""
