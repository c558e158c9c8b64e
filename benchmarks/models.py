"""Well-known networks, written once for plain Flax and for PyTorch. They know nothing of jaxconv.

Each is a function of `net`, which supplies the layers, and of a channels-last batch.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from flax import linen as nn


def conv_norm(net, x, features, k, stride=1, groups=1):
    return net.batch_norm(net.conv(x, features, k, stride, k // 2, groups, bias=False))


def resnet(net, x, depths=(2, 2, 2, 2), bottleneck=False):
    x = net.max_pool(net.relu(conv_norm(net, x, 64, 7, 2)), 3, 2, 1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 * 2**stage, 2 if stage and not block else 1
            h = net.relu(conv_norm(net, x, width, 1)) if bottleneck else x
            h = net.relu(conv_norm(net, h, width, 3, stride))
            h = conv_norm(net, h, 4 * width, 1) if bottleneck else conv_norm(net, h, width, 3)
            x = x if x.shape == h.shape else conv_norm(net, x, h.shape[-1], 1, stride)
            x = net.relu(h + x)
    return net.dense(x.mean((1, 2)), 1000)


def mobilenet_v2(net, x):
    x = net.relu6(conv_norm(net, x, 32, 3, 2))
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)]
    stages += [(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, features, blocks, stride in stages:
        for block in range(blocks):
            wide = expansion * x.shape[-1]
            h = net.relu6(conv_norm(net, x, wide, 1)) if expansion > 1 else x
            h = net.relu6(conv_norm(net, h, wide, 3, 1 if block else stride, groups=wide))
            h = conv_norm(net, h, features, 1)
            x = x + h if x.shape == h.shape else h
    return net.dense(net.relu6(conv_norm(net, x, 1280, 1)).mean((1, 2)), 1000)


def convnext_stage(net, x):
    """The second stage of ConvNeXt-T."""
    x = net.conv(net.layer_norm(x), 192, 2, 2, 0)
    for _ in range(3):
        h = net.layer_norm(net.conv(x, 192, 7, 1, 3, groups=192))
        x = x + net.dense(net.gelu(net.dense(h, 4 * 192)), 192)
    return x


def unet(net, x, widths=(32, 64, 128, 256)):
    def twice(x, width):
        return net.relu(net.conv(net.relu(net.conv(x, width, 3, 1, 1)), width, 3, 1, 1))

    skips = []
    for width in widths[:-1]:
        skips.append(twice(x, width))
        x = net.max_pool(skips[-1], 2, 2, 0)
    x = twice(x, widths[-1])
    for skip in reversed(skips):
        x = twice(net.concatenate([skip, net.up(x, skip.shape[-1])], -1), skip.shape[-1])
    return net.conv(x, 2, 1, 1, 0)


def vgg11(net, x):
    for widths in [(64,), (128,), (256, 256), (512, 512), (512, 512)]:
        for width in widths:
            x = net.relu(net.conv(x, width, 3, 1, 1))
        x = net.max_pool(x, 2, 2, 0)
    return net.dense(x.mean((1, 2)), 1000)


class FlaxModel(nn.Module):
    network: Callable
    relu, relu6, gelu = map(staticmethod, (nn.relu, nn.relu6, nn.gelu))
    concatenate = staticmethod(jnp.concatenate)

    @nn.compact
    def __call__(self, x):
        return self.network(self, x)

    def conv(self, x, features, k, stride, pad, groups=1, bias=True):
        return nn.Conv(features, (k, k), stride, pad, feature_group_count=groups, use_bias=bias)(x)

    def up(self, x, features):
        return nn.ConvTranspose(features, (2, 2), (2, 2))(x)

    def max_pool(self, x, k, stride, pad):
        return nn.max_pool(x, (k, k), (stride, stride), [(pad, pad)] * 2)

    def batch_norm(self, x):
        return nn.BatchNorm(use_running_average=False)(x)

    def layer_norm(self, x):
        return nn.LayerNorm()(x)

    def dense(self, x, features):
        return nn.Dense(features)(x)


RESNET_50 = functools.partial(resnet, depths=(3, 4, 6, 3), bottleneck=True)

# name: (model, the shape of one example)
NETWORKS = {
    "ResNet-18": (FlaxModel(resnet), (224, 224, 3)),
    "ResNet-50": (FlaxModel(RESNET_50), (224, 224, 3)),
    "MobileNetV2": (FlaxModel(mobilenet_v2), (224, 224, 3)),
    "ConvNeXt stage": (FlaxModel(convnext_stage), (56, 56, 96)),
    "U-Net": (FlaxModel(unet), (128, 128, 3)),
    "VGG-11": (FlaxModel(vgg11), (128, 128, 3)),
}
