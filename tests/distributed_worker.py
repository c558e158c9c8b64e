"""One of two processes that train a step together. Arguments: the coordinator, and its number."""

import sys

import jax
import numpy as np

import jaxconv
from tests import reference
from tests.helpers import assert_close, random


def main(address, number):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
    mesh, spec = jax.make_mesh((2,), ("rows",)), jax.P(None, "rows")
    rng = np.random.default_rng(0)
    x, kernel = random(rng, (2, 8, 5, 3)), random(rng, (4, 2, 3, 4))
    w = reference.Windows((8, 5), (4, 2), (2, 1), (1, 1), ((1, 1), (0, 1)), ("circular", "zeros"))
    options = {"stride": w.stride, "padding": w.padding, "padding_mode": w.modes}

    def loss(x, kernel):
        y = jaxconv.sharded_conv(x, kernel, mesh=mesh, spec=spec, algorithm="autotune", **options)
        return (y**2).sum() / 2

    @jax.jit
    def step(x, kernel):
        dx, dkernel = jax.grad(loss, (0, 1))(x, kernel)
        return dx, kernel - 0.01 * dkernel

    with jax.set_mesh(mesh):
        sharded = jax.make_array_from_callback(
            x.shape, jax.NamedSharding(mesh, spec), x.__getitem__
        )
        dx, updated = step(sharded, kernel)
    y = reference.passes(x, kernel, np.zeros((2, *w.out, 4)), w)[0]
    _, expected_dx, dkernel = reference.passes(x, kernel, y, w)
    (mine,) = dx.addressable_shards
    assert_close(
        (mine.data, updated.addressable_data(0)), (expected_dx[mine.index], kernel - 0.01 * dkernel)
    )
    print("step matches")


if __name__ == "__main__":
    main(*sys.argv[1:])
