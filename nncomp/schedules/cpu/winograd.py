"""Winograd's F(m, 3) for 3 x 3 convolutions of stride 1.

A tile of m x m outputs is a product of polynomials, so it is fixed by its values at (m + 2)^2
points. Each point is one matrix product over the channels: 36 multiplications for 16 outputs
rather than 144.

    image -> [points, tiles, channels] @ [points, channels, filters] -> image
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.evaluator import evaluate
from nncomp.ir.graph import Graph, walk
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, both, fma, lane, masked
from nncomp.ir.ops.indexing import within
from nncomp.ir.target import Target
from nncomp.ir.types import FLOATS, TensorType, flatten
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import tiles
from nncomp.schedules.cpu.matmul import packed_product
from nncomp.schedules.cpu.winograd_matrices import SIDES, Matrices, matrices

_CHANNELS_PER_TASK = 128
# In multiply-adds, of which a core does about 20 in the time that it streams a weight from memory,
# and 14 in the time that it passes an element through a transform and the shared cache.
_WEIGHT_COST, _TRANSFORM_COST = 20, 14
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


class _Transform(ops.Scheduled):
    x: Value
    side: int
    image: Shape  # batch, height and width of the convolution's result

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
        cycles = 6 * (self.side + 2) ** 2 * dims.product(self.grid) * channels // lanes
        with kernel.parallel((*self.grid, parts), cycles) as (*tile, part):
            first = part * _CHANNELS_PER_TASK
            count = dims.minimum(_CHANNELS_PER_TASK, channels - first)
            if channels % lanes == 0:  # so that there is provably no tail
                count = lanes * dims.minimum(
                    _CHANNELS_PER_TASK // lanes, (channels - first) // lanes
                )
            for channel, mask in kernel.vectors(count, lanes):
                yield tuple(tile), first + channel, mask


class WinogradInput(_Transform):
    before: Shape

    def infer(self) -> TensorType:
        shape = ((self.side + 2) ** 2, dims.product(self.grid), self.x.shape[1])
        return TensorType("int16" if self.is_whole else "float32", shape)

    def contiguous_axes(self) -> Sequence[int | None]:
        return [1]

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (top, left), span = dims.static(self.before), self.side + 2
        _, height, width = (count * self.side + 2 for count in dims.static(self.grid))
        padded = np.pad(operands[0], [(0, 0), (0, 0), (top, height), (left, width)])
        windows = np.lib.stride_tricks.sliding_window_view(
            padded[..., :height, :width], (span, span), (2, 3)
        )[:, :, :: self.side, :: self.side]
        matrix = self.matrices.inputs
        return (
            (matrix @ windows @ matrix.T)
            .transpose(5, 4, 0, 2, 3, 1)
            .reshape(dims.static(self.shape))
        )

    def emit(self, kernel: KernelBuilder) -> None:
        for tile, channel, mask in self._tasks(kernel, self.x.shape[1]):
            square = self._load_square(kernel, tile, channel, mask)
            for point, element in enumerate(_transform(kernel, self.matrices.inputs, square)):
                kernel.store((point, flatten(tile, self.grid), channel), element, mask)

    def _load_square(
        self, kernel: KernelBuilder, tile: Shape, channel: Dim, mask: Mask
    ) -> Iterator[list[Expr]]:
        axes = []
        for position, before, size in zip(tile[1:], self.before, self.x.shape[2:]):
            sources = (position * self.side - before + step for step in range(self.side + 2))
            axes.append([(at, _named(kernel, within([at], [size]))) for at in sources])
        for y, y_inside in axes[0]:
            row = []
            for x, x_inside in axes[1]:
                inside = _named(kernel, both(y_inside, x_inside))
                element = kernel.load(self.x, (tile[0], channel, y, x), both(mask, inside))
                row.append(kernel.let(masked(inside, element.cast(self.dtype), 0)))
            yield row


def _named(kernel: KernelBuilder, mask: Mask) -> Mask:
    return None if mask is None else kernel.let(mask)


class WinogradOutput(_Transform):
    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, (self.image[0], self.x.shape[2], *self.image[1:]))

    def vector_axis(self) -> int:
        return 1

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (batch, down, across), matrix = dims.static(self.grid), self.matrices.outputs
        squares = operands[0].reshape(
            self.side + 2, self.side + 2, batch, down, across, operands[0].shape[2]
        )
        y = (matrix @ squares.transpose(2, 5, 3, 4, 1, 0) @ matrix.T).swapaxes(3, 4)
        y = y.reshape(*y.shape[:2], down * self.side, across * self.side)
        y = y[..., : self.image[1], : self.image[2]]
        return self._unscaled(y.astype(np.int64).astype(np.int32) if self.is_whole else y)

    def _unscaled(self, y: _Sums) -> _Sums:
        return (y * self.matrices.inverse) >> self.matrices.lost_bits if self.is_whole else y

    def emit(self, kernel: KernelBuilder) -> None:
        side, span, lanes = self.side, self.side + 2, kernel.target.lanes
        for tile, channel, mask in self._tasks(kernel, self.shape[1]):
            number = flatten(tile, self.grid)
            staged = kernel.allocate(side * side * lanes, self.dtype)
            square = (
                [kernel.load(self.x, (x * span + y, number, channel), mask) for x in range(span)]
                for y in range(span)
            )
            places = itertools.product(range(side), repeat=2)
            for (column, row), element in zip(
                places, _transform(kernel, self.matrices.outputs, square)
            ):
                kernel.write(staged, (row * side + column) * lanes + lane(lanes), element)
            top, left = (position * side for position in tile[1:])
            extents = (
                dims.minimum(side, size - at) for size, at in zip(self.image[1:], (top, left))
            )
            with kernel.loops(extents) as (y, x):
                element = kernel.read(staged, (y * side + x) * lanes + lane(lanes))
                kernel.store((tile[0], channel, top + y, left + x), self._unscaled(element), mask)


def _cost(node: ops.Conv, side: int, target: Target) -> float:
    batch, _, *sizes = map(dims.typical, node.shape)
    all_filters, channels = dims.static(node.weights.shape[:2])
    filters = all_filters // node.groups
    weight_cost = _WEIGHT_COST * target.lanes / 16  # memory is no slower beside narrow vectors
    if not side:
        dtype = products.operands_for(node.x, node.weights, target)[0].dtype
        rate = tiles.packing(dtype) if dtype in FLOATS else 1  # bytes are as slow as their points
        return 9 * channels * filters * max(batch * math.prod(sizes), weight_cost) / rate
    count = batch * math.prod(-(-size // side) for size in sizes)
    multiplying = channels * filters * math.hypot(count, weight_cost)
    return (side + 2) ** 2 * (multiplying + _TRANSFORM_COST * count * (channels + filters))


def _fits(weights: np.ndarray, side: int) -> bool:
    """Whether the transforms keep every bit of every result that these weights can give."""
    if weights.dtype != np.int8:
        return True
    by_sign = weights.clip(0), weights.clip(None, 0)
    largest = 255 * max(np.abs(x.sum((1, 2, 3), np.int64)).max() for x in by_sign)
    return bool(largest < 1 << (31 - matrices(side, True).lost_bits))


def winograd_conv(node: ops.Conv, target: Target, choices: Choices) -> Value | None:
    window, (batch, filters, *sizes), groups = node.window, node.shape, node.groups
    if (window.taps, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return None
    whole = tiles.saturates(node.x.dtype, target)  # so it multiplies in 16 bits anyway
    if not (whole or node.dtype == "float32"):
        return None
    sources = (value for value in walk([node.weights]) if not value.operands)
    if not all(isinstance(x, ops.Constant) for x in sources):
        return None
    dtype = "int16" if whole else "float32"
    x, weights = products.with_whole_channels(
        products.narrowest(node.x), node.weights, groups, tiles.packing(dtype)
    )
    ranked = sorted((0, *SIDES), key=lambda side: _cost(node, side, target))
    sides = ranked[: ranked.index(0)] if choices.winograd is None else {choices.winograd} & {*SIDES}
    if not sides:
        return None
    taps = evaluate(Graph([], {"taps": weights}), {})["taps"]
    if (side := next((side for side in sides if _fits(taps, side)), None)) is None:
        return None
    matrix, image, channels = matrices(side, whole).weights, (batch, *sizes), taps.shape[1]
    transformed = np.kron(matrix, matrix).astype(np.float32) @ taps.T.reshape(9, -1)
    transformed = transformed.astype(dtype, copy=False).reshape(
        -1, channels, groups, filters // groups
    )
    points: Value = WinogradInput(x, side, image, node.before)
    outer = points.shape[:2]
    points = ops.Transpose(ops.Reshape(points, (*outer, groups, channels)), (0, 2, 1, 3))
    sums = packed_product(points, ops.Constant(transformed.swapaxes(1, 2)), target, choices)
    return WinogradOutput(
        ops.Reshape(ops.Transpose(sums, (0, 2, 1, 3)), (*outer, filters)), side, image
    )
