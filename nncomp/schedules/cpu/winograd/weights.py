"""Transforms the weights: now if they are constant, and in each call if they are an input."""

from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import below, lane
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.schedules.cpu.packing import across_columns
from nncomp.schedules.cpu.winograd.matrices import matrices, transform

LARGEST_WEIGHT = 2.0**40  # the guard keeps pixels below 2^64
_CHANNELS_PER_TASK = 32


def transformed(taps: np.ndarray, side: int, whole: bool) -> np.ndarray:
    """From [groups, filters, channels * 9] to [points, groups, channels, filters]."""
    matrix, (groups, filters, _) = matrices(side, whole).weights, taps.shape
    by_tap = taps.reshape(groups, filters, -1, 3, 3).transpose(4, 3, 0, 2, 1)  # column by column
    points = np.kron(matrix, matrix).astype(np.float32) @ by_tap.reshape(9, -1)
    return points.astype("int16" if whole else "float32", copy=False).reshape(-1, *by_tap.shape[2:])


class WinogradWeights(ops.Scheduled):
    """`transformed`, of floats."""

    taps: Value
    side: int

    def infer(self) -> TensorType:
        groups, filters, depth = self.taps.shape
        return TensorType("float32", ((self.side + 2) ** 2, groups, depth // 9, filters))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return transformed(operands[0], self.side, False)

    def contiguous_axes(self) -> Sequence[int | None]:
        return (2,)

    def emit(self, kernel: KernelBuilder) -> None:
        (_, groups, channels, filters), lanes = self.shape, kernel.target.lanes
        size, matrix = _CHANNELS_PER_TASK, matrices(self.side, False).weights
        extents = groups, dims.ceildiv(channels, size), dims.ceildiv(filters, lanes)
        with kernel.parallel(extents, self.type.size // 2) as (group, part, vector):
            count = size if channels % size == 0 else dims.minimum(size, channels - part * size)
            taps, first = (
                kernel.allocate(9 * size * lanes),
                (group, vector * lanes, 9 * size * part),
            )
            for step, elements in across_columns(kernel, self.taps, first, 9 * count):
                kernel.write(taps, step * lanes + lane(lanes), elements)
            with kernel.loop(9 * count) as step:
                too_large = abs(kernel.read(taps, step * lanes + lane(lanes))) >= LARGEST_WEIGHT
                kernel.check(self, too_large, "a weight that is an input must be below 2^40")
            with kernel.loop(count) as channel:
                places = [(9 * channel + tap) * lanes + lane(lanes) for tap in range(9)]
                square = ([kernel.read(taps, at) for at in places[n : n + 3]] for n in (0, 3, 6))
                column = vector * lanes + lane(lanes)
                inside = None if filters % lanes == 0 else below(column, filters)
                for point, element in enumerate(transform(kernel, matrix, square)):
                    kernel.store((point, group, part * size + channel, column), element, inside)
