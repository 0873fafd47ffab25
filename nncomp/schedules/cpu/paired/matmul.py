"""The product of balanced operands, whose tiles each take the paired step or the plain one."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder, part_length
from nncomp.ir.kernel.expressions import Expr, below, both, fma, lane, literal, select
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, flatten
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import microkernels
from nncomp.schedules.cpu.matmul import Tile, TiledMatMul, cached_rows
from nncomp.schedules.cpu.microkernels import FLOAT32, PairedKernel
from nncomp.schedules.cpu.paired.rows import BalancedRows, RowLayout, balance_row, cycles_per_row
from nncomp.schedules.cpu.paired.weights import DENSITY, SCALE, TERM, array_of, balanced_weights
from nncomp.schedules.cpu.tiles import Partition

_PLAIN = dataclasses.replace(FLOAT32, unroll=2)  # it is seldom run, so its code is kept short
_FEW_ROWS = 4  # a plain tile of no more is as fast as the latency of its sums allows
_FEWEST_ROWS = 16  # with fewer, a product waits for its weights
_DEEPEST = 1 << 15  # a row lies on the stack
_STEPS_PER_TILE = 6  # that its terms, its scales and its test cost
_LEAST_GAIN = 1.04
_FEWEST_TASKS, _FEWEST_BLOCK_ROWS = 16, 40  # for tasks that balance their own rows
_MOST_BLOCK_BYTES = 512 << 10


class PairedMatMul(TiledMatMul):
    """`left` is `BalancedRows`, and the other operands are those of `BalancedWeights`."""

    by_column: Value
    rows: Dim

    @property
    def micro(self) -> PairedKernel:
        return microkernels.paired_by_name(self.dot_kind)

    @property
    def layout(self) -> RowLayout:
        return RowLayout(self.micro, self.tile_rows, *dims.static([self.steps]))

    def infer(self) -> TensorType:
        return TensorType("float32", (*super().infer().shape[:-2], self.rows, self.columns))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (left, panels, by_column), layout = operands, self.layout
        *batch, tiles, runs, height, words = left.shape
        rows = left.swapaxes(-2, -3).reshape(*batch, tiles * height, runs * words)
        rows, scales = rows[..., : self.rows, :], by_column[..., None, :, SCALE, :]
        sums = super().evaluate(rows[..., : layout.depth], panels)
        scales = scales.reshape(*scales.shape[:-2], -1)[..., : self.columns]
        return sums * scales * rows[..., layout.facts + SCALE, None]

    @property
    def _depth_scales(self) -> Value:
        return self.left.operands[1] if isinstance(self.left, BalancedRows) else self.operands[3]

    def has_columns(self, table: np.ndarray) -> bool:
        """Whether its weights are exactly the transpose of this matrix."""
        if (self.batch_rank, table.shape) != (0, (self.columns, self.steps)):
            return False
        panels, by_column, scales = map(array_of, (self.panels, self.by_column, self._depth_scales))
        parts = (table[at : at + self.width].T for at in range(0, len(table), self.width))
        return table.dtype == np.float32 and all(
            np.array_equal((panel * facts[SCALE] * scales[:, None])[:, : part.shape[1]], part)
            for panel, facts, part in zip(panels, by_column, parts)
        )

    def columns_at(self, indices: Value) -> Value:
        """A lookup in that table, which reads the panels."""

        def lookup(x: Value) -> Value:
            count, depth, width = x.shape
            rows = ops.Reshape(ops.swap_last_axes(x), (count * width, depth))
            return ops.Gather(ops.Slice(rows, 0, 0, self.columns), indices, 0)

        scales = lookup(ops.Slice(self.by_column, 1, SCALE, 1))
        return lookup(self.panels) * scales * self._depth_scales

    def arithmetic(self) -> str:
        return self.dot_kind

    @property
    def _depth(self) -> Shape:
        return (self.steps,)

    def _rows_of(self, tile: Tile) -> tuple[Dim, Dim]:
        first = tile.number * self.tile_rows
        return first, part_length(self.rows, self.tile_rows, tile.number, self.tile_rows)

    def _balanced(self, kernel: KernelBuilder, tile: Tile, row: Dim, position: Dim) -> Expr:
        batch = broadcast_index(self.left.shape[: self.batch_rank], tile.batch)
        return kernel.load(self.left, (*batch, tile.number, *self.layout.index(row, position)))

    def _load_left(
        self, kernel: KernelBuilder, corner: Shape, tile: Tile, row: Dim, step: Shape
    ) -> Expr:
        return self._balanced(kernel, tile, row, *step)

    def _of_row(self, kernel: KernelBuilder, tile: Tile, row: Dim, fact: int) -> Expr:
        return self._balanced(kernel, tile, row, self.layout.facts + fact)

    def _of_column(self, kernel: KernelBuilder, tile: Tile, column: Dim, fact: int) -> Expr:
        batch = broadcast_index(self.panels.shape[:-3], tile.batch)
        return kernel.load(self.by_column, (*batch, tile.panel, fact, column))

    def _multiply(self, kernel: KernelBuilder, corner: Shape, tile: Tile, height: Dim) -> None:
        lanes = kernel.target.lanes

        def terms(row: Dim, vector: int) -> Expr:
            if vector >= self.micro.paired_vectors:
                return literal(0.0)
            column = self._of_column(kernel, tile, vector * lanes + lane(lanes), TERM)
            return self._of_row(kernel, tile, row, TERM) + column

        plain, tall = self._product(kernel, corner, tile, _PLAIN), None
        if not isinstance(self.rows, int) and self.tile_rows > _FEW_ROWS:
            with kernel.when(below(height, _FEW_ROWS + 1)):
                plain.emit_tile(kernel, 0, _FEW_ROWS)
            tall = below(_FEW_ROWS, height)
        densities = (self._of_row(kernel, tile, row, DENSITY) for row in range(self.tile_rows))
        least = functools.reduce(lambda a, b: select(a < b, a, b), densities)
        dense = kernel.let(least > self._of_column(kernel, tile, 0, DENSITY))
        with kernel.when(both(tall, dense)):
            paired = self._product(kernel, corner, tile, self.micro)
            dataclasses.replace(paired, initial=terms).emit_tile(kernel, 0, self.tile_rows)
        with kernel.when(both(tall, ~dense)):
            plain.emit_tile(kernel, 0, self.tile_rows)

    def _finish(
        self, kernel: KernelBuilder, tile: Tile, row: Dim, column: Dim, total: Expr
    ) -> Expr:
        """The product of the two scales could underflow. Adding 0 leaves no sign on a zero."""
        total *= self._of_column(kernel, tile, column, SCALE)
        return fma(total, self._of_row(kernel, tile, row, SCALE), 0.0)


class BalancingMatMul(PairedMatMul):
    """`left` is not balanced. A task does that to a block of rows, in local memory, and then goes
    through all the panels."""

    depth_scales: Value

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        left, panels, by_column, depth_scales = operands
        rows = BalancedRows(self.left, self.depth_scales, self.dot_kind, self.tile_rows)
        return super().evaluate(rows.evaluate(left, depth_scales), panels, by_column)

    def _offset(self, in_block: Dim, row: Dim, position: Dim) -> Dim:
        index = in_block, *self.layout.index(row, position)
        return flatten(index, (self.block_tiles, *self.layout.shape))

    @contextlib.contextmanager
    def _each_tile(
        self, kernel: KernelBuilder, count: Dim, per_task: int, cycles: Dim
    ) -> Iterator[Tile]:
        blocks, operands = Partition(count, self.block_tiles), (self.left, self.depth_scales)
        with kernel.parallel((*self.shape[:-2], blocks.count), cycles) as (*batch, block):
            first, size = blocks.locate(block)
            size = kernel.bind(size, blocks.largest + 1)
            staged = kernel.allocate(self.tile_rows * self.width)
            rows = kernel.allocate(self.block_tiles * math.prod(self.layout.shape))
            with kernel.loops((size, self.tile_rows)) as (in_block, row):

                def write(position: Dim, vector: Expr) -> None:
                    kernel.write(rows, self._offset(in_block, row, position), vector)

                at = *batch, kernel.bind(first + in_block, count) * self.tile_rows + row
                balance_row(kernel, self.layout, *operands, at, write)
            with kernel.loops((self.panels.shape[-3], size)) as (panel, in_block):
                yield Tile(tuple(batch), panel, first + in_block, in_block, size, staged, rows)

    def _balanced(self, kernel: KernelBuilder, tile: Tile, row: Dim, position: Dim) -> Expr:
        assert tile.packed
        return kernel.read(tile.packed, self._offset(tile.in_block, row, position))


def _pays(
    micro: PairedKernel, rows: int, depth: Sequence[int], columns: int, target: Target
) -> bool:
    def cycles(rows: int, steps: float, vectors: int) -> float:
        return rows * steps * dims.ceildiv(columns, vectors * target.lanes) * vectors / 2

    steps, (tile_rows, vectors) = int(np.prod(depth)), micro.tile(target, rows, columns, Choices())
    plain = cycles(rows, steps, FLOAT32.choose_vectors(target, rows, columns))
    filled = dims.ceildiv(rows, tile_rows) * tile_rows
    paired = cycles(filled, steps / micro.gain + _STEPS_PER_TILE, vectors)
    paired += rows * cycles_per_row(depth, target.lanes)
    return rows >= _FEWEST_ROWS and plain >= _LEAST_GAIN * paired


def paired_product(
    left: Value, right: Value, target: Target, choices: Choices
) -> PairedMatMul | None:
    """As `packed_product`, where the target, the sizes and the weights all suit it."""
    micro, rank = microkernels.paired_kernel(target), right.rank - 2
    if not micro or choices.paired == 0 or {left.dtype, right.dtype} != {"float32"}:
        return None
    rows, *depth = left.shape[rank:]
    if dims.symbols(*right.shape, *depth):
        return None
    (steps, columns), usual = dims.static(right.shape[-2:]), dims.typical(rows)
    if steps > _DEEPEST:
        return None
    if not (choices.paired or _pays(micro, usual, dims.static(depth), columns, target)):
        return None
    tile_rows, vectors = micro.tile(target, rows, columns, choices if choices.paired else Choices())
    if not (weights := balanced_weights(right, micro.span, vectors * target.lanes)):
        return None
    room = min(target.level2_cache_bytes // 2, _MOST_BLOCK_BYTES) // (4 * steps)
    all_rows = usual * dims.typical(dims.product(left.shape[:rank]))
    own_rows = min(room, all_rows // _FEWEST_TASKS, usual)
    block_rows = (choices.paired and choices.block_rows) or cached_rows(weights.panels, target)
    import os

    if own := (own_rows >= _FEWEST_BLOCK_ROWS and not os.environ.get("SEP")):
        block_rows = min(block_rows, own_rows)
    block_tiles = max(
        min(block_rows // tile_rows, dims.ceildiv(dims.bounds(rows)[1], tile_rows)), 1
    )
    fields = weights.panels, columns, tile_rows, block_tiles, micro.name, weights.by_column, rows
    if own:
        return BalancingMatMul(left, *fields, weights.depth_scales)
    return PairedMatMul(BalancedRows(left, weights.depth_scales, micro.name, tile_rows), *fields)


def paired_matmul(node: ops.MatMul, target: Target, choices: Choices) -> Value | None:
    left, right = products.with_equal_rank(*products.operands_for(node.left, node.right, target))
    product = paired_product(left, right, target, choices)
    return product and ops.reshape(product, node.shape)
