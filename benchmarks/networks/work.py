"""A model's training step, or its inference on one example, as JAX programs to compile."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.networks import in_equinox, in_flax


class Work:
    """`program(wrap)(*arguments)` returns the output and any gradients.

    `wrap` is put around the model's function, as a user would put `swap`.
    """

    def __init__(self, model, training):
        self.model, self.training = model, training
        shape = (model.batch if training else 1, *model.example)
        steps = (model.steps,) if model.steps else ()
        self.x = np.random.default_rng(0).standard_normal(steps + shape, np.float32)
        batch, x = np.zeros(shape, np.float32), self.x
        self.apply, self.flax_params, state = in_flax.build(model.network, batch, training)
        params = self.flax_params
        if model.framework == "Equinox":
            x = np.moveaxis(x, -1, 1)
            self.apply, params, state = in_equinox.build(model.network, x, training, params)
        self.arguments = params, state, jnp.asarray(x)

    def program(self, wrap):
        def forward(params, state, x):
            if self.model.steps:
                return lax.scan(lambda state, x: self.apply(params, state, x)[::-1], state, x)[::-1]
            return self.apply(params, state, x)

        def loss(*arguments):
            y, state = wrap(forward)(*arguments)
            return jnp.mean(y**2), (y, state)

        def step(*arguments):
            gradients, (y, state) = jax.grad(loss, has_aux=True)(*arguments)
            return y, gradients, state

        def per_example(params, state, x):
            y, *rest = jax.vmap(step, (None, None, 0))(params, state, x[:, None])
            return y[:, 0], *rest

        if not self.training:
            return lambda *arguments: wrap(forward)(*arguments)[:1]
        return per_example if self.model.per_example else step

    def channels_last(self, y):
        return np.moveaxis(y, 1, -1) if self.model.framework == "Equinox" else y
