"""The three transforms of Winograd's F(m, 3) along one axis, and how a kernel applies one.

For bytes they are whole numbers, and the result is exact. Weights are multiplied by `scale` in
place of being divided, so sums come out `scale` times too large along each axis, and may wrap.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, fma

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
    def taps(self) -> np.ndarray:
        """Undoes `weights`, from 0, the first pair of opposite points and infinity."""
        taps = np.zeros(self.weights.T.shape)
        taps[0, 0], taps[2, -1] = 1 / self.weights[0, 0], 1
        taps[1, 1:3] = 0.5 / self.weights[1:3, 1]
        return taps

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


def transform(
    kernel: KernelBuilder, matrix: np.ndarray, square: Iterator[list[Expr]]
) -> Iterator[Expr]:
    """matrix @ square @ matrix^T, column by column, from the rows of `square`."""

    def combine(coefficients: np.ndarray, elements: Sequence[Expr]) -> Expr:
        terms = [(float(c), element) for c, element in zip(coefficients, elements) if c]
        (first, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if first == 1 else total * first
        for factor, x in rest:
            if abs(factor) == 1:
                total = total + x if factor == 1 else total - x
            else:
                total = fma(x, factor, total)
        return kernel.let(total)

    half = [[combine(coefficients, row) for coefficients in matrix] for row in square]
    return (combine(coefficients, column) for column in zip(*half) for coefficients in matrix)
