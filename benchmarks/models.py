"""Well-known networks in plain Flax, which know nothing of jaxconv."""

import jax.numpy as jnp
from flax import linen as nn


def conv_norm(x, features, k, stride=1, groups=1):
    x = nn.Conv(features, (k, k), stride, k // 2, feature_group_count=groups, use_bias=False)(x)
    return nn.BatchNorm(use_running_average=False)(x)


class ResNet(nn.Module):
    depths: tuple = (2, 2, 2, 2)
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(conv_norm(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                width, stride = 64 * 2**stage, 2 if stage and not block else 1
                if self.bottleneck:
                    h = nn.relu(conv_norm(nn.relu(conv_norm(x, width, 1)), width, 3, stride))
                    h = conv_norm(h, 4 * width, 1)
                else:
                    h = conv_norm(nn.relu(conv_norm(x, width, 3, stride)), width, 3)
                x = nn.relu(h + (x if x.shape == h.shape else conv_norm(x, h.shape[-1], 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


class MobileNetV2(nn.Module):
    # expansion, features, blocks, stride
    stages = (
        *((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)),
        *((6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)),
    )

    @nn.compact
    def __call__(self, x):
        x = nn.relu6(conv_norm(x, 32, 3, 2))
        for expansion, features, blocks, stride in self.stages:
            for block in range(blocks):
                wide = expansion * x.shape[-1]
                h = nn.relu6(conv_norm(x, wide, 1)) if expansion > 1 else x
                h = nn.relu6(conv_norm(h, wide, 3, 1 if block else stride, groups=wide))
                h = conv_norm(h, features, 1)
                x = x + h if x.shape == h.shape else h
        return nn.Dense(1000)(nn.relu6(conv_norm(x, 1280, 1)).mean((1, 2)))


class ConvNeXtStage(nn.Module):
    """The second stage of ConvNeXt-T."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(192, (2, 2), 2)(nn.LayerNorm()(x))
        for _ in range(3):
            h = nn.LayerNorm()(nn.Conv(192, (7, 7), feature_group_count=192)(x))
            x += nn.Dense(192)(nn.gelu(nn.Dense(4 * 192)(h)))
        return x


class UNet(nn.Module):
    widths: tuple = (32, 64, 128, 256)

    @nn.compact
    def __call__(self, x):
        def twice(x, width):
            return nn.relu(nn.Conv(width, (3, 3))(nn.relu(nn.Conv(width, (3, 3))(x))))

        skips = []
        for width in self.widths[:-1]:
            skips.append(twice(x, width))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = twice(x, self.widths[-1])
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = twice(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return nn.Conv(2, (1, 1))(x)


# name: (model, the shape of one example)
NETWORKS = {
    "ResNet-18": (ResNet(), (224, 224, 3)),
    "ResNet-50": (ResNet((3, 4, 6, 3), bottleneck=True), (224, 224, 3)),
    "MobileNetV2": (MobileNetV2(), (224, 224, 3)),
    "ConvNeXt stage": (ConvNeXtStage(), (56, 56, 96)),
    "U-Net": (UNet(), (128, 128, 3)),
}
