"""Runs a network of `models` in PyTorch, with the weights of its Flax twin."""

import collections
import functools

import numpy as np
import torch
from torch.nn import functional


class TorchModel:
    """Images are channels-last views. `memory_format` is the order in which they are stored."""

    relu, relu6 = staticmethod(functional.relu), staticmethod(functional.relu6)
    gelu = staticmethod(functools.partial(functional.gelu, approximate="tanh"))

    def __init__(self, network, params, memory_format):
        self.network, self.memory_format = network, memory_format
        self.params = {
            layer: {name: self._weight(layer, np.asarray(a)) for name, a in arrays.items()}
            for layer, arrays in params.items()
        }

    def _weight(self, layer, a):
        weight = torch.tensor(a)
        if a.ndim == 4:
            up = layer.startswith("ConvTranspose")
            weight = weight.flip(0, 1).permute(2, 3, 0, 1) if up else weight.permute(3, 2, 0, 1)
            weight = weight.contiguous(memory_format=self.memory_format)
        return weight.requires_grad_()

    def training_step(self, x):
        """A call that computes the gradients, and returns the network's output."""
        x = torch.tensor(np.asarray(x)).movedim(-1, 1).contiguous(memory_format=self.memory_format)
        weights = [a for arrays in self.params.values() for a in arrays.values()]

        def step():
            self.used = collections.Counter()
            y = self.network(self, x.movedim(1, -1))
            torch.autograd.grad((y**2).mean(), weights)
            return y.detach().numpy()

        return step

    def _next(self, kind, first="kernel"):
        """Flax numbers the layers of each kind in the order of their calls."""
        self.used[kind] += 1
        arrays = self.params[f"{kind}_{self.used[kind] - 1}"]
        return arrays[first], arrays.get("bias")

    def _channels_first(self, f, x, *arguments, **options):
        return f(x.movedim(-1, 1), *arguments, **options).movedim(1, -1)

    def conv(self, x, features, k, stride, pad, groups=1, bias=True):
        weights = self._next("Conv")
        return self._channels_first(functional.conv2d, x, *weights, stride, pad, groups=groups)

    def up(self, x, features):
        weights = self._next("ConvTranspose")
        return self._channels_first(functional.conv_transpose2d, x, *weights, 2)

    def max_pool(self, x, k, stride, pad):
        return self._channels_first(functional.max_pool2d, x, k, stride, pad)

    def batch_norm(self, x):
        weights = self._next("BatchNorm", "scale")
        return self._channels_first(functional.batch_norm, x, None, None, *weights, training=True)

    def layer_norm(self, x):
        return functional.layer_norm(x, x.shape[-1:], *self._next("LayerNorm", "scale"), 1e-6)

    def dense(self, x, features):
        kernel, bias = self._next("Dense")
        return functional.linear(x, kernel.T, bias)

    def concatenate(self, images, axis):
        return torch.cat([x.movedim(axis, 1) for x in images], 1).movedim(1, axis)
