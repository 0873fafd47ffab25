"""All three stages in one kernel, for an image of many tiles and weights that stay in the cache.

A task takes a block of tiles to their points, multiplies, and comes back. The points, which are
larger than the image, then never leave the core.
"""

from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, Expr, Mask, below, lane
from nncomp.ir.kernel.statements import Rows
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, unflatten
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.matmul import pack_panels
from nncomp.schedules.cpu.microkernels import FLOAT32
from nncomp.schedules.cpu.tiles import LINE_BITS, Product
from nncomp.schedules.cpu.winograd import direct
from nncomp.schedules.cpu.winograd.guard import Patch
from nncomp.schedules.cpu.winograd.transforms import Transform, WinogradInput

_LINE = LINE_BITS // 32  # elements
_MOST_STACK_BYTES = 768 << 10
_FEWEST_TASKS = 32
_LEAST_POINTS_PER_WEIGHT = 4  # with fewer, moving them costs less than rereading the weights


def _pitch(length: int) -> int:
    """An odd number of cache lines, so that rows fall in different sets."""
    return (dims.ceildiv(length, _LINE) | 1) * _LINE


class WinogradBlocks(Transform):
    """`panels` is [groups, panels, points * channels, width]. A block has `strips` of rows."""

    before: Shape
    panels: Value
    filters: int  # of a group
    tile_rows: int
    strips: int

    @property
    def channels(self) -> int:
        return dims.static(self.panels.shape)[2] // self.points

    @property
    def width(self) -> int:
        return dims.static(self.panels.shape)[3]

    def infer(self) -> TensorType:
        filters = self.panels.shape[0] * self.filters
        return TensorType("float32", (self.image[0], filters, *self.image[1:]))

    def contiguous_axes(self) -> Sequence[int | None]:
        return 1, 3

    def vector_axis(self) -> int:
        return 1

    def flops(self) -> Dim:
        return 2 * self.points * dims.product(self.grid) * self.channels * self.shape[1]

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (x, panels), groups = operands, len(operands[1])
        points = self._array_to_points(x, self.before, groups)
        weights = panels.swapaxes(1, 2).reshape(groups, self.points, self.channels, -1)
        weights = weights[..., : self.filters]
        grouped = np.moveaxis(points.reshape(*points.shape[:2], groups, self.channels), 2, 0)
        y = self._array_from_points(np.concatenate(grouped @ weights, 2))
        return direct.repaired(y, x, weights.swapaxes(0, 1), self.before)

    def emit(self, kernel: KernelBuilder) -> None:
        total, size = dims.product(self.grid), self.strips * self.tile_rows
        (groups, panels, *_), lanes = self.panels.shape, kernel.target.lanes
        extents, cycles = (dims.ceildiv(total, size), groups), self.flops() // (2 * lanes)
        with kernel.parallel(extents, cycles) as (block, group):
            points = kernel.allocate(size * self.points * _pitch(self.channels))
            sums = kernel.allocate(size * self.points * _pitch(self.width))
            count = dims.minimum(size, total - block * size)
            strips = dims.ceildiv(count, self.tile_rows)
            with kernel.loop(strips * self.tile_rows) as row:  # the last tile fills up its strip
                tile = self._tile(kernel, dims.minimum(block * size + row, total - 1))

                def write(point: int, channel: Dim, element: Expr, _: Mask) -> None:
                    kernel.write(points, self._place(row, point, self.channels) + channel, element)

                self._to_points(kernel, tile, self._patch_of(tile, group), write, guarded=True)
            with kernel.loop(panels) as panel:
                with kernel.loops((self.points, strips)) as (each, strip):
                    self._prefetch(
                        kernel, block * size + strip * self.tile_rows, group, panel, each
                    )
                    self._multiply(kernel, points, sums, (group, panel, each, strip))
                with kernel.loop(count) as row:
                    tile = self._tile(kernel, block * size + row)
                    for column, mask in kernel.vectors_of_part(
                        self.filters, self.width, panel, lanes
                    ):
                        at = group, panel, row, column - panel * self.width - lane(lanes)
                        self._store(kernel, sums, at, tile, mask)

    def _patch_of(self, tile: Shape, group: Dim) -> Patch:
        return self._patch(self.x, self.before, tile, group * self.channels, self.channels)

    def _place(self, row: Dim, point: Dim, length: int) -> Dim:
        return (point * self.strips * self.tile_rows + row) * _pitch(length)

    def _tile(self, kernel: KernelBuilder, number: Dim) -> Shape:
        number = kernel.bind(number, dims.product(self.grid))
        return tuple(map(kernel.bind, unflatten(number, self.grid), self.grid))

    def _prefetch(
        self, kernel: KernelBuilder, first: Dim, group: Dim, panel: Dim, point: Dim
    ) -> None:
        """The transforms would wait for memory, which the products leave idle. So each point asks
        for one line of a tile's results, and for new pixels of that tile in the next block."""
        side, last = self.side, dims.product(self.grid) - 1

        def line(tiles_ahead: int) -> tuple[Dim, Dim, Dim]:
            image, y, x = self._tile(
                kernel, dims.minimum(first + point // side + tiles_ahead, last)
            )
            return image, y * side + point % side, x * side

        with kernel.when(below(point, self.tile_rows * side)):
            image, y, x = line(0)
            with kernel.loop(side) as step:
                for column in range(0, self.width, _LINE):
                    channel = group * self.filters + panel * self.width + column
                    kernel.prefetch_result((image, channel, y, x + step))
            image, y, x = line(self.strips * self.tile_rows)
            share = dims.ceildiv(self.channels, _LINE * self.panels.shape[1])
            y, x = y + 2 - self.before[0], x + 2 - self.before[1]  # its neighbours read the rest
            with kernel.loops((side, share)) as (step, part):
                channel = group * self.channels + (panel * share + part) * _LINE
                kernel.prefetch(self.x, (image, channel, y, x + step))

    def _multiply(self, kernel: KernelBuilder, points: Buffer, sums: Buffer, at: Shape) -> None:
        (group, panel, point, strip), lanes = at, kernel.target.lanes

        def left(row: Dim, step: Shape) -> Expr:
            return kernel.read(points, self._place(row, point, self.channels) + step[0])

        def right(step: Shape, vector: int) -> Expr:
            index = group, panel, point * self.channels + step[0], vector * lanes + lane(lanes)
            return kernel.load(self.panels, index)

        results = Rows(sums, self._place(0, point, self.width), _pitch(self.width))
        product = Product(results, self.width // lanes, (self.channels,), left, right)
        product.emit_tile(kernel, strip * self.tile_rows, self.tile_rows)

    def _store(
        self, kernel: KernelBuilder, sums: Buffer, at: Shape, tile: Shape, mask: Mask
    ) -> None:
        (group, panel, row, column), lanes = at, kernel.target.lanes

        def load(point: int, number: Dim, _: Mask) -> Expr:
            return kernel.read(sums, self._place(row, point, self.width) + column + number)

        def weights(point: int, channel: Dim) -> Expr:
            step = point * self.channels + channel
            return kernel.load(self.panels, (group, panel, step, column + lane(lanes)))

        channel = group * self.filters + panel * self.width + column + lane(lanes)
        fallback = self._patch_of(tile, group), weights
        self._store_from_points(kernel, load, tile, channel, mask, fallback)


def in_blocks(
    points: WinogradInput, weights: Value, target: Target, choices: Choices
) -> Value | None:
    """`weights` is [points, groups, channels, filters]."""
    count, groups, channels, filters = dims.static(weights.shape)
    one_image = dict.fromkeys(dims.symbols(points.image[0]), 1)  # a symbolic batch is often that
    total = dims.typical(dims.substitute(points.shape[1], one_image))
    rows, vectors = FLOAT32.tile(target, total, filters, Choices(choices.vectors))
    width = vectors * target.lanes
    # Every block reads all the weights. If they do not fit this cache, it takes more tiles.
    caches = 4 * count * channels * filters / target.level2_cache_bytes
    strips = 1 if caches <= 1 else 2
    stack = 4 * count * strips * rows * (_pitch(channels) + _pitch(width))
    fits = caches <= 3 and stack <= _MOST_STACK_BYTES
    points_dominate = total * (channels + filters) >= _LEAST_POINTS_PER_WEIGHT * channels * filters
    pays = points_dominate and total * groups >= _FEWEST_TASKS * strips * rows
    if not (fits and choices.takes("in_blocks", pays)):
        return None
    right = ops.Reshape(ops.move_axis(weights, 1, 0), (groups, count * channels, filters))
    panels = pack_panels(right, 1, width)
    return WinogradBlocks(
        points.x, points.side, points.image, points.before, panels, filters, rows, strips
    )
