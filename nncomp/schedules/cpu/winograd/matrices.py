"""The three transforms of Winograd's F(m, 3), along one axis.

For bytes they are whole numbers, and the result is exact. Weights are multiplied by `scale` in
place of being divided, so sums come out `scale` times too large along each axis, and may wrap.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

SIDES = (2, 4)
# Infinity is the last point. The first ones lose a third as many digits as the second.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# These make an input at most 100 times as large and a weight 144 times, which fits in 16 bits.
_WHOLE_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}


@dataclass(frozen=True)
class Matrices:
    inputs: np.ndarray
    weights: np.ndarray
    outputs: np.ndarray
    scale: int

    @property
    def lost_bits(self) -> int:
        """A shift divides by the twos in `scale` squared, so a result must fit in the rest."""
        return 2 * int(math.log2(self.scale & -self.scale))

    @property
    def inverse(self) -> int:
        """A product with this divides by the other factors, even a sum that has wrapped."""
        return pow(self.scale**2 >> self.lost_bits, -1, 1 << 32)


@functools.cache
def matrices(side: int, whole: bool) -> Matrices:
    points = np.array((_WHOLE_POINTS if whole else _POINTS)[side], float)
    others = [np.delete(points, at) for at in range(len(points))]
    divisors = [np.prod(point - roots) for point, roots in zip(points, others)]
    scale = math.lcm(*map(int, divisors)) if whole else 1
    inputs = [[*np.poly(roots)[::-1], 0] for roots in others] + [[*np.poly(points)[::-1]]]
    weights = [scale * point ** np.arange(3) / divisor for point, divisor in zip(points, divisors)]
    # Infinity's weight would outgrow 16 bits, so its sums are scaled instead.
    outputs = [np.vander(points, side, increasing=True).T, scale * np.eye(side)[-1]]
    return Matrices(
        np.array(inputs), np.array([*weights, [0, 0, 1]]), np.column_stack(outputs), scale
    )
