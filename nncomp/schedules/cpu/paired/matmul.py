"""The product of balanced operands, whose tiles each take the paired step or the plain one."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder, part_length
from nncomp.ir.kernel.expressions import Expr, below, both, fma, lane, literal, select
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.types import TensorType, flatten
from nncomp.ir.value import Value
from nncomp.schedules.cpu import microkernels
from nncomp.schedules.cpu.matmul import Tile, TiledMatMul
from nncomp.schedules.cpu.microkernels import FLOAT32, PairedKernel
from nncomp.schedules.cpu.paired.rows import (
    COUNT,
    OUTLIERS,
    BalancedRows,
    RowLayout,
    balance_row,
    whole_number,
)
from nncomp.schedules.cpu.paired.weights import DENSITY, SCALE, TERM, BalancedWeights
from nncomp.schedules.cpu.tiles import Partition

_PLAIN = dataclasses.replace(FLOAT32, unroll=2)  # it is seldom run, so its code is kept short
_FEW_ROWS = 4  # get a short tile, whose fewer instructions let more loads of weights overlap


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
    def weights(self) -> BalancedWeights:
        return BalancedWeights(self.panels, self.left.operands[-1], self.by_column)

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

    def _of_row(self, kernel: KernelBuilder, tile: Tile, row: Dim, fact: Dim) -> Expr:
        return self._balanced(kernel, tile, row, self.layout.facts + fact)

    def _of_column(self, kernel: KernelBuilder, tile: Tile, column: Dim, fact: int) -> Expr:
        batch = broadcast_index(self.panels.shape[:-3], tile.batch)
        return kernel.load(self.by_column, (*batch, tile.panel, fact, column))

    def _multiply(self, kernel: KernelBuilder, corner: Shape, tile: Tile, height: Dim) -> None:
        self._sum(kernel, corner, tile, height)
        self._add_outliers(kernel, tile, height)

    def _sum(self, kernel: KernelBuilder, corner: Shape, tile: Tile, height: Dim) -> None:
        lanes = kernel.target.lanes

        def terms(row: Dim, vector: int) -> Expr:
            if vector >= self.micro.paired_vectors:
                return literal(0.0)
            column = self._of_column(kernel, tile, vector * lanes + lane(lanes), TERM)
            return self._of_row(kernel, tile, row, TERM) + column

        plain, tall = self._product(kernel, corner, tile, _PLAIN), None
        few = min(_FEW_ROWS, self.tile_rows // 2)
        if isinstance(self.rows, int) and self.rows <= few:  # on another function's weights
            return plain.emit_tile(kernel, 0, self.rows)
        if not isinstance(self.rows, int):
            with kernel.when(below(height, few + 1)):
                plain.emit_tile(kernel, 0, few)
            tall = below(few, height)
        densities = (self._of_row(kernel, tile, row, DENSITY) for row in range(self.tile_rows))
        least = functools.reduce(lambda a, b: select(a < b, a, b), densities)
        dense = kernel.let(least > self._of_column(kernel, tile, 0, DENSITY))
        with kernel.when(both(tall, dense)):
            paired = self._product(kernel, corner, tile, self.micro)
            dataclasses.replace(paired, initial=terms).emit_tile(kernel, 0, self.tile_rows)
        with kernel.when(both(tall, ~dense)):
            plain.emit_tile(kernel, 0, self.tile_rows)

    def _add_outliers(self, kernel: KernelBuilder, tile: Tile, height: Dim) -> None:
        lanes = kernel.target.lanes
        with kernel.loop(height) as row:
            count = whole_number(kernel, self._of_row(kernel, tile, row, COUNT))
            with kernel.loop(count) as number:
                at = OUTLIERS + 2 * number
                position, value = (self._of_row(kernel, tile, row, at + n) for n in range(2))
                step = whole_number(kernel, position, self.layout.depth)
                for vector in range(self.width // lanes):
                    place = row * self.width + vector * lanes + lane(lanes)
                    weights = self._load_panel(kernel, tile, step, vector)
                    total = fma(value, weights, kernel.read(tile.staged, place))
                    kernel.write(tile.staged, place, total)

    def _finish(self, kernel: KernelBuilder, tile: Tile, row: Dim, column: Dim, x: Expr) -> Expr:
        """The product of the two scales could underflow. Adding 0 leaves no sign on a zero."""
        x *= self._of_column(kernel, tile, column, SCALE)
        return fma(x, self._of_row(kernel, tile, row, SCALE), 0.0)


class BalancingMatMul(PairedMatMul):
    """`left` is not balanced. A task does that to a block of rows, in local memory, and then goes
    through all the panels."""

    depth_scales: Value

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        left, panels, by_column, depth_scales = operands
        rows = BalancedRows(self.left, self.depth_scales, self.dot_kind, self.tile_rows)
        return super().evaluate(rows.evaluate(left, depth_scales), panels, by_column)

    @property
    def weights(self) -> BalancedWeights:
        return BalancedWeights(self.panels, self.depth_scales, self.by_column)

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
