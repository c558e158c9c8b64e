"""Runs a network of `models` in PyTorch, with the weights of its Flax twin."""

import collections
import functools

import numpy as np
import torch
from torch.nn import functional

from benchmarks.networks.in_flax import GROUPS


def calls(model, flax_params, x, training):
    """For each memory format, a call that does the model's work and returns its output."""
    formats = [torch.contiguous_format, torch.channels_last][: len(model.example) - 1]
    return {f: _call(model, flax_params, x, training, f) for f in formats}


def _call(model, flax_params, x, training, memory_format):
    def stored(a):
        return a.contiguous(memory_format=memory_format) if a.ndim == 4 else a.contiguous()

    def weight(layer, a):
        a = torch.tensor(np.asarray(a))
        if layer.startswith("ConvTranspose") and a.ndim > 2:
            a = a.flip(tuple(range(a.ndim - 2))).transpose(-1, -2)
        a = stored(a.movedim((-1, -2), (0, 1))) if a.ndim > 1 else a
        return a.requires_grad_(training and not model.per_example)

    params = {
        layer: {name: weight(layer, a) for name, a in arrays.items()}
        for layer, arrays in flax_params.items()
    }
    weights = [a for arrays in params.values() for a in arrays.values()]
    batches = [stored(torch.tensor(a).movedim(-1, 1)) for a in (x if model.steps else [x])]

    def loss(params, batches):
        ys = [model.network(TorchNet(params, training), x).movedim(1, -1) for x in batches]
        y = torch.stack(ys) if model.steps else ys[0]
        return (y**2).mean(), y

    def call():
        if training and model.per_example:
            gradient = torch.func.grad(lambda params, x: loss(params, [x[None]]), has_aux=True)
            return torch.func.vmap(gradient, (None, 0))(params, batches[0])[1][:, 0].numpy()
        with torch.set_grad_enabled(training):
            value, y = loss(params, batches)
        if training:
            torch.autograd.grad(value, weights)
        return y.detach().numpy()

    return call


class TorchNet:
    relu, relu6, silu = map(staticmethod, (functional.relu, functional.relu6, functional.silu))
    elu, leaky_relu, tanh = map(staticmethod, (functional.elu, functional.leaky_relu, torch.tanh))
    gelu = staticmethod(functools.partial(functional.gelu, approximate="tanh"))
    max_pool = staticmethod(functional.max_pool2d)

    def __init__(self, params, training):
        self.params, self.training, self.used = params, training, collections.Counter()

    def _next(self, kind, first="kernel"):
        """Flax numbers the layers of each kind in the order of their calls."""
        self.used[kind] += 1
        arrays = self.params[f"{kind}_{self.used[kind] - 1}"]
        return arrays[first], arrays.get("bias")

    def conv(self, x, features, k, stride=1, dilation=1, groups=1, bias=True):
        f = getattr(functional, f"conv{x.ndim - 2}d")
        return f(x, *self._next("Conv"), stride, (k - 1) // 2 * dilation, dilation, groups)

    def up(self, x, features, k, stride):
        f = getattr(functional, f"conv_transpose{x.ndim - 2}d")
        return f(x, *self._next("ConvTranspose"), stride, (k - stride) // 2)

    def doubled(self, x):
        return functional.interpolate(x, scale_factor=2)

    def batch_norm(self, x):
        running = torch.zeros(x.shape[1]), torch.ones(x.shape[1])
        return functional.batch_norm(x, *running, *self._next("BatchNorm", "scale"), self.training)

    def group_norm(self, x):
        return functional.group_norm(x, GROUPS, *self._next("GroupNorm", "scale"), 1e-6)

    def layer_norm(self, x):
        weights = self._next("LayerNorm", "scale")
        return functional.layer_norm(x.movedim(1, -1), x.shape[1:2], *weights, 1e-6).movedim(-1, 1)

    def dense(self, x, features):
        return functional.linear(x.movedim(1, -1), *self._next("Dense")).movedim(-1, 1)

    def attention(self, *images):
        tokens = (a.flatten(2).mT[:, None] for a in images)
        return functional.scaled_dot_product_attention(*tokens)[:, 0].mT.reshape(images[0].shape)

    def concatenate(self, *images):
        return torch.cat(images, 1)

    def mean(self, x):
        return x.mean(tuple(range(2, x.ndim)))

    def channels(self, x):
        return x.shape[1]
