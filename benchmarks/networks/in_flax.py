"""Runs a network of `models` in Flax, whose weights the other frameworks copy."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

GROUPS = 8  # of a group norm


def build(network, x, training):
    """`apply(params, state, x) -> (y, state)`, with random `params` and its `state`."""
    model, rng = FlaxNet(network, training), np.random.default_rng(0)

    def fill(path, a):  # `model.init` would take long to compile.
        if path[-1].key != "kernel":
            return jnp.asarray(np.full(a.shape, path[-1].key in ("scale", "var"), a.dtype))
        return jnp.asarray(rng.standard_normal(a.shape, a.dtype) / int(a.size / a.shape[-1]) ** 0.5)

    def apply(params, state, x):
        return model.apply({"params": params, **state}, x, mutable=list(state))

    state = jax.tree.map_with_path(fill, jax.eval_shape(model.init, jax.random.key(0), x))
    return apply, state.pop("params"), state


class FlaxNet(nn.Module):
    network: Callable
    training: bool
    relu, relu6, gelu, silu = map(staticmethod, (nn.relu, nn.relu6, nn.gelu, nn.silu))
    elu, leaky_relu, tanh = map(staticmethod, (nn.elu, nn.leaky_relu, nn.tanh))

    @nn.compact
    def __call__(self, x):
        return self.network(self, x)

    def conv(self, x, features, k, stride=1, dilation=1, groups=1, bias=True):
        options = {"kernel_dilation": dilation, "feature_group_count": groups, "use_bias": bias}
        padding = (k - 1) // 2 * dilation
        return nn.Conv(features, (k,) * (x.ndim - 2), stride, padding, **options)(x)

    def up(self, x, features, k, stride):
        return nn.ConvTranspose(features, (k,) * (x.ndim - 2), (stride,) * (x.ndim - 2))(x)

    def doubled(self, x):
        n, height, width, channels = x.shape
        return jax.image.resize(x, (n, 2 * height, 2 * width, channels), "nearest")

    def max_pool(self, x, k, stride, pad):
        return nn.max_pool(x, (k, k), (stride, stride), [(pad, pad)] * 2)

    def batch_norm(self, x):
        return nn.BatchNorm(use_running_average=not self.training)(x)

    def group_norm(self, x):
        return nn.GroupNorm(GROUPS)(x)

    def layer_norm(self, x):
        return nn.LayerNorm()(x)

    def dense(self, x, features):
        return nn.Dense(features)(x)

    def attention(self, *images):
        tokens = (a.reshape(len(a), -1, 1, a.shape[-1]) for a in images)
        return nn.dot_product_attention(*tokens).reshape(images[0].shape)

    def concatenate(self, *images):
        return jnp.concatenate(images, -1)

    def mean(self, x):
        return x.mean(range(1, x.ndim - 1))

    def channels(self, x):
        return x.shape[-1]
