"""Runs a network of `models` in Equinox, with the weights of its Flax twin."""

import collections
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np


def build(network, x, training, flax_params):
    """As `in_flax.build`, for a batch `x` that is channels first."""
    layers = {}

    def make(name, layer):
        shapes = eqx.filter_eval_shape(layer, key=jax.random.key(0))
        arrays = {key: np.asarray(a) for key, a in flax_params[name].items()}
        weight = np.moveaxis(arrays["kernel"], (-1, -2), (0, 1))
        bias = arrays["bias"].reshape(shapes.bias.shape) if "bias" in arrays else None
        where, leaf = (lambda m: (m.weight, m.bias)), (lambda a: a is None)
        return eqx.tree_at(where, shapes, (weight, bias), is_leaf=leaf)

    def record(name, layer):
        with jax.ensure_compile_time_eval():
            layers[name] = layer() if name.startswith("BatchNorm") else make(name, layer)
        return lambda x, *state: (x, None) if state else layers[name](x)

    jax.eval_shape(lambda x: network(EquinoxNet(record, None, training), x), x[0])
    state = eqx.nn.State(layers)
    params, static = eqx.partition(eqx.nn.delete_init_state(layers), eqx.is_array)

    def apply(params, state, x):
        def one(x):
            layers = eqx.combine(params, static)
            net = EquinoxNet(lambda name, _: layers[name], state, training)
            return network(net, x), net.state

        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(x)

    return apply, jax.tree.map(jnp.asarray, params), state


class EquinoxNet:
    """An image is one example. `find(name, constructor)` gives the layer of that Flax name."""

    relu, relu6, elu = map(staticmethod, (jax.nn.relu, jax.nn.relu6, jax.nn.elu))

    def __init__(self, find, state, training):
        self.find, self.state, self.training = find, state, training
        self.used = collections.Counter()

    def _next(self, kind, *arguments, **options):
        self.used[kind] += 1
        return self.find(f"{kind}_{self.used[kind] - 1}", functools.partial(*arguments, **options))

    def conv(self, x, features, k, stride=1, dilation=1, groups=1, bias=True):
        window = (k, stride, (k - 1) // 2 * dilation, dilation)
        return self._next("Conv", eqx.nn.Conv, x.ndim - 1, len(x), features, *window, groups, bias)(
            x
        )

    def max_pool(self, x, k, stride, pad):
        return eqx.nn.MaxPool2d(k, stride, pad)(x)

    def batch_norm(self, x):
        options = {"mode": "batch", "inference": not self.training}
        layer = self._next("BatchNorm", eqx.nn.BatchNorm, len(x), "batch", **options)
        x, self.state = layer(x, self.state)
        return x

    def dense(self, x, features):
        return self._next("Dense", eqx.nn.Linear, len(x), features)(x)

    def mean(self, x):
        return x.mean(range(1, x.ndim))

    def channels(self, x):
        return len(x)
