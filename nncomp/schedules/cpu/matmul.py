"""The matrix product, on a right operand packed into panels as wide as the register tile."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder, part_length
from nncomp.ir.kernel.expressions import Buffer, Expr, Mask, below, is_contiguous, lane
from nncomp.ir.kernel.statements import Rows
from nncomp.ir.ops.kinds import broadcast_index, broadcast_shapes
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, bits, flatten
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import microkernels
from nncomp.schedules.cpu.microkernels import MICRO_KERNELS, MicroKernel
from nncomp.schedules.cpu.tiles import LINE_BITS, Partition, Product

_TASK_STEPS = 256  # of the depth, over all the tiles of a task
_MOST_STEPS_AHEAD = 1024  # a longer product would evict a prefetched result before it is stored
_TILES_IF_SYMBOLIC = 3  # that share the prefetches of a panel: few, since a short input needs most
_MOST_PREFETCHES = 2  # in one step
_BYTES_PER_CYCLE = 32  # at which a core streams panels
_ROWS_BESIDE_CACHED_PANELS = 48
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 256, 512  # beside panels that come from memory


@dataclass(frozen=True)
class Tile:
    batch: Shape
    panel: Dim
    number: Dim  # among all the tiles of rows
    in_block: Dim
    block_size: Dim  # in tiles
    staged: Buffer  # for its sums
    packed: Buffer | None = None  # an operand that the task has laid out itself


class TiledMatMul(ops.Scheduled):
    """`left` is [batch..., rows, depth...] and `panels` is [batch..., panels, steps, elements].

    A step holds one 32-bit word of the depth for each column of the panel. The depth of `left` may
    be several axes, each with its own loop. Tasks go through a block of rows with one panel and
    then with the next, so a thread can prefetch that one.
    """

    left: Value
    panels: Value
    columns: Dim
    tile_rows: int
    block_tiles: int
    dot_kind: str  # the name of its micro-kernel

    @property
    def micro(self) -> MicroKernel:
        return MICRO_KERNELS[self.dot_kind]

    @property
    def pack(self) -> int:
        return products.packing(self.left.dtype)

    @property
    def batch_rank(self) -> int:
        return self.panels.rank - 3

    @property
    def width(self) -> int:
        """The columns of a panel."""
        return dims.static(self.panels.shape[-1:])[0] // self.pack

    @property
    def steps(self) -> Dim:
        return self.panels.shape[-2]

    def infer(self) -> TensorType:
        rank = self.batch_rank
        batch = broadcast_shapes(self, self.left.shape[:rank], self.panels.shape[:rank])
        shape = (*batch, self.left.shape[rank], self.columns)
        return TensorType(products.sum_type(self.left.dtype), shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (left, panels), pack = operands, self.pack
        *batch, count, steps, _ = panels.shape
        right = np.moveaxis(
            panels.reshape(*batch, count, steps, self.width, pack), (-4, -2), (-2, -1)
        )
        right = right.reshape(*batch, steps * pack, count * self.width)
        left = left.reshape(*left.shape[: self.batch_rank + 1], steps * pack)
        if self.dtype == "int32":  # exact, and fast; sums that are too large wrap
            return (left.astype(np.float64) @ right[..., : self.columns]).astype(np.int64)
        return left @ right[..., : self.columns]

    def inlined_operands(self) -> Sequence[Value]:
        return (self.panels,)  # they are stored, unless a thin product reads them in place

    def arithmetic(self) -> str:
        return self.left.dtype

    def flops(self) -> Dim:
        return 2 * self.type.size * self.steps * self.pack

    def emit(self, kernel: KernelBuilder) -> None:
        rows, steps, lanes = self.shape[-2], self.steps, kernel.target.lanes
        count = dims.ceildiv(rows, self.tile_rows)
        cycles = self.type.size * (steps + 2) // (2 * lanes)
        per_task = dims.ceildiv(_TASK_STEPS, max(dims.typical(steps), 1))
        with self._each_tile(kernel, count, per_task, cycles) as tile:
            first_row, height = self._rows_of(tile)
            corner = (*tile.batch, kernel.bind(first_row, rows), tile.panel)
            if dims.typical(steps) <= _MOST_STEPS_AHEAD:
                self._prefetch_results(kernel, corner, height)
            self._multiply(kernel, corner, tile, height)
            finish = functools.partial(self._finish, kernel, tile)
            self._store(kernel, corner, height, tile.staged, finish=finish)

    def _finish(self, kernel: KernelBuilder, tile: Tile, row: Dim, column: Dim, x: Expr) -> Expr:
        """An element of the result, from a sum of the tile."""
        return x

    def _rows_of(self, tile: Tile) -> tuple[Dim, Dim]:
        """The first, and their number."""
        return Partition(self.shape[-2], self.tile_rows).locate(tile.number)

    def _multiply(self, kernel: KernelBuilder, corner: Shape, tile: Tile, height: Dim) -> None:
        for case in kernel.cases(height, Partition(self.shape[-2], self.tile_rows).sizes):
            self._product(kernel, corner, tile, self.micro).emit_tile(kernel, 0, case)

    @contextlib.contextmanager
    def _each_tile(
        self, kernel: KernelBuilder, count: Dim, per_task: int, cycles: Dim
    ) -> Iterator[Tile]:
        """Shares out `count` tiles of rows for each panel. `cycles` is for their arithmetic."""
        blocks = Partition(count, self.block_tiles)
        parts = dims.ceildiv(dims.ceildiv(blocks.total, blocks.count), per_task)
        extents = *self.shape[:-2], blocks.count, self.panels.shape[-3], parts
        with kernel.parallel(extents, cycles + self.panels.type.bytes // _BYTES_PER_CYCLE) as task:
            *batch, block, panel, part = task
            first, size = blocks.locate(block)
            size = kernel.bind(size, blocks.largest + 1)
            staged = kernel.allocate(self.tile_rows * self.width, self.dtype)
            with kernel.loop(dims.minimum(per_task, size - part * per_task)) as iteration:
                in_block = part * per_task + iteration
                yield Tile(tuple(batch), panel, first + in_block, in_block, size, staged)

    def _index(self, corner: Shape, row: Dim, column: Dim) -> Shape:
        *outer, first_row, panel = corner
        return *outer, first_row + row, panel * self.width + column

    def _prefetch_results(self, kernel: KernelBuilder, corner: Shape, height: Dim) -> None:
        with kernel.loop(height) as row:
            for column in range(0, self.width, LINE_BITS // bits(self.dtype)):
                kernel.prefetch_result(self._index(corner, row, column))

    def _store(
        self,
        kernel: KernelBuilder,
        corner: Shape,
        height: Dim,
        staged: Buffer,
        first: Dim = 0,
        finish: Callable[[Dim, Dim, Expr], Expr] = lambda row, column, total: total,
    ) -> None:
        """Going through memory keeps one copy of the epilogue, with every register free."""

        def store(row: Dim, column: Dim, mask: Mask = None) -> None:
            element = kernel.read(staged, (first + row) * self.width + column)
            kernel.store(self._index(corner, row, column), finish(row, column, element), mask)

        lanes = kernel.target.lanes
        count = part_length(self.columns, self.width, corner[-1], lanes)
        with kernel.loop(height) as row:
            # A whole row as one long vector interleaves the steps of a slow activation.
            accesses = kernel.accesses_of(lambda: store(row, lane(self.width)))
            partial = below(count, self.width)
            if partial is not None and all(is_contiguous(x.offset) for x in accesses):
                whole = self.columns % self.width == 0
                with kernel.when(None if whole else ~partial):
                    # LLVM would take a hoisted bias apart, unless its length is a power of two.
                    most = 1 << self.width.bit_length() - 1
                    store(row, lane(most))
                    if most < self.width:
                        store(row, most + lane(self.width - most))
                if whole:
                    return
            else:
                partial = None
            with kernel.when(partial):
                for column, mask in kernel.vectors(count, lanes):
                    store(row, column, mask)

    @property
    def _depth(self) -> Shape:
        """The extents of the loops over the depth."""
        *outer, last = self.left.shape[self.batch_rank + 1 :]
        return *outer, last // self.pack

    def _product(
        self, kernel: KernelBuilder, corner: Shape, tile: Tile, micro: MicroKernel
    ) -> Product:
        batch = broadcast_index(self.panels.shape[: self.batch_rank], tile.batch)
        depth, words = self._depth, micro.unroll * micro.span  # in one pass

        # The tiles of a block each prefetch a share of the next panel, evenly over their passes.
        line, passes = LINE_BITS // bits(self.panels.dtype), self.steps // words
        per_pass, prefetches = words * self.width * self.pack, self._prefetches_per_pass(words)
        share = dims.minimum(dims.ceildiv(per_pass, tile.block_size), line * prefetches)
        share = kernel.bind(share, line * prefetches + 1)

        def right(step: Shape, vector: int) -> Expr:
            iteration = step[-1] % words
            if isinstance(iteration, int) and (number := vector * words + iteration) < prefetches:
                done = flatten((*step[:-1], step[-1] // words), (*depth[:-1], depth[-1] // words))
                ahead = (tile.in_block * passes + done) * share + number * line
                self._prefetch(kernel, batch, tile.panel + 1, ahead)
            return micro.as_words(self._load_panel(kernel, tile, flatten(step, depth), vector))

        left = functools.partial(self._load_left, kernel, corner, tile)
        vectors = self.width // kernel.target.lanes
        return Product(Rows(tile.staged, 0, self.width), vectors, depth, left, right, micro)

    def _load_left(
        self, kernel: KernelBuilder, corner: Shape, tile: Tile, row: Dim, step: Shape
    ) -> Expr:
        batch, pack = broadcast_index(self.left.shape[: self.batch_rank], tile.batch), self.pack
        index = (*batch, corner[-2] + row, *step[:-1], step[-1] * pack + lane(pack))
        return self.micro.as_words(kernel.spread(kernel.load(self.left, index), pack))

    def _load_panel(self, kernel: KernelBuilder, tile: Tile, step: Dim, vector: int) -> Expr:
        count = kernel.target.lanes * self.pack
        batch = broadcast_index(self.panels.shape[: self.batch_rank], tile.batch)
        return kernel.load(self.panels, (*batch, tile.panel, step, vector * count + lane(count)))

    def _prefetch(self, kernel: KernelBuilder, batch: Shape, panel: Dim, ahead: Dim) -> None:
        kernel.prefetch(self.panels, (*batch, panel, 0, ahead))

    @property
    def _has_cold_panels(self) -> bool:
        """Only weights are worth a prefetch."""
        return isinstance(self.panels, ops.Constant)

    def _prefetches_per_pass(self, words: int) -> int:
        if not self._has_cold_panels:
            return 0
        tile_count = _TILES_IF_SYMBOLIC
        if isinstance(rows := self.shape[-2], int):
            tile_count = min(dims.ceildiv(rows, self.tile_rows), self.block_tiles)
        lines = words * self.width * self.pack * bits(self.panels.dtype) / LINE_BITS
        return min(math.ceil(lines / tile_count), _MOST_PREFETCHES * words)


def cached_rows(panels: Value, target: Target) -> int:
    """A block's rows stay in the cache while the panels pass, and are worth a panel's fetch."""
    size = dims.typical(dims.product(panels.shape[-3:])) * bits(panels.dtype) // 8
    if stays_cached(size, target):
        return _ROWS_BESIDE_CACHED_PANELS
    return rows_beside_panels(panels.shape[-2], target)


def stays_cached(weight_bytes: int, target: Target) -> bool:
    return weight_bytes <= target.level2_cache_bytes // 4


def rows_beside_panels(steps: Dim, target: Target) -> int:
    rows = target.level2_cache_bytes // 2 // (4 * max(dims.typical(steps), 1))
    return min(max(rows, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)


def pack_panels(right: Value, pack: int, width: int) -> Value:
    (*batch, depth, columns), rank = right.shape, right.rank - 2
    count = dims.ceildiv(columns, width)
    padded = ops.pad(right, [0], [count * width - columns])
    split = ops.Reshape(padded, (*batch, depth // pack, pack, count, width))
    moved = ops.Transpose(split, (*range(rank), rank + 2, rank, rank + 3, rank + 1))
    return ops.Store(ops.Reshape(moved, (*batch, count, depth // pack, width * pack)))


def packed_product(left: Value, right: Value, target: Target, choices: Choices) -> TiledMatMul:
    """[batch..., rows, depth...] times [batch..., depth, columns], with equally many batch axes.

    The last axis of `left` is a whole number of words.
    """
    rank, columns = right.rank - 2, right.shape[-1]
    micro = microkernels.micro_kernel_for(left, right, target)
    rows, vectors = micro.tile(target, left.shape[rank], columns, choices)
    panels = pack_panels(right, products.packing(left.dtype), vectors * target.lanes)
    block_rows = choices.block_rows or cached_rows(panels, target)
    if isinstance(height := left.shape[rank], int):
        block_rows = min(block_rows, dims.ceildiv(height, rows) * rows)
    return TiledMatMul(left, panels, columns, rows, max(block_rows // rows, 1), micro.name)


def with_whole_depth(left: Value, right: Value, unit: int) -> tuple[Value, Value]:
    """A matmul's operands at one rank, with the depth filled up to a multiple of `unit`."""
    extra = dims.ceildiv(left.shape[-1], unit) * unit - left.shape[-1]
    return products.with_equal_rank(ops.pad(left, [0], [extra]), ops.pad(right, [0, 0], [extra, 0]))


def tiled_matmul(node: ops.MatMul, target: Target, choices: Choices) -> Value | None:
    left, right = microkernels.operands_for(node.left, node.right, target)
    left, right = with_whole_depth(left, right, products.packing(left.dtype))
    return ops.reshape(packed_product(left, right, target, choices), node.shape)
