"""From tiles of an image to points and back, and the kernels that do only that."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, both, fma, lane, masked
from nncomp.ir.ops.indexing import within
from nncomp.ir.types import FLOATS, TensorType, flatten
from nncomp.ir.value import Value
from nncomp.schedules.cpu import tiles
from nncomp.schedules.cpu.winograd.matrices import Matrices, matrices

_CHANNELS_PER_TASK = 128
_Sums = TypeVar("_Sums", np.ndarray, Expr)


def _transform(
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


def _named(kernel: KernelBuilder, mask: Mask) -> Mask:
    return None if mask is None else kernel.let(mask)


class Transform(ops.Scheduled):
    x: Value
    side: int
    image: Shape  # batch, height and width of the convolution's result

    @property
    def points(self) -> int:
        return (self.side + 2) ** 2

    @property
    def is_whole(self) -> bool:
        return self.x.dtype not in FLOATS

    @property
    def matrices(self) -> Matrices:
        return matrices(self.side, self.is_whole)

    @property
    def grid(self) -> Shape:
        batch, *sizes = self.image
        return batch, *(dims.ceildiv(size, self.side) for size in sizes)

    def _tasks(self, kernel: KernelBuilder, channels: Dim) -> Iterator[tuple[Shape, Dim, Mask]]:
        """Each tile and vector of channels."""
        lanes = kernel.target.lanes * tiles.packing(self.dtype)
        parts = dims.ceildiv(channels, _CHANNELS_PER_TASK)
        cycles = 6 * self.points * dims.product(self.grid) * channels // lanes
        with kernel.parallel((*self.grid, parts), cycles) as (*tile, part):
            for channel, mask in kernel.vectors_of_part(channels, _CHANNELS_PER_TASK, part, lanes):
                yield tuple(tile), channel, mask

    def _array_to_points(self, x: np.ndarray, before: Shape) -> np.ndarray:
        (top, left), span = dims.static(before), self.side + 2
        _, height, width = (count * self.side + 2 for count in dims.static(self.grid))
        padded = np.pad(x, [(0, 0), (0, 0), (top, height), (left, width)])
        windows = np.lib.stride_tricks.sliding_window_view(
            padded[..., :height, :width], (span, span), (2, 3)
        )[:, :, :: self.side, :: self.side]
        matrix, (count,) = self.matrices.inputs, dims.static([dims.product(self.grid)])
        points = (matrix @ windows @ matrix.T).transpose(5, 4, 0, 2, 3, 1)
        return points.reshape(self.points, count, x.shape[1])

    def _to_points(
        self, kernel: KernelBuilder, before: Shape, tile: Shape, channel: Dim, mask: Mask
    ) -> Iterator[Expr]:
        axes = []
        for position, amount, size in zip(tile[1:], before, self.x.shape[2:]):
            sources = (position * self.side - amount + step for step in range(self.side + 2))
            axes.append([(at, _named(kernel, within([at], [size]))) for at in sources])

        def load(y: Dim, x: Dim, inside: Mask) -> Expr:
            element = kernel.load(self.x, (tile[0], channel, y, x), both(mask, inside))
            return kernel.let(masked(inside, element.cast(self.dtype), 0))

        square = (
            [load(y, x, _named(kernel, both(y_inside, x_inside))) for x, x_inside in axes[1]]
            for y, y_inside in axes[0]
        )
        return _transform(kernel, self.matrices.inputs, square)

    def _array_from_points(self, sums: np.ndarray) -> np.ndarray:
        (batch, down, across), matrix = dims.static(self.grid), self.matrices.outputs
        squares = sums.reshape(self.side + 2, self.side + 2, batch, down, across, sums.shape[2])
        y = (matrix @ squares.transpose(2, 5, 3, 4, 1, 0) @ matrix.T).swapaxes(3, 4)
        y = y.reshape(*y.shape[:2], down * self.side, across * self.side)
        y = y[..., : self.image[1], : self.image[2]]
        return self._unscaled(y.astype(np.int64).astype(np.int32) if self.is_whole else y)

    def _unscaled(self, y: _Sums) -> _Sums:
        return (y * self.matrices.inverse) >> self.matrices.lost_bits if self.is_whole else y

    def _store_from_points(
        self,
        kernel: KernelBuilder,
        load: Callable[[int], Expr],
        tile: Shape,
        channel: Dim,
        mask: Mask,
    ) -> None:
        side, span, lanes = self.side, self.side + 2, kernel.target.lanes
        staged = kernel.allocate(side * side * lanes, self.dtype)
        square = ([kernel.let(load(x * span + y)) for x in range(span)] for y in range(span))
        places = itertools.product(range(side), repeat=2)
        for (column, row), element in zip(
            places, _transform(kernel, self.matrices.outputs, square)
        ):
            kernel.write(staged, (row * side + column) * lanes + lane(lanes), element)
        top, left = (position * side for position in tile[1:])
        extents = (dims.minimum(side, size - at) for size, at in zip(self.image[1:], (top, left)))
        with kernel.loops(extents) as (y, x):
            element = kernel.read(staged, (y * side + x) * lanes + lane(lanes))
            kernel.store((tile[0], channel, top + y, left + x), self._unscaled(element), mask)


class WinogradInput(Transform):
    before: Shape

    def infer(self) -> TensorType:
        shape = (self.points, dims.product(self.grid), self.x.shape[1])
        return TensorType("int16" if self.is_whole else "float32", shape)

    def contiguous_axes(self) -> Sequence[int | None]:
        return [1]

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return self._array_to_points(operands[0], self.before)

    def emit(self, kernel: KernelBuilder) -> None:
        for tile, channel, mask in self._tasks(kernel, self.x.shape[1]):
            points = self._to_points(kernel, self.before, tile, channel, mask)
            for point, element in enumerate(points):
                kernel.store((point, flatten(tile, self.grid), channel), element, mask)


class WinogradOutput(Transform):
    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, (self.image[0], self.x.shape[2], *self.image[1:]))

    def vector_axis(self) -> int:
        return 1

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return self._array_from_points(operands[0])

    def emit(self, kernel: KernelBuilder) -> None:
        for tile, channel, mask in self._tasks(kernel, self.shape[1]):
            self._emit_tile(kernel, tile, channel, mask)

    def _emit_tile(self, kernel: KernelBuilder, tile: Shape, channel: Dim, mask: Mask) -> None:
        def load(point: int) -> Expr:
            return kernel.load(self.x, (point, flatten(tile, self.grid), channel), mask)

        self._store_from_points(kernel, load, tile, channel, mask)
