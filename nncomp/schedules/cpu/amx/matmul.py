"""The matrix product in matrix registers.

A register loads evenly spaced rows, which an image has only within one of its lines. So each line
is cut into strips of one height, and a tile is two strips. A strip that is a row short still loads
the full height, from inside its line, and stores only its own rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.statements import Rows
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, flatten
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import matmul
from nncomp.schedules.cpu.amx import registers
from nncomp.schedules.cpu.amx.registers import SIDE
from nncomp.schedules.cpu.tiles import Partition

_LEAST_WORDS = {"bfloat16": 32, "uint8": 96}  # in a left register; with fewer, vectors are as fast
_TASK_STEPS = 16  # of the depth, over all the tiles of a task
_MOST_CACHED_WORDS = 512  # of the depth, for a panel to stay in the first-level cache
_FEWEST_BLOCK_ROWS = 128


@dataclass(frozen=True)
class _Strip:
    line: Dim  # the first row of its line
    start: Dim  # where in that line it loads
    skipped: Dim  # the rows that it loads and does not store, which come first
    height: Dim  # of the rest


class MatrixMatMul(matmul.TiledMatMul):
    line: Dim  # the rows come in runs of this many
    words: int  # of the depth, in one step

    def infer(self) -> TensorType:
        self.require(self.left.shape[-1] % self._step == 0, "the depth is not whole steps")
        return super().infer()

    @property
    def _step(self) -> int:
        return self.words * products.packing(self.left.dtype)

    @property
    def _depth(self) -> Shape:
        *outer, last = self.left.shape[self.batch_rank + 1 :]
        return *outer, last // self._step

    @property
    def _strips(self) -> Partition:
        return Partition(self.line, SIDE)

    @property
    def _height(self) -> Dim:
        """A register cannot have no rows, even if there is nothing to do."""
        return dims.maximum(dims.ceildiv(self.line, self._strips.count), 1)

    def emit(self, kernel: KernelBuilder) -> None:
        strips, steps = self.shape[-2] // self.line * self._strips.count, dims.product(self._depth)
        per_task = dims.ceildiv(_TASK_STEPS, max(dims.typical(steps), 1))
        cycles = self.type.size * (steps + 2) // SIDE
        with self._each_tile(kernel, dims.ceildiv(strips, 2), per_task, cycles) as tile:
            registers.set_shapes(kernel, self._height, self.words)

            def corner(strip: _Strip) -> Shape:
                start = kernel.bind(strip.start + strip.skipped, self.line)
                return *tile.batch, strip.line + start, tile.panel

            first = kernel.bind(2 * tile.number, strips)
            count = 2 if strips % 2 == 0 else dims.minimum(2, strips - first)
            if dims.typical(steps) <= _TASK_STEPS:
                with kernel.loop(count) as number:
                    strip = self._strip(kernel, first + number)
                    self._prefetch_results(kernel, corner(strip), strip.height)
            for case in kernel.cases(count, [count] if isinstance(count, int) else [2, 1]):
                self._sum(kernel, tile, [self._strip(kernel, first + n) for n in range(case)])
            with kernel.loop(count) as number:
                strip = self._strip(kernel, first + number)
                first_row = number * SIDE + strip.skipped
                self._store(kernel, corner(strip), strip.height, tile.staged, first_row)

    def _strip(self, kernel: KernelBuilder, number: Dim) -> _Strip:
        per_line = self._strips.count
        line = kernel.bind(number // per_line, self.shape[-2] // self.line)
        first, height = self._strips.locate(kernel.bind(number - line * per_line, per_line))
        start = kernel.bind(dims.minimum(first, self.line - self._height), self.line)
        return _Strip(line * self.line, start, first - start, height)

    def _sum(self, kernel: KernelBuilder, tile: matmul.Tile, strips: Sequence[_Strip]) -> None:
        panel, rank, depth = tile.panel, self.batch_rank, self._depth
        dtype, row_elements = self.left.dtype, SIDE * products.packing(self.left.dtype)
        left_batch = broadcast_index(self.left.shape[:rank], tile.batch)
        right_batch = broadcast_index(self.panels.shape[:rank], tile.batch)

        # The tiles of a block each prefetch a share of the next panel, evenly over their steps.
        cache_lines = self.words * self.width // SIDE
        share = kernel.bind(dims.ceildiv(cache_lines, tile.block_size), cache_lines + 1)

        def left(number: int, step: Shape) -> Rows:
            strip, (*taps, part) = strips[number], step

            def index(row: Dim, element: Dim) -> Shape:
                return *left_batch, strip.line + row, *taps, part * self._step + element

            extents = self.line, self._step
            return registers.rows_of(kernel, self.left, index, extents, strip.start, self._height)

        def right(step: Shape, column: int) -> Rows:
            if not column and self._has_cold_panels:
                done = tile.in_block * dims.product(depth) + flatten(step, depth)
                with kernel.loop(share) as number:
                    ahead = (done * share + number) * row_elements
                    kernel.prefetch(self.panels, (*right_batch, panel + 1, 0, ahead))

            def index(word: Dim, element: Dim) -> Shape:
                return *right_batch, panel, word, column * row_elements + element

            first = flatten(step, depth) * self.words
            extents = self.panels.shape[-2], row_elements
            return registers.rows_of(kernel, self.panels, index, extents, first, self.words)

        def result(number: int, column: int) -> Rows:
            return registers.square(Rows(tile.staged, 0, self.width), number, column)

        cached = dims.typical(self.panels.shape[-2]) <= _MOST_CACHED_WORDS
        loads = "stream", "load" if cached else "stream"
        counts = len(strips), self.width // SIDE
        registers.multiply(kernel, dtype, counts, depth, left, right, result, loads=loads)


def step_elements(dtype: str, depth: Dim) -> int:
    """How much of the depth one step takes. Filling the depth up to whole steps costs a copy, so a
    few more steps are better if they divide it."""
    pack = products.packing(dtype)
    if not isinstance(depth, int):
        return SIDE * pack
    words = dims.ceildiv(depth, pack)
    fewest = dims.ceildiv(words, SIDE)
    steps = next((n for n in range(fewest, fewest * 3 // 2 + 1) if words % n == 0), fewest)
    return dims.ceildiv(words, steps) * pack


def matrix_product(
    left: Value, right: Value, line: Dim, target: Target, choices: Choices
) -> Value | None:
    """As `packed_product`, where the last axis of `left` is a whole number of steps."""
    pack, columns = products.packing(left.dtype), right.shape[-1]
    words = step_elements(left.dtype, left.shape[-1]) // pack
    if min(dims.typical(line), SIDE) * words < _LEAST_WORDS[left.dtype]:
        return None
    narrow = choices.vectors == 1 or dims.typical(columns) <= SIDE
    panels, rows = matmul.pack_panels(right, pack, SIDE if narrow else 2 * SIDE), 2 * SIDE
    block_rows = choices.block_rows or max(matmul.cached_rows(panels, target), _FEWEST_BLOCK_ROWS)
    block_tiles = max(block_rows // rows, 1)
    return MatrixMatMul(left, panels, columns, rows, block_tiles, left.dtype, line, words)


def matrix_matmul(node: ops.MatMul, target: Target, choices: Choices) -> Value | None:
    left, right = products.operands_for(node.left, node.right, target)
    if not target.matrix_extension(left.dtype):
        return None
    left, right = matmul.with_whole_depth(left, right, step_elements(left.dtype, left.shape[-1]))
    product = matrix_product(left, right, left.shape[-2], target, choices)
    return product and ops.reshape(product, node.shape)
