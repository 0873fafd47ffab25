"""Products with weights that are inputs, as under torch.compile, and so cannot be packed ahead.

A task packs its panel into local memory, and multiplies a block of rows by it. Meanwhile it
prefetches the source of the next panel, so the weights come from memory once and are never stored.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, Expr, below, lane, masked
from nncomp.ir.kernel.statements import Prefetch
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.ops.views import behind_views
from nncomp.ir.target import Target
from nncomp.ir.types import any_index, bits
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.matmul import Tile, TiledMatMul, rows_beside_panels, stays_cached
from nncomp.schedules.cpu.microkernels import FLOAT32, MOST_VECTORS, operands_for
from nncomp.schedules.cpu.tiles import Partition
from nncomp.schedules.cpu.transposing import transposed

_MOST_PANEL_BYTES = 896 << 10  # it lies on the stack
_MANY_ROWS = 96  # for these, weights that stay in the cache are better packed once


def across_columns(
    kernel: KernelBuilder, weights: Value, first: Shape, depth: Dim
) -> Iterator[tuple[Dim, Expr]]:
    """Each step from `first` on, with the vector of the columns from `first` on.

    `weights` is [..., columns, steps], so squares are transposed. The last column repeats.
    """
    (*batch, column, step), lanes = first, kernel.target.lanes
    last = weights.shape[-2] - 1
    columns = [kernel.bind(dims.minimum(column + n, last), last + 1) for n in range(lanes)]
    for position, mask in kernel.vectors(depth, lanes):
        rows = [
            kernel.spread(kernel.load(weights, (*batch, at, step + position), mask), lanes)
            for at in columns
        ]
        start = position - lane(lanes)
        for offset, vector in enumerate(transposed(kernel, [masked(mask, x, 0) for x in rows])):
            with kernel.when(None if mask is None else below(start + offset, depth)):
                yield start + offset, vector


class PackingMatMul(TiledMatMul):
    """`panels` is not packed: [batch..., columns, depth], with either axis contiguous.

    With `taps`, its depth runs over channels and then taps, and that of `left` the other way round.
    """

    vectors: int
    lanes: int
    taps: int
    by_column: bool

    @property
    def batch_rank(self) -> int:
        return self.panels.rank - 2

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def steps(self) -> Dim:
        return self.panels.shape[-1]

    def contiguous_axes(self) -> Sequence[int | None]:
        return self.left.rank - 1, self.panels.rank - (1 if self.by_column else 2)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        left, right = operands
        by_tap = right.reshape(*right.shape[:-1], -1, self.taps).swapaxes(-1, -2)
        right = by_tap.reshape(right.shape)
        return left.reshape(*left.shape[: self.batch_rank + 1], -1) @ right.swapaxes(-1, -2)

    @contextlib.contextmanager
    def _each_tile(
        self, kernel: KernelBuilder, count: Dim, per_task: int, cycles: Dim
    ) -> Iterator[Tile]:
        blocks = Partition(count, self.block_tiles)
        extents = *self.shape[:-2], blocks.count, dims.ceildiv(self.columns, self.width)
        with kernel.parallel(extents, cycles + self.panels.type.bytes // 8) as task:
            *batch, block, panel = task
            first, size = blocks.locate(block)
            size = kernel.bind(size, blocks.largest + 1)
            staged = kernel.allocate(self.tile_rows * self.width)
            packed = self._pack(kernel, broadcast_index(self.panels.shape[:-2], batch), panel)
            with kernel.loop(size) as in_block:
                yield Tile(tuple(batch), panel, first + in_block, in_block, size, staged, packed)

    def _pack(self, kernel: KernelBuilder, batch: Shape, panel: Dim) -> Buffer:
        (steps,), lanes = dims.static([self.steps]), self.lanes
        packed = kernel.allocate(steps * self.width)

        def write(step: Dim, vector: Dim, elements: Expr) -> None:
            row = step % self.taps * (steps // self.taps) + step // self.taps
            kernel.write(packed, (vector * steps + row) * lanes + lane(lanes), elements)

        if self.by_column:
            with kernel.loop(self.vectors) as vector:
                first = *batch, panel * self.width + vector * lanes, 0
                for step, elements in across_columns(kernel, self.panels, first, steps):
                    write(step, vector, elements)
            return packed
        with kernel.loop(steps) as step:
            for vector in range(self.vectors):
                column = panel * self.width + vector * lanes + lane(lanes)
                inside = None if self.columns % self.width == 0 else below(column, self.columns)
                elements = kernel.load(self.panels, (*batch, column, step), inside)
                write(step, vector, masked(inside, elements, 0))
        return packed

    def _load_panel(self, kernel: KernelBuilder, tile: Tile, step: Dim, vector: int) -> Expr:
        assert tile.packed
        return kernel.read(
            tile.packed, (vector * self.steps + step) * self.lanes + lane(self.lanes)
        )

    def _prefetch(self, kernel: KernelBuilder, batch: Shape, panel: Dim, ahead: Dim) -> None:
        """`ahead` counts elements in the order in which the panel's source lies in memory."""
        first = panel * self.width
        if not self.by_column:
            kernel.prefetch(self.panels, (*batch, first + ahead % self.width, ahead // self.width))
        elif place := kernel.locate(self.panels, (*batch, first, 0)):
            kernel.append(Prefetch(place[0], place[1] + ahead))

    @property
    def _has_cold_panels(self) -> bool:
        return True


def is_live(weights: Value) -> bool:
    """Whether they are a view of an input, with a depth that is known."""
    source, _ = behind_views(narrow := products.narrowest(weights), any_index(weights.shape))
    return isinstance(source, ops.Input) and not dims.symbols(*narrow.shape)


def packing_product(
    left: Value, right: Value, taps: int, target: Target, choices: Choices
) -> Value | None:
    """[batch..., rows, depth...] times [batch..., columns, depth]."""
    rows, (columns, depth) = left.shape[right.rank - 2], dims.static(right.shape[-2:])
    widest = min(_MOST_PANEL_BYTES // (4 * depth * target.lanes), MOST_VECTORS)
    block_rows = choices.block_rows or rows_beside_panels(depth, target)
    is_small = stays_cached(columns * depth * bits(right.dtype) // 8, target)
    if left.dtype != "float32" or not widest or (is_small and dims.typical(rows) > _MANY_ROWS):
        return None
    vectors = min(choices.vectors or FLOAT32.choose_vectors(target, rows, columns), widest)
    tile_rows, _ = FLOAT32.tile(target, rows, columns, Choices(vectors, choices.rows))
    by_column = products.is_by_column(ops.swap_last_axes(right))
    block_tiles = max(block_rows // tile_rows, 1)
    tiling = columns, tile_rows, block_tiles, FLOAT32.name
    return PackingMatMul(left, right, *tiling, vectors, target.lanes, taps, by_column)


def packing_matmul(node: ops.MatMul, target: Target, choices: Choices) -> Value | None:
    if not is_live(node.right) or node.type.size == node.shape[-1]:  # one row is only a sum
        return None
    left, right = products.with_equal_rank(*operands_for(node.left, node.right, target))
    product = packing_product(left, ops.swap_last_axes(right), 1, target, choices)
    return product and ops.reshape(product, node.shape)
