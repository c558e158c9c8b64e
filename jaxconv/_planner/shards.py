"""How batch axes are split, so that a sharded batch stays sharded.

Lowerings merge the batch into gather indices and loop over it, which would make XLA all-gather a
sharded batch. So on several devices each batch axis is first split into `(shards, rest)`. Any
sharding of the axis lands on `shards`, which the lowering sees only through `vmap`.
"""

import dataclasses
import math

from jaxconv._spec import INDEX_LIMIT, Shape, Target, is_symbolic, known


def split_batch(batch: Shape, devices: int, rows: int) -> Shape:
    """The shards of each axis, or none at all. An index runs over `rows` rows of each example."""
    shards: Shape = ()
    if devices > 1 and 0 not in batch:
        shards = tuple(n if is_symbolic(n) else math.gcd(n, devices) for n in batch)
    if not any(map(is_symbolic, batch)) and math.prod(rest(batch, shards)) * rows >= INDEX_LIMIT:
        return batch  # An index over the merged batch would wrap.
    return shards


def rest(batch: Shape, shards: Shape) -> Shape:
    """The batch axes of one shard."""
    return tuple(n // s for n, s in zip(batch, shards)) if shards else batch


def side_by_side(target: Target, **axes: Shape) -> Target:
    """`target` with the number of `shards` or `lanes` that it runs at once."""
    if target.runs_in_turn:
        return target
    counts = {name: math.prod(map(known, sizes)) for name, sizes in axes.items()}
    return dataclasses.replace(target, **counts)  # type: ignore[arg-type]
