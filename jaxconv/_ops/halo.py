"""How a spatial axis is split over devices, and the exchange of halos between neighbours."""

import dataclasses
import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._arrays.padding import (
    continuation,
    continuation_transpose,
    lead_in,
    lead_in_transpose,
    pad_zeros,
)
from jaxconv._spec.axis import Axis


@dataclasses.dataclass(frozen=True, kw_only=True)
class Split(Axis):
    """An `Axis` in equal shards, along the mesh axis `name`."""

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
        index, (before, after) = lax.axis_index(self.name), self.halo
        parts = [x]
        if before:
            received = self._send(lax.slice_in_dim(x, self.local - before, None, axis=axis), 1)
            if self.mode not in ("zeros", "circular"):
                received = jnp.where(index == 0, lead_in(x, axis, self.mode, before), received)
            parts.insert(0, received)
        if after:
            received = self._send(lax.slice_in_dim(x, 0, after, axis=axis), -1)
            if self.mode not in ("zeros", "circular"):
                edge = continuation(x, axis, self.mode, after)
                received = jnp.where(index == self.shards - 1, edge, received)
            parts.append(received)
        extended, start = jnp.concatenate(parts, axis), before - self.low
        if self.drift == 0:
            return lax.slice_in_dim(extended, start, start + self.read, axis=axis)
        return lax.dynamic_slice_in_dim(extended, start - index * self.drift, self.read, axis)

    def exchange_transpose(self, part: Array, axis: int) -> Array:
        """Returns each halo to the shard that it came from, and adds it there."""
        index, (before, after), n = lax.axis_index(self.name), self.halo, self.local
        shape = (*part.shape[:axis], before + n + after, *part.shape[axis + 1 :])
        start = before - self.low - (index * self.drift if self.drift else 0)
        extended = lax.dynamic_update_slice_in_dim(
            jnp.zeros_like(part, shape=shape), part, start, axis
        )
        head, x, tail = jnp.split(extended, [before, before + n], axis)
        mirrors = self.mode not in ("zeros", "circular")
        if before:
            x += pad_zeros(self._send(head, -1), [(n - before, 0)], axis)
            if mirrors:
                x += jnp.where(index == 0, lead_in_transpose(head, axis, self.mode, n), 0)
        if after:
            x += pad_zeros(self._send(tail, 1), [(0, n - after)], axis)
            if mirrors:
                own = continuation_transpose(tail, axis, self.mode, n)
                x += jnp.where(index == self.shards - 1, own, 0)
        return x

    def _send(self, edge: Array, direction: int) -> Array:
        """Passes `edge` one shard along. A shard with no sender gets zeros."""
        pairs = [(i, i + direction) for i in range(self.shards)]
        wraps = self.mode == "circular"
        pairs = [(i, j % self.shards) for i, j in pairs if wraps or 0 <= j < self.shards]
        return lax.ppermute(edge, self.name, pairs)


def check(split: Split, axis: int, resized: Callable[[int], Split]) -> Split:
    """Returns `split` if it can work. Otherwise the error names nearby sizes that can."""
    if (why := split.obstacle()) is None:
        return split
    reach = 4 * split.shards * (split.stride + split.span + abs(split.low) + abs(split.high))
    step = split.shards
    below = range((split.size - 1) // step * step, max(split.size - reach, 0), -step)
    above = range((split.size // step + 1) * step, split.size + reach, step)
    sizes = [
        n
        for candidates in (below, above)
        for n in itertools.islice((n for n in candidates if not resized(n).obstacle()), 1)
    ]
    advice = (
        f"Sizes that would work: {' or '.join(map(str, sizes))}."
        if sizes
        else f"No nearby size works with this padding; padding='SAME' with a multiple of "
        f"{step * split.stride}, at least {step * split.span}, does."
    )
    raise ValueError(
        f"spatial axis {axis} cannot be split over the {step} devices of mesh axis "
        f"{split.name!r}: {why}. {advice}"
    )
