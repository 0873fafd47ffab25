"""The product of rows in int8 blocks and quantised weights, in matrix registers.

A tile is 16 rows of a panel. Each block's sums leave by way of memory, to be scaled in vectors.
Products of fewer rows take the vector kernel, on the same panels.
"""

import dataclasses

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import below, lane
from nncomp.ir.kernel.statements import Rows
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.target import SIGNED_BY_UNSIGNED, Target
from nncomp.ir.types import flatten
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import int8_matmul
from nncomp.schedules.cpu.amx import registers
from nncomp.schedules.cpu.amx.registers import SIDE
from nncomp.schedules.cpu.matmul import Tile
from nncomp.schedules.cpu.tiles import Partition


class MatrixDotMatMul(int8_matmul.DotMatMul):
    def _add_blocks(self, kernel: KernelBuilder, tile: Tile, first: Dim, rows: Dim) -> None:
        total = self.shape[0]
        with kernel.when(below(SIDE - 1, total)):
            self._multiply_matrices(kernel, tile, first, rows)
        if dims.bounds(total)[0] < SIDE:
            parts = Partition(rows, self.micro.tallest(kernel.target, self.width // SIDE))
            with kernel.when(below(total, SIDE)), kernel.loop(parts.count) as part:
                start, height = parts.locate(part)
                start = kernel.bind(start, SIDE)
                for case in kernel.cases(height, parts.sizes):
                    self._multiply_tile(kernel, tile, first, start, case)

    def _multiply_matrices(self, kernel: KernelBuilder, tile: Tile, first: Dim, rows: Dim) -> None:
        """A short tile at the end loads some rows of the one before, and drops their sums."""
        steps, total, vectors = self.block // 4, self.shape[0], self.width // SIDE
        words = min(steps, SIDE)
        registers.set_shapes(kernel, SIDE, words)
        start = kernel.bind(dims.minimum(first, total - SIDE), total)
        sums = Rows(kernel.allocate(SIDE * self.width, "int32"), 0, self.width)
        unpacked = kernel.allocate(steps * self.width, "int32")
        prefetch = self._prefetcher(kernel, tile, SIDE, words)
        with kernel.loop(rows) as row:
            self._clear(kernel, tile, row)
        with kernel.loops(self.blocks) as at:
            block = flatten(at, self.blocks)
            for step in kernel.unrolled(steps, words):
                prefetch(block * steps + step)
                for vector in range(vectors if self.bits < 8 else 0):
                    weights = self._weights(kernel, tile.panel, block, step, vector)
                    kernel.write(unpacked, step * self.width + vector * SIDE + lane(SIDE), weights)

            def left(_: int, part: Shape) -> Rows:
                def index(row: Dim, word: Dim) -> Shape:
                    return row, *at[:-1], at[-1] * steps + part[0] * words + word

                return registers.rows_of(kernel, self.left, index, (total, words), start, SIDE)

            def right(part: Shape, vector: int) -> Rows:
                if self.bits < 8:
                    return Rows(unpacked, part[0] * words * self.width + vector * SIDE, self.width)

                def index(word: Dim, byte: Dim) -> Shape:
                    return tile.panel, word, 4 * vector * SIDE + byte

                word, extents = block * steps + part[0] * words, (self.steps, 4 * SIDE)
                return registers.rows_of(kernel, self.panels, index, extents, word, words)

            def multiply_from(vector: int) -> None:
                registers.multiply(
                    kernel,
                    "uint8",
                    (1, min(vectors - vector, 2)),
                    (steps // words,),
                    left,
                    lambda part, column: right(part, vector + column),
                    lambda _, column: registers.square(sums, 0, vector + column),
                    instruction=SIGNED_BY_UNSIGNED,
                )

            for vector in range(0, vectors, 2):
                multiply_from(vector)
            scales = self._scales(kernel, tile.panel, block)
            with kernel.loop(rows) as row:
                place = (first - start + row) * self.width + lane(SIDE)
                correction = self._first_sum(kernel, first + row, at)
                totals = [kernel.read(sums.buffer, place + n * SIDE) for n in range(vectors)]
                totals = [total + correction for total in totals]
                self._add_scaled(kernel, tile, first, row, at, totals, scales)


def matrix_dot_matmul(node: QuantizedMatMul, target: Target, choices: Choices) -> Value | None:
    if not target.matrix_extension("uint8") or dims.at_most(node.shape[0], SIDE - 1):
        return None

    def make(product: int8_matmul.DotMatMul) -> Value:
        block_tiles = dims.ceildiv(product.block_tiles * product.tile_rows, SIDE)
        taller = dataclasses.replace(product, tile_rows=SIDE, block_tiles=block_tiles)
        return MatrixDotMatMul(**taller.arguments())

    return int8_matmul.dot_matmul(node, target, choices, make)
