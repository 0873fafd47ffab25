"""From tiles of an image to points and back, and the kernels that do only that."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder, part_length
from nncomp.ir.kernel.expressions import Expr, Mask, both, lane, literal, masked
from nncomp.ir.ops.indexing import within
from nncomp.ir.types import FLOATS, TensorType, flatten
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.cpu.winograd import direct
from nncomp.schedules.cpu.winograd.guard import Patch, RangeCheck, are_wide
from nncomp.schedules.cpu.winograd.matrices import Matrices, matrices, transform

_CHANNELS_PER_TASK = 128
_Sums = TypeVar("_Sums", np.ndarray, Expr)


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

    def _lanes(self, kernel: KernelBuilder) -> int:
        return kernel.target.lanes * products.packing(self.dtype)

    @contextlib.contextmanager
    def _tasks(
        self, kernel: KernelBuilder, groups: int, channels: Dim
    ) -> Iterator[tuple[Shape, Dim, Dim, Dim]]:
        """A tile, a group, and the start and length of a run of that group's `channels`. The runs
        are even, since a few channels alone would often seem wide."""
        lanes, usual = self._lanes(kernel), dims.typical(channels)
        size = lanes * math.ceil(usual / math.ceil(usual / _CHANNELS_PER_TASK) / lanes)
        extents = *self.grid, groups, dims.ceildiv(channels, size)
        cycles = 6 * self.points * dims.product(self.grid) * groups * channels // lanes
        with kernel.parallel(extents, cycles) as (*tile, group, part):
            yield tuple(tile), group, part * size, part_length(channels, size, part, lanes)

    def _patch(self, x: Value, before: Shape, tile: Shape, first: Dim, channels: Dim) -> Patch:
        corner = (position * self.side - amount for position, amount in zip(tile[1:], before))
        return Patch(x, (tile[0], first, *corner), channels, self.side)

    def _results_of(self, tile: Shape) -> Shape:
        """The rows and columns of a tile that lie inside the result."""
        places = zip(self.image[1:], tile[1:])
        return tuple(dims.minimum(self.side, size - at * self.side) for size, at in places)

    def _array_to_points(self, x: np.ndarray, before: Shape, guarded_groups: int) -> np.ndarray:
        (top, left), span = dims.static(before), self.side + 2
        _, height, width = (count * self.side + 2 for count in dims.static(self.grid))
        padded = np.pad(x, [(0, 0), (0, 0), (top, height), (left, width)])
        windows = np.lib.stride_tricks.sliding_window_view(
            padded[..., :height, :width], (span, span), (2, 3)
        )[:, :, :: self.side, :: self.side]
        windows = np.moveaxis(windows, 1, 3).reshape(-1, x.shape[1], span, span)
        points = self.matrices.inputs @ windows @ self.matrices.inputs.T
        if guarded_groups:
            wide = are_wide(np.stack(np.split(windows, guarded_groups, 1), 1))
            points[wide.repeat(x.shape[1] // guarded_groups, 1)] = np.nan
        return points.transpose(3, 2, 0, 1).reshape(self.points, *points.shape[:2])

    def _to_points(
        self,
        kernel: KernelBuilder,
        tile: Shape,
        patch: Patch,
        write: Callable[[int, Dim, Expr, Mask], None],
        guarded: bool,
    ) -> None:
        """`write` takes a point, a channel of the patch, an element and a mask."""
        check = RangeCheck(kernel, self.side) if guarded else None
        for channel, mask in kernel.vectors(patch.channels, self._lanes(kernel)):
            square = self._pixels(kernel, patch, channel, mask, check)
            for point, element in enumerate(transform(kernel, self.matrices.inputs, square)):
                write(point, channel, element, mask)
        if check:
            with check.when_wide(patch, self._results_of(tile)):
                write(0, 0, literal(math.nan), None)

    def _pixels(
        self,
        kernel: KernelBuilder,
        patch: Patch,
        channel: Dim,
        mask: Mask,
        check: RangeCheck | None,
    ) -> Iterator[list[Expr]]:
        """Row by row, so that few are in registers at once."""
        (image, first, *corner), axes = patch.corner, []
        for start, size in zip(corner, self.x.shape[2:]):
            sources = (start + step for step in range(self.side + 2))
            axes.append([(at, _named(kernel, within([at], [size]))) for at in sources])
        for row, (y, y_inside) in enumerate(axes[0]):
            pixels = []
            for column, (x, x_inside) in enumerate(axes[1]):
                inside = _named(kernel, both(y_inside, x_inside))
                element = kernel.load(self.x, (image, first + channel, y, x), both(mask, inside))
                pixels.append(kernel.let(masked(inside, element.cast(self.dtype), 0)))
                if check:
                    check.add(row, column, masked(mask, pixels[-1], 0))
            yield pixels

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
        load: Callable[[int, Dim, Mask], Expr],
        tile: Shape,
        channel: Dim,
        mask: Mask,
        fallback: tuple[Patch, direct.Weights] | None,
    ) -> None:
        """`load` takes a point, a lane's number and a mask. `fallback` is for a wide tile."""
        side, span, lanes = self.side, self.side + 2, kernel.target.lanes
        staged = kernel.allocate(side * side * lanes, self.dtype)
        square = (
            [kernel.let(load(x * span + y, lane(lanes), mask)) for x in range(span)]
            for y in range(span)
        )
        places = itertools.product(range(side), repeat=2)
        for (column, row), element in zip(places, transform(kernel, self.matrices.outputs, square)):
            kernel.write(staged, (row * side + column) * lanes + lane(lanes), element)
        if fallback:
            with kernel.when(load(0, 0, None).is_nan()):
                direct.convolve_tile(kernel, *fallback, staged)
        top, left = (position * side for position in tile[1:])
        with kernel.loops(self._results_of(tile)) as (y, x):
            element = kernel.read(staged, (y * side + x) * lanes + lane(lanes))
            kernel.store((tile[0], channel, top + y, left + x), self._unscaled(element), mask)


class WinogradInput(Transform):
    before: Shape
    guarded_groups: int = 0  # whole numbers are exact, and need no guard

    def infer(self) -> TensorType:
        shape = (self.points, dims.product(self.grid), self.x.shape[1])
        return TensorType("int16" if self.is_whole else "float32", shape)

    def contiguous_axes(self) -> Sequence[int | None]:
        return [1]

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return self._array_to_points(operands[0], self.before, self.guarded_groups)

    def emit(self, kernel: KernelBuilder) -> None:
        groups = self.guarded_groups or 1
        channels = self.x.shape[1] // groups
        with self._tasks(kernel, groups, channels) as (tile, group, start, length):
            first = group * channels + start

            def write(point: int, channel: Dim, element: Expr, mask: Mask) -> None:
                kernel.store((point, flatten(tile, self.grid), first + channel), element, mask)

            patch = self._patch(self.x, self.before, tile, first, length)
            self._to_points(kernel, tile, patch, write, guarded=self.guarded_groups > 0)


class WinogradOutput(Transform):
    """After a guarded input, `sources` holds the image and the product's panels, which are
    [points, groups, panels, channels, width]."""

    sources: tuple[Value, ...] = ()
    before: Shape = ()

    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, (self.image[0], self.x.shape[2], *self.image[1:]))

    @property
    def groups(self) -> int:
        return dims.static(self.sources[1].shape)[1] if self.sources else 1

    def contiguous_axes(self) -> Sequence[int | None]:
        return (2, 1, 4)[: len(self.operands)]

    def vector_axis(self) -> int:
        return 1

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        y = self._array_from_points(operands[0])
        if not self.sources:
            return y
        _, x, panels = operands
        weights = np.concatenate(np.moveaxis(panels, 2, 0), -1)[..., : y.shape[1] // self.groups]
        return direct.repaired(y, x, weights, self.before)

    def emit(self, kernel: KernelBuilder) -> None:
        filters, lanes = self.shape[1] // self.groups, kernel.target.lanes
        with self._tasks(kernel, self.groups, filters) as (tile, group, start, length):
            for column, mask in kernel.vectors(length, lanes):
                self._emit_tile(kernel, tile, group, start + column - lane(lanes), mask)

    def _emit_tile(
        self, kernel: KernelBuilder, tile: Shape, group: Dim, column: Dim, mask: Mask
    ) -> None:
        """`column` is the first of a vector of the group's filters."""
        first, lanes = group * (self.shape[1] // self.groups) + column, kernel.target.lanes

        def load(point: int, number: Dim, mask: Mask) -> Expr:
            return kernel.load(self.x, (point, flatten(tile, self.grid), first + number), mask)

        fallback = None
        if self.sources:
            image, panels = self.sources
            channels, width = panels.shape[3:]

            def weights(point: int, channel: Dim) -> Expr:
                place = point, group, column // width, channel, column % width + lane(lanes)
                return kernel.load(panels, place)

            fallback = self._patch(image, self.before, tile, group * channels, channels), weights
        self._store_from_points(kernel, load, tile, first + lane(lanes), mask, fallback)
