"""Direct convolution of the tiles that `guard` finds wide. It is rare, so its code is small.

The taps are recovered from the transformed weights, since a copy would add a quarter or more.
"""

import itertools
from collections.abc import Callable

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, Expr, fma, lane, literal, select
from nncomp.schedules.cpu.winograd.guard import Patch
from nncomp.schedules.cpu.winograd.matrices import matrices, transform

# Of the sum of a filter's taps. A smaller tap is the rounding error of a zero, which a huge pixel
# would bring to light.
_NOISE = 2.0**-21

Weights = Callable[[int, Dim], Expr]  # a vector of filters, for a point and a channel


def _taps(kernel: KernelBuilder, side: int, weights: Weights, channel: Dim) -> list[Expr]:
    """Column by column."""
    span = side + 2
    square = ([weights(x * span + y, channel) for x in range(span)] for y in range(span))
    taps = list(transform(kernel, matrices(side, False).taps, square))
    noise = kernel.let(sum(map(abs, taps[1:]), abs(taps[0])) * _NOISE)
    return [kernel.let(select(abs(tap) < noise, 0.0, tap)) for tap in taps]


def convolve_tile(kernel: KernelBuilder, patch: Patch, weights: Weights, results: Buffer) -> None:
    """`results` takes a vector of filters for each position of the tile, row by row."""
    side, span, lanes = patch.side, patch.side + 2, kernel.target.lanes
    pixels = kernel.allocate(span * span * lanes)
    with kernel.loop(side * side) as position:
        kernel.write(results, position * lanes + lane(lanes), literal(0.0))
    with kernel.loop(dims.ceildiv(patch.channels, lanes)) as step:
        with kernel.loops((span, span)) as (row, column):
            vector = patch.load(kernel, step, row, column)
            kernel.write(pixels, (row * span + column) * lanes + lane(lanes), vector)
        with kernel.loop(dims.minimum(lanes, patch.channels - step * lanes)) as member:
            taps = _taps(kernel, side, weights, step * lanes + member)
            with kernel.loops((side, side)) as (row, column):
                place = (row * side + column) * lanes + lane(lanes)
                total = kernel.read(results, place)
                for (x, y), tap in zip(itertools.product(range(3), repeat=2), taps):
                    pixel = kernel.read(pixels, ((row + y) * span + column + x) * lanes + member)
                    total = fma(pixel, tap, total)
                kernel.write(results, place, total)


def repaired(y: np.ndarray, x: np.ndarray, weights: np.ndarray, before: Shape) -> np.ndarray:
    """By NumPy, `y` with direct results for its NaNs. `weights` is [points, groups, channels,
    filters]."""
    if not np.isnan(y).any():
        return y
    span, groups = round(len(weights) ** 0.5), weights.shape[1]
    matrix, squares = (
        matrices(span - 2, False).taps,
        weights.reshape(span, span, *weights.shape[1:]),
    )
    taps = np.concatenate(matrix @ squares.transpose(2, 4, 3, 1, 0) @ matrix.T).astype(np.float32)
    taps[abs(taps) < abs(taps).sum((2, 3), keepdims=True) * _NOISE] = 0
    after = tuple(
        n + 2 - size - amount for n, size, amount in zip(y.shape[2:], x.shape[2:], before)
    )
    conv = ops.Conv(ops.Constant(x), ops.Constant(taps), (1, 1), (1, 1), before, after, groups)
    return np.where(np.isnan(y), conv.evaluate(x, taps), y)
