"""Well-known networks, written once for Flax, Equinox and PyTorch. They know nothing of jaxconv.

Each is a function of `net`, which supplies one framework's layers, and of that framework's input.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple


def conv_norm(net, x, features, k, stride=1, groups=1):
    return net.batch_norm(net.conv(x, features, k, stride, groups=groups, bias=False))


def resnet(net, x, depths=(2, 2, 2, 2), bottleneck=False):
    x = net.max_pool(net.relu(conv_norm(net, x, 64, 7, 2)), 3, 2, 1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 * 2**stage, 2 if stage and not block else 1
            h = net.relu(conv_norm(net, x, width, 1)) if bottleneck else x
            h = net.relu(conv_norm(net, h, width, 3, stride))
            h = conv_norm(net, h, 4 * width, 1) if bottleneck else conv_norm(net, h, width, 3)
            x = x if x.shape == h.shape else conv_norm(net, x, net.channels(h), 1, stride)
            x = net.relu(h + x)
    return net.dense(net.mean(x), 1000)


def mobilenet_v2(net, x):
    x = net.relu6(conv_norm(net, x, 32, 3, 2))
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)]
    stages += [(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, features, blocks, stride in stages:
        for block in range(blocks):
            wide = expansion * net.channels(x)
            h = net.relu6(conv_norm(net, x, wide, 1)) if expansion > 1 else x
            h = net.relu6(conv_norm(net, h, wide, 3, 1 if block else stride, groups=wide))
            h = conv_norm(net, h, features, 1)
            x = x + h if x.shape == h.shape else h
    return net.dense(net.mean(net.relu6(conv_norm(net, x, 1280, 1))), 1000)


def convnext_stage(net, x):
    """The second stage of ConvNeXt-T."""
    x = net.conv(net.layer_norm(x), 192, 2, 2)
    for _ in range(3):
        h = net.layer_norm(net.conv(x, 192, 7, groups=192))
        x = x + net.dense(net.gelu(net.dense(h, 4 * 192)), 192)
    return x


def unet(net, x, widths=(32, 64, 128, 256)):
    def twice(x, width):
        return net.relu(net.conv(net.relu(net.conv(x, width, 3)), width, 3))

    skips = []
    for width in widths[:-1]:
        skips.append(twice(x, width))
        x = net.max_pool(skips[-1], 2, 2, 0)
    x = twice(x, widths[-1])
    for skip, width in zip(reversed(skips), reversed(widths[:-1])):
        x = twice(net.concatenate(skip, net.up(x, width, 2, 2)), width)
    return net.conv(x, 2, 1)


def vgg11(net, x):
    for widths in [(64,), (128,), (256, 256), (512, 512), (512, 512)]:
        for width in widths:
            x = net.relu(net.conv(x, width, 3))
        x = net.max_pool(x, 2, 2, 0)
    return net.dense(net.mean(x), 1000)


def diffusion_unet(net, x, widths=(64, 128, 256)):
    """DDPM's, with one block a level and no embedding of the time."""

    def block(x, width):
        h = net.conv(net.silu(net.group_norm(x)), width, 3)
        h = net.conv(net.silu(net.group_norm(h)), width, 3)
        return h + (x if x.shape == h.shape else net.conv(x, width, 1))

    x, skips = net.conv(x, widths[0], 3), []
    for width in widths[:-1]:
        skips.append(block(x, width))
        x = net.conv(skips[-1], width, 3, 2)
    x = block(x, widths[-1])
    h = net.group_norm(x)
    x = block(x + net.attention(*(net.dense(h, widths[-1]) for _ in "qkv")), widths[-1])
    for skip, width in zip(reversed(skips), reversed(widths[:-1])):
        x = block(net.concatenate(skip, net.conv(net.doubled(x), width, 3)), width)
    return net.conv(net.silu(net.group_norm(x)), 3, 3)


def generator(net, x):
    """DCGAN's, after its projection of the noise."""
    for features in (512, 256, 128):
        x = net.relu(net.batch_norm(net.up(x, features, 4, 2)))
    return net.tanh(net.up(x, 3, 4, 2))


def audio_encoder(net, x):
    """EnCodec's, without its LSTM."""
    x = net.conv(x, 32, 7)
    for stride in (2, 4, 5, 8):
        width = net.channels(x)
        x = x + net.conv(net.elu(net.conv(net.elu(x), width // 2, 3)), width, 1)
        x = net.conv(net.elu(x), 2 * width, 2 * stride, stride)
    return net.conv(net.elu(x), 128, 7)


def vocoder(net, x):
    """HiFi-GAN's generator, with one residual block a level."""
    x = net.conv(x, 512, 7)
    for stride in (8, 8, 2, 2):
        x = net.up(net.leaky_relu(x), net.channels(x) // 2, 2 * stride, stride)
        for dilation in (1, 3):
            x = x + net.conv(net.leaky_relu(x), net.channels(x), 3, dilation=dilation)
    return net.tanh(net.conv(net.leaky_relu(x), 1, 7))


def policy(net, x):
    """For a small game's grid."""
    x = net.relu(net.conv(net.relu(net.conv(x, 16, 3)), 32, 3))
    return net.dense(net.relu(net.dense(net.mean(x), 128)), 6)


def small_classifier(net, x):
    """With no statistics over the batch, as private training needs."""
    for width in (32, 64, 128):
        x = net.max_pool(net.relu(net.group_norm(net.conv(x, width, 3))), 2, 2, 0)
    return net.dense(net.mean(x), 10)


def plain_stack(net, x):
    """13 dense layers with biases, as a network is once its normalisations are folded in."""
    x = net.relu(net.conv(x, 32, 3, 2))
    for width in (48, 96, 160, 256):
        for stride in (2, 1, 1):
            x = net.relu(net.conv(x, width, 3, stride))
    return net.mean(x)


def mobile_stack(net, x):
    """The same for 19 layers in inverted residual blocks."""
    x = net.relu(net.conv(x, 16, 3, 2))
    for features, stride in [(24, 2), (24, 1), (40, 2), (40, 1), (80, 2), (80, 1)]:
        wide = 4 * net.channels(x)
        h = net.relu(net.conv(net.relu(net.conv(x, wide, 1)), wide, 3, stride, groups=wide))
        h = net.conv(h, features, 1)
        x = x + h if x.shape == h.shape else h
    return net.mean(x)


class Model(NamedTuple):
    network: Callable
    example: tuple  # Its shape, channels last.
    batch: int = 4
    framework: str = "Flax"  # Or "Equinox", which is channels first and runs under `vmap`.
    steps: int = 0  # If any, it runs that many times under `scan`.
    per_example: bool = False  # Whether training wants each example's own gradient.


IMAGE = (224, 224, 3)
MODELS = {
    "ResNet-18": Model(resnet, IMAGE),
    "ResNet-50": Model(functools.partial(resnet, depths=(3, 4, 6, 3), bottleneck=True), IMAGE),
    "MobileNetV2": Model(mobilenet_v2, IMAGE),
    "ConvNeXt stage": Model(convnext_stage, (56, 56, 96)),
    "U-Net": Model(unet, (128, 128, 3)),
    "VGG-11": Model(vgg11, (128, 128, 3)),
    "plain stack": Model(plain_stack, (192, 192, 3)),
    "mobile stack": Model(mobile_stack, (160, 160, 3)),
    "diffusion U-Net": Model(diffusion_unet, (64, 64, 3)),
    "GAN generator": Model(generator, (4, 4, 1024), 16),
    "Equinox ResNet-18": Model(resnet, IMAGE, framework="Equinox"),
    "Equinox MobileNetV2": Model(mobilenet_v2, IMAGE, framework="Equinox"),
    "Equinox audio encoder": Model(audio_encoder, (16_000, 1), framework="Equinox"),
    "vocoder": Model(vocoder, (32, 80)),
    "policy under scan": Model(policy, (10, 10, 4), 16, steps=16),
    "per-example gradients": Model(small_classifier, (32, 32, 3), 32, per_example=True),
}
