"""How a spatial axis is split over devices, and the exchange of halos between neighbours."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays.padding import continuation, lead_in
from jaxconv._spec import Axis


@dataclasses.dataclass(frozen=True, kw_only=True)
class Split(Axis):
    """The spatial axis number `axis` in equal shards, along the mesh axis `name`."""

    axis: int
    name: str
    shards: int

    @property
    def local(self) -> int:
        return self.size // self.shards

    @property
    def read(self) -> int:
        """How many inputs one shard of the result reads."""
        return self.footprint(self.out // self.shards)

    @property
    def drift(self) -> int:
        """How much further back each shard starts reading than the one before. 0 under SAME."""
        return self.local - self.out // self.shards * self.stride

    @property
    def halo(self) -> tuple[int, int]:
        """The most that any shard needs from before and after its own inputs."""
        before = [self.low, self.low + (self.shards - 1) * self.drift]
        return max(*before, 0), max(self.read - self.local - min(before), 0)

    def obstacle(self) -> str | None:
        if self.size % self.shards or self.out % self.shards or self.out < 1:
            return (
                f"its {self.size} inputs and {self.out} outputs must both divide by {self.shards}"
            )
        # A reflection leaves out the edge, so one shard supplies one element fewer.
        if max(self.halo) > self.local - (self.mode == "reflect"):
            return f"a shard of {self.local} cannot supply a halo of {max(self.halo)}"
        return None

    def exchange(self, x: Array, axis: int) -> Array:
        """From this device's shard of the input, the inputs that its outputs read."""
        return lax.dynamic_slice_in_dim(self._with_halos(x, axis), self._start(), self.read, axis)

    def _with_halos(self, x: Array, axis: int) -> Array:
        def received(n: int, step: int, beyond: Any) -> Array:
            """`n` inputs from the shard `step` back. The outermost pads by `beyond` instead."""
            start, outermost = (self.local - n, 0) if step > 0 else (0, self.shards - 1)
            pairs = [(i, (i + step) % self.shards) for i in range(self.shards)]
            pairs = [(i, j) for i, j in pairs if j != outermost or self.mode == "circular"]
            edge = lax.ppermute(lax.slice_in_dim(x, start, start + n, 1, axis), self.name, pairs)
            if self.mode in ("zeros", "circular"):  # A shard with no sender gets zeros.
                return edge
            own = beyond(x, axis, self.mode, n)
            return jnp.where(lax.axis_index(self.name) == outermost, own, edge)

        before, after = self.halo
        head = [received(before, 1, lead_in)] if before else []
        tail = [received(after, -1, continuation)] if after else []
        return jnp.concatenate([*head, x, *tail], axis)

    def exchange_transpose(self, part: Array, axis: int) -> Array:
        """Returns each halo to the shard that it came from, and adds it there."""
        shard, joined = (
            jnp.zeros_like(part, shape=(*part.shape[:axis], n, *part.shape[axis + 1 :]))
            for n in (self.local, self.local + sum(self.halo))
        )
        # An old JAX cannot transpose a dynamic slice of integers.
        joined = lax.dynamic_update_slice_in_dim(joined, part, self._start(), axis)
        return jax.linear_transpose(lambda x: self._with_halos(x, axis), shard)(joined)[0]

    def _start(self) -> Any:
        """Where this device's outputs start to read, in its shard with the halos."""
        return self.halo[0] - self.low - (self.drift and self.drift * lax.axis_index(self.name))


def checked(resized: Callable[[int], Split], size: int) -> Split:
    """`resized(size)` if that can work. Otherwise the error names nearby sizes that can."""
    split = resized(size)
    if (why := split.obstacle()) is None:
        return split
    reach = 4 * split.shards * (split.stride + split.span + abs(split.low) + abs(split.high))
    step = split.shards
    below = range((split.size - 1) // step * step, max(split.size - reach, 0), -step)
    above = range((split.size // step + 1) * step, split.size + reach, step)
    nearest = (next((n for n in ns if not resized(n).obstacle()), 0) for ns in (below, above))
    sizes = [n for n in nearest if n]
    advice = (
        f"Sizes that would work: {' or '.join(map(str, sizes))}."
        if sizes
        else f"No nearby size works with this padding; padding='SAME' with a multiple of "
        f"{step * split.stride}, at least {step * split.span}, does."
    )
    raise ValueError(
        f"spatial axis {split.axis} cannot be split over the {step} devices of mesh axis "
        f"{split.name!r}: {why}. {advice}"
    )
