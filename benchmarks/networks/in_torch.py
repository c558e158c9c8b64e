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


def weights(flax_params, memory_format):
    def weight(layer, a):
        a = torch.tensor(np.asarray(a))
        if layer.startswith("ConvTranspose") and a.ndim > 2:
            a = a.flip(tuple(range(a.ndim - 2))).transpose(-1, -2)
        return _stored(a.movedim((-1, -2), (0, 1)), memory_format) if a.ndim > 1 else a

    return {
        layer: {name: weight(layer, a) for name, a in arrays.items()}
        for layer, arrays in flax_params.items()
    }


def output(model, params, batches, training):
    """Channels last, for a batch at each of the model's steps."""
    ys = [_last(model.network(TorchNet(params, training), x)) for x in batches]
    return torch.stack(ys) if model.steps else ys[0]


def _last(x):
    """`x` with its channels last. The export to ONNX takes no negative axis."""
    return x.movedim(1, x.ndim - 1)


def _stored(a, memory_format):
    return a.contiguous(memory_format=memory_format) if a.ndim == 4 else a.contiguous()


def _call(model, flax_params, x, training, memory_format):
    params, learns = weights(flax_params, memory_format), training and not model.per_example
    leaves = [a.requires_grad_(learns) for arrays in params.values() for a in arrays.values()]
    steps = x if model.steps else [x]
    batches = [_stored(torch.tensor(a).movedim(-1, 1), memory_format) for a in steps]

    def loss(params, batches):
        y = output(model, params, batches, training)
        return (y**2).mean(), y

    def call():
        if training and model.per_example:
            gradient = torch.func.grad(lambda params, x: loss(params, [x[None]]), has_aux=True)
            return torch.func.vmap(gradient, (None, 0))(params, batches[0])[1][:, 0].numpy()
        with torch.set_grad_enabled(training):
            value, y = loss(params, batches)
        if training:
            torch.autograd.grad(value, leaves)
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
        scale, bias = self._next("BatchNorm", "scale")
        running = (torch.tensor(np.full(scale.numel(), n, np.float32)) for n in (0, 1))
        return functional.batch_norm(x, *running, scale, bias, self.training)

    def group_norm(self, x):
        return functional.group_norm(x, GROUPS, *self._next("GroupNorm", "scale"), 1e-6)

    def layer_norm(self, x):
        weights = self._next("LayerNorm", "scale")
        return functional.layer_norm(_last(x), weights[0].shape, *weights, 1e-6).movedim(
            x.ndim - 1, 1
        )

    def dense(self, x, features):
        return functional.linear(_last(x), *self._next("Dense")).movedim(x.ndim - 1, 1)

    def attention(self, *images):
        tokens = (_last(a.flatten(2))[:, None] for a in images)
        y = functional.scaled_dot_product_attention(*tokens)[:, 0]
        return _last(y).reshape(images[0].shape)

    def concatenate(self, *images):
        return torch.cat(images, 1)

    def mean(self, x):
        return x.mean(tuple(range(2, x.ndim)))

    def channels(self, x):
        return x.shape[1]
