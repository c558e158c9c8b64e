"""Marks our own calls to XLA's convolution and pools, which `install` must not replace again.

Within a program, JAX lowers equal operations only once. The mark also keeps ours from being taken
for an equal one of the user's, which a flag in Python could not do.
"""

from typing import Any

from jax.experimental.xla_metadata import set_xla_metadata

_KEY = "jaxconv"


def marked() -> Any:
    """A context. Its operations keep the mark under every transformation."""
    return set_xla_metadata(**{_KEY: "own"})


def is_marked(equation_context: Any) -> bool:
    return _KEY in (equation_context.xla_metadata or {})
