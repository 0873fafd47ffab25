"""Winograd's F(m, 3) for 3 x 3 convolutions of stride 1.

A tile of m x m outputs is a product of polynomials, so it is fixed by its values at (m + 2)^2
points. Each point is one matrix product over the channels: 36 multiplications for 16 outputs
rather than 144.

    image -> [points, tiles, channels] @ [points, channels, filters] -> image

A tile with a NaN or a huge pixel is convolved directly instead: see `guard`.
"""

from nncomp.schedules.cpu.winograd.conv import winograd_conv

__all__ = ["winograd_conv"]
