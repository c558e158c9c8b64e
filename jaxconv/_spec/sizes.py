"""Arithmetic on sizes, which `jax.export` may make symbolic."""

import jax

INDEX_LIMIT = 2**31  # Indices are int32 on every platform.
MIB = 2**20

Shape = tuple[int, ...]


def is_symbolic(size: int) -> bool:
    """Whether `size` is a dimension variable of `jax.export`."""
    return jax.export.is_symbolic_dim(size)


def known(size: int) -> int:
    """The size to plan for: one example stands for a symbolic batch."""
    return 1 if is_symbolic(size) else size


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
