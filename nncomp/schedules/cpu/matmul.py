"""The matrix product, on a right operand packed into panels as wide as the register tile."""

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, lane
from nncomp.ir.ops.kinds import broadcast_index, broadcast_shapes
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, flatten
from nncomp.ir.value import Value
from nncomp.schedules.cpu.tiles import UNROLL, Partition, choose_tile, multiply

_LINE = 16  # float32 elements in a cache line


class TiledMatMul(ops.Scheduled):
    """`left` is [batch..., rows, depth...] and `panels` is [batch..., panels, depth, width].

    The depth of `left` may be several axes, each with its own loop. A task is one panel for one
    block of rows, and a thread takes neighbouring panels, so it can prefetch the next one.
    """

    left: Value
    panels: Value
    columns: Dim
    tile_rows: int

    @property
    def batch_rank(self) -> int:
        return self.panels.rank - 3

    def infer(self) -> TensorType:
        rank = self.batch_rank
        batch = broadcast_shapes(self, self.left.shape[:rank], self.panels.shape[:rank])
        return TensorType("float32", (*batch, self.left.shape[rank], self.columns))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        left, panels = operands
        *batch, count, depth, width = panels.shape
        right = np.swapaxes(panels, -2, -3).reshape(*batch, depth, count * width)
        left = left.reshape(*left.shape[: self.batch_rank + 1], depth)
        return left @ right[..., : self.columns]

    def flops(self) -> Dim:
        return 2 * self.type.size * self.panels.shape[-2]

    def emit(self, kernel: KernelBuilder) -> None:
        (*batch, rows, columns), lanes = self.shape, kernel.target.lanes
        (width,) = dims.static(self.panels.shape[-1:])
        tiles = Partition(rows, self.tile_rows)
        blocks = Partition(tiles.count, self._tiles_per_block(kernel.target))
        extents = (*batch, blocks.count, self.panels.shape[-3])
        with kernel.parallel(
            extents, self.flops() // (4 * lanes) + self.type.size // lanes
        ) as task:
            *outer, block, panel = task
            first_tile, tile_count = blocks.locate(block)
            tile_count = kernel.bind(tile_count, blocks.largest + 1)
            staged = kernel.allocate(self.tile_rows * width)
            with kernel.loop(tile_count) as tile:
                first_row, height = tiles.locate(first_tile + tile)
                first_row = kernel.bind(first_row, rows)
                for case in kernel.cases(height, tiles.sizes):
                    sums = self._multiply(kernel, task, first_row, case, tile, tile_count)
                    for number, total in enumerate(total for row in sums for total in row):
                        kernel.write(staged, number * lanes + lane(lanes), total)
                # Going through memory keeps one copy of the epilogue, with every register free.
                count = dims.minimum(width, columns - panel * width)
                if columns % lanes == 0:
                    count = lanes * dims.minimum(width // lanes, (columns - panel * width) // lanes)
                with kernel.loop(height) as row:
                    unroll = width // lanes if isinstance(count, int) else 1
                    for column, mask in kernel.vectors(count, lanes, unroll):
                        index = (*outer, first_row + row, panel * width + column)
                        kernel.store(index, kernel.read(staged, row * width + column), mask)

    def _tiles_per_block(self, target: Target) -> int:
        """A block's rows stay in the cache while the panels pass, and are worth a panel's fetch."""
        row_bytes = 4 * max(dims.typical(self.panels.shape[-2]), 1)
        panel_bytes = row_bytes * dims.typical(dims.product(self.panels.shape[-3::2]))
        if panel_bytes <= target.level2_cache_bytes // 4:
            return 8
        rows = target.level2_cache_bytes // 2 // row_bytes
        return min(max(rows, 256), 512) // self.tile_rows

    def _multiply(
        self, kernel: KernelBuilder, task: Shape, first_row: Dim, rows: int, tile: Dim, tiles: Dim
    ) -> list[list[Expr]]:
        *outer, _, panel = task
        rank, lanes = self.batch_rank, kernel.target.lanes
        depth, (width,) = self.left.shape[rank + 1 :], dims.static(self.panels.shape[-1:])
        left_batch = broadcast_index(self.left.shape[:rank], outer)
        right_batch = broadcast_index(self.panels.shape[:rank], outer)
        # The tiles of a block each prefetch a share of the next panel, evenly over their steps.
        share = kernel.bind(
            dims.minimum(dims.ceildiv(UNROLL * width, tiles), _LINE * UNROLL), _LINE * UNROLL + 1
        )
        passes = self.panels.shape[-2] // UNROLL
        likely_tiles = max(-(-dims.typical(self.shape[-2]) // self.tile_rows), 1)
        prefetches = min(-(-UNROLL * width // (_LINE * likely_tiles)), UNROLL)

        def right(step: Shape, vector: int) -> Expr:
            position = flatten(step, depth)
            turn = step[-1] % UNROLL
            if not vector and isinstance(turn, int) and turn < prefetches:
                done = flatten((*step[:-1], step[-1] // UNROLL), (*depth[:-1], depth[-1] // UNROLL))
                ahead = (tile * passes + done) * share + turn * _LINE
                start = self.panels.shape[-2] * width
                kernel.prefetch(self.panels, (*right_batch, panel, 0, start + ahead))
            index = (*right_batch, panel, position, vector * lanes + lane(lanes))
            return kernel.load(self.panels, index)

        def left(row: int, step: Shape) -> Expr:
            return kernel.load(self.left, (*left_batch, first_row + row, *step))

        return [list(row) for row in multiply(kernel, rows, width // lanes, depth, left, right)]


def packed_product(left: Value, right: Value, target: Target) -> Value:
    """[batch..., rows, depth...] times [batch..., depth, columns], with equally many batch axes."""
    *batch, depth, columns = right.shape
    rows, vectors = choose_tile(target, left.shape[len(batch)], columns)
    width = vectors * target.lanes
    count = dims.ceildiv(columns, width)
    split = ops.Reshape(
        ops.pad(right, [0], [count * width - columns]), (*batch, depth, count, width)
    )
    rank = len(batch)
    panels = ops.Transpose(split, (*range(rank), rank + 1, rank, rank + 2))
    return TiledMatMul(left, ops.Store(panels), columns, rows)


def tiled_matmul(node: ops.MatMul, target: Target) -> Value | None:
    left, right = node.left, node.right
    if all(size == 1 for size in right.shape[:-2]):  # one matrix, so the batch is only more rows
        left = ops.reshape(left, (dims.product(left.shape[:-1]), left.shape[-1]))
        right = ops.reshape(right, right.shape[-2:])
    rank = max(left.rank, right.rank)
    left, right = (ops.reshape(x, (1,) * (rank - x.rank) + x.shape) for x in (left, right))
    return ops.reshape(packed_product(left, right, target), node.shape)
