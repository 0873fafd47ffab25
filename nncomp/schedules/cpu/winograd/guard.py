"""Finds the tiles whose pixels differ too much in size for Winograd.

Every result of a tile takes rounding errors from all of its pixels, and not only from its window.
So a NaN, an infinity or a no-data value such as -9999 would spoil results that do not depend on it.
A pixel's energy is its sum of squares over the channels, and a tile is wide if its energy dwarfs
that of a window. The first point of a wide tile is made NaN, which the product hands on to every
filter, and the last stage then convolves that tile directly.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Expr,
    Variable,
    across_lanes,
    below,
    both,
    fma,
    index,
    lane,
    literal,
    masked,
    select,
)
from nncomp.ir.ops.indexing import within
from nncomp.ir.value import Value

# Of a tile's energy. Even pixels give a window a quarter, so errors grow at most 32 times.
_LEAST_SHARE = 2.0**-12
_TAPS = list(itertools.product(range(3), repeat=2))


@dataclass(frozen=True)
class Patch:
    """The pixels that a tile reads, in a run of channels."""

    x: Value
    corner: Shape  # the first image, channel, row and column, which may lie in the padding
    channels: Dim
    side: int

    def load(self, kernel: KernelBuilder, step: Dim, row: Dim, column: Dim) -> Expr:
        """One of a pixel's vectors of channels, with zeros where there are none."""
        (image, first, top, left), lanes = self.corner, kernel.target.lanes
        channel, place = step * lanes + lane(lanes), (top + row, left + column)
        present = None if self.channels % lanes == 0 else below(channel, self.channels)
        mask = both(present, within(place, self.x.shape[2:]))
        return masked(mask, kernel.load(self.x, (image, first + channel, *place), mask), 0)


class RangeCheck:
    """A first test that costs one FMA for each vector that the transform loads, and an exact one.

    Every window holds one of the middle pixels, so a tile is narrow if none of those is small.
    """

    def __init__(self, kernel: KernelBuilder, side: int) -> None:
        def zero() -> Variable:
            return kernel.variable(literal(0.0), kernel.target.lanes)

        middle = itertools.product(range(2, max(side, 3)), repeat=2)
        self._kernel, self._middle = kernel, {place: zero() for place in middle}
        self._others = zero(), zero()  # two, so that an FMA need not wait for the one before

    def add(self, row: int, column: int, pixel: Expr) -> None:
        energy = self._middle.get((row, column), self._others[column % 2])
        self._kernel.assign(energy, fma(pixel, pixel, energy))

    @contextlib.contextmanager
    def when_wide(self, patch: Patch, results: Shape) -> Iterator[None]:
        """`results` counts the tile's rows and columns that lie inside the result."""
        kernel, (first, *rest) = self._kernel, list[Expr]([*self._middle.values(), *self._others])
        least = kernel.let(across_lanes("sum", sum(rest, first)) * _LEAST_SHARE)
        ample = both(*(_reaches(across_lanes("sum", x), least) for x in self._middle.values()))
        assert ample is not None
        with kernel.when(~ample), kernel.when(_has_small_window(kernel, patch, results, least)):
            yield


def _reaches(energy: Expr, least: Expr) -> Expr:
    """False if `least` is NaN or infinite, as it is long before a transform could overflow."""
    return energy - least >= 0.0


def _has_small_window(kernel: KernelBuilder, patch: Patch, results: Shape, least: Expr) -> Expr:
    """A window of zeros has no size of its own, and counts as one of ones. So black borders and
    empty regions are narrow beside ordinary pixels."""
    span, lanes = patch.side + 2, kernel.target.lanes
    energies = kernel.allocate(span * span)
    with kernel.loops((span, span)) as (row, column):
        squares = kernel.variable(literal(0.0), lanes)
        with kernel.loop(dims.ceildiv(patch.channels, lanes)) as step:
            pixel = kernel.let(patch.load(kernel, step, row, column))
            kernel.assign(squares, fma(pixel, pixel, squares))
        kernel.write(energies, row * span + column, across_lanes("sum", squares))
    found, ones = kernel.variable(literal(0, "bool")), index(9 * patch.channels).cast("float32")
    with kernel.loops(results) as (row, column):
        first, *rest = (kernel.read(energies, (row + y) * span + column + x) for y, x in _TAPS)
        window = kernel.let(sum(rest, first))
        kernel.assign(found, found | ~_reaches(select(window.equals(0.0), ones, window), least))
    return found


def are_wide(patches: np.ndarray) -> np.ndarray:
    """The exact test by NumPy, of [..., channels, rows, columns]."""
    energies = np.square(patches).sum(-3)
    least = energies.sum((-2, -1), keepdims=True) * _LEAST_SHARE
    windows = np.lib.stride_tricks.sliding_window_view(energies, (3, 3), (-2, -1)).sum((-2, -1))
    return ~(np.where(windows == 0, 9 * patches.shape[-3], windows) - least >= 0).all((-2, -1))
