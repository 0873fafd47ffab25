"""Networks from an image to an image, for the zoo."""

import torch
from torch import nn


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Skip(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


def unet(rank, width, levels=4):
    conv, up, pool = (
        getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "MaxPool")
    )

    def pair(channels, filters):
        return (
            conv(channels, filters, 3, 1, 1),
            nn.ReLU(),
            conv(filters, filters, 3, 1, 1),
            nn.ReLU(),
        )

    def level(channels, filters, remaining):
        if remaining == 1:
            return pair(channels, filters)
        below = Skip(
            pool(2), *level(filters, 2 * filters, remaining - 1), up(2 * filters, filters, 2, 2)
        )
        return *pair(channels, filters), below, *pair(2 * filters, filters)

    return nn.Sequential(*level(3, width, levels), conv(width, 2, 1))


def latent_decoder():
    """Like the one that ends a diffusion model, at half the width and without attention."""

    def layer(channels, filters):
        return nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, filters, 3, 1, 1)

    def blocks(width):
        return [Residual(*layer(width, width), *layer(width, width)) for _ in range(2)]

    layers = [nn.Conv2d(4, 256, 3, 1, 1), *blocks(256)]
    for channels, filters in ((256, 256), (256, 128), (128, 64)):
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(channels, filters, 3, 1, 1)]
        layers += blocks(filters)
    return nn.Sequential(*layers, *layer(64, 3))


def dilated_denoiser():
    layers = [nn.Conv2d(3, 64, 3, 1, 1), nn.ReLU()]
    for step in (2, 3, 4, 3, 2):
        layers += [nn.Conv2d(64, 64, 3, 1, step, step), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, 1, 1))
