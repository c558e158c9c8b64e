"""Lets `profile` build a program with `swap` and `install` turned off, in its own thread only."""

import dataclasses

import jax

from jaxconv._ops.arguments import Planning

# JAX's caches tell its values apart, so no program is found under a value that it was not built in.
current = jax.make_user_context(None)


@dataclasses.dataclass(eq=False)
class Switch:
    off: bool
    seen: list[Planning] = dataclasses.field(default_factory=list)  # Of each line that was off.


def turns_off(planning: Planning) -> bool:
    """Whether a line with these options must do nothing. If so, the switch notes them."""
    if off := bool(current.value and current.value.off):
        current.value.seen.append(planning)
    return off
