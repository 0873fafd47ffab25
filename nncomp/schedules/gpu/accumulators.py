"""The product of two tiles in the registers of one block, on each kind of hardware."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    DescribeMatrices,
    Expr,
    LoadMatrices,
    fma,
    lane,
    literal,
    pick,
)
from nncomp.ir.kernel.statements import Synchronize
from nncomp.ir.target import Target
from nncomp.schedules.gpu.tiles import PANEL, THREADS, WARP, Tile, per_copy

Cells = list[tuple[int, int]]  # for each lane of a register, which of a thread's rows and columns


class Accumulator:
    """`left @ right`, or `left @ right^T`. A thread has some columns of some rows."""

    dtype = "float32"  # of the sums
    swizzled = False  # whether it reads such tiles
    sharing: int  # the neighbouring threads that have the same rows
    rows: list[Dim]
    columns: Dim  # a vector

    def __init__(
        self,
        kernel: KernelBuilder,
        thread: Dim,
        shape: tuple[int, int],
        transposed: bool = False,
        whole_rows: bool = False,
    ) -> None:
        """With `whole_rows`, no other threads than those `sharing` have a part of a row."""
        self._kernel, self._thread, self._transposed = kernel, thread, transposed
        self._shape = shape
        self._cells = self._arrange(*shape, whole_rows)
        self._sums = [kernel.variable(literal(0, self.dtype), len(cells)) for cells in self._cells]

    @classmethod
    def threads(cls, rows: int) -> int:
        return THREADS

    def _arrange(self, rows: int, columns: int, whole_rows: bool) -> list[Cells]:
        raise NotImplementedError

    def _multiply(self, left: Tile | Expr, right: Tile) -> None:
        raise NotImplementedError

    def barrier(self) -> None:
        """After it, the product sees what all threads have put into its tiles."""
        self._kernel.barrier()

    @contextlib.contextmanager
    def adding(
        self, left: Tile | Expr, right: Tile, lag: int = 0, first: bool = False
    ) -> Iterator[None]:
        """Add one product, whose left operand may be another one's `fragments`. The body is other
        work to overlap with it, such as starting copies. The last `lag` products may go on reading
        their tiles, until `finish`. `first` promises that the sums are still zero."""
        yield
        self._multiply(left, right)

    def finish(self, pending: int = 0) -> None:
        """Wait for the sums. `pending` products that were started later may still be running."""

    def by_row(self) -> list[Expr]:
        """For each of `rows`, the sums at `columns`."""
        found = sorted(
            (cell, piece, position)
            for piece, cells in enumerate(self._cells)
            for position, cell in enumerate(cells)
        )
        rows = itertools.groupby(found, lambda item: item[0][0])
        return [pick([(self._sums[piece], at) for _, piece, at in row]) for _, row in rows]

    def replace(self, rows: Sequence[Expr]) -> None:
        rows = list(map(self._kernel.let, rows))
        for sums, cells in zip(self._sums, self._cells):
            self._kernel.assign(sums, pick([(rows[row], column) for row, column in cells]))

    def scale(self, factors: Sequence[Expr]) -> None:
        """Multiply each of `rows` by its factor."""
        for sums, cells in zip(self._sums, self._cells):
            self._kernel.assign(sums, sums * pick([(factors[row], 0) for row, _ in cells]))

    def fragments(self, dtype: str) -> Expr:
        """The sums as a left operand. Tensor cores take 16-bit pairs in the order of their sums."""
        lanes = [(sums, position) for sums in self._sums for position in range(sums.lanes)]
        return pick(lanes).cast(dtype).bitcast("int32")

    def store(self, corner: Shape, shape: Shape, rows: Sequence[Expr], left_edge: Dim = 0) -> None:
        """Store what stands for the sums, from the row at `corner` on, in a result of `shape`.

        It goes through shared memory, so that stores are coalesced and the epilogue is there once.
        """
        staged = Tile.for_results(self._kernel, *self._shape, self.dtype)
        for row, elements in zip(self.rows, rows):
            staged.write(row, self.columns, elements)
        self._kernel.barrier()
        staged.drain(self._thread, (*corner, left_edge), shape)


class FloatAccumulator(Accumulator):
    """Fused multiply-adds. 16 x 8 threads each keep a few rows of a few vectors."""

    sharing = 8

    def _arrange(self, rows: int, columns: int, whole_rows: bool) -> list[Cells]:
        lanes, across = lane(count := columns // 8), self._thread % 8
        self.rows = [self._thread // 8 + start for start in range(0, rows, 16)]
        # Either way, the eight threads of a row read eight different sets of banks.
        self.columns = (
            across + 8 * lanes if self._transposed else lanes // 4 * 32 + across * 4 + lanes % 4
        )
        return [[(row, column) for column in range(count)] for row in range(len(self.rows))]

    def _multiply(self, left: Tile | Expr, right: Tile) -> None:
        assert isinstance(left, Tile)
        kernel = self._kernel
        with kernel.loop(left.columns) as depth:
            index = (self.columns, depth) if self._transposed else (depth, self.columns)
            vector = kernel.let(right.read(*index))
            for row, sums in zip(self.rows, self._sums):
                kernel.assign(sums, fma(kernel.let(left.read(row, depth)), vector, sums))


class _TensorCoreAccumulator(Accumulator):
    """Of every 16 x 8 sums, a thread has two neighbours in each of two rows."""

    sharing = 4

    def _place(self, tops: Sequence[Dim], left_edge: Dim, columns: int) -> None:
        lanes, bind = lane(columns // 4), self._kernel.bind
        down, across = bind(self._thread // 4 % 8, 8), bind(self._thread % 4, 4)
        self.rows = [top + down + half for top in tops for half in (0, 8)]
        self.columns = left_edge + lanes // 2 * 8 + across * 2 + lanes % 2

    @staticmethod
    def _piece(down: int, first: int, columns: int) -> Cells:
        """16 rows, in the order of the instructions' registers."""
        pairs = range(first // 4, (first + columns) // 4, 2)
        return [(2 * down + half, at + n) for at in pairs for half in (0, 1) for n in (0, 1)]


class WarpAccumulator(_TensorCoreAccumulator):
    """`mma.sync`: 2 x 2 warps, or 4 x 1, each keep squares of 16 x 16."""

    def _arrange(self, rows: int, columns: int, whole_rows: bool) -> list[Cells]:
        warp, across = self._thread // WARP, 1 if whole_rows else 2
        height, width = rows * across // (THREADS // WARP), columns // across
        self._tops = [warp // across * height + start for start in range(0, height, 16)]
        self._edges = [warp % across * width + start for start in range(0, width, 16)]
        self._place(self._tops, self._edges[0], width)
        squares = itertools.product(range(height // 16), range(0, width, 16))
        return [self._piece(down, first, 16) for down, first in squares]

    def _multiply(self, left: Tile | Expr, right: Tile) -> None:
        kernel, step = self._kernel, 2 * per_copy(right.buffer.dtype)
        if isinstance(left, Tile):
            with kernel.loop(left.columns // step) as part:
                lefts = [kernel.let(self._left(left, top, part * step)) for top in self._tops]
                self._multiply_squares(lefts, right, part * step, left.buffer.dtype)
            return
        per_top = left.lanes // len(self._tops)
        for part in range(per_top // 4):
            starts = range(4 * part, left.lanes, per_top)
            lefts = [pick([(left, start + word) for word in range(4)]) for start in starts]
            self._multiply_squares(lefts, right, part * step, right.buffer.dtype)

    def _multiply_squares(self, lefts: list[Expr], right: Tile, depth: Dim, dtype: str) -> None:
        rights = [self._kernel.let(self._right(right, depth, edge)) for edge in self._edges]
        for sums, (a, b) in zip(self._sums, itertools.product(lefts, rights)):
            self._kernel.assign(sums, expressions.mma(dtype, a, b, sums))

    # For `ldmatrix`, each eight threads give the addresses of one matrix's rows of 16 bytes.

    def _left(self, tile: Tile, row: Dim, depth: Dim) -> Expr:
        depth += self._thread // 16 % 2 * per_copy(tile.buffer.dtype)
        offset = tile.offset(row + self._thread % 16, depth)
        return LoadMatrices("int32", 4, tile.buffer, offset, transposed=False)

    def _right(self, tile: Tile, depth: Dim, column: Dim) -> Expr:
        thread = self._thread
        depth += thread // 8 % 2 * per_copy(tile.buffer.dtype)
        column += thread // 16 % 2 * 8
        row, column = (column, depth) if self._transposed else (depth, column)
        offset = tile.offset(row + thread % 8, column)
        return LoadMatrices("int32", 4, tile.buffer, offset, transposed=not self._transposed)


class Int8Accumulator(WarpAccumulator):
    """uint8 by int8. `ldmatrix` cannot transpose int8, so the right tile must be transposed."""

    dtype = "int32"


class WarpGroupAccumulator(_TensorCoreAccumulator):
    """`wgmma`: each four warps keep 64 whole rows, and the tensor cores read the tiles."""

    swizzled = True

    @classmethod
    def threads(cls, rows: int) -> int:
        return rows // 64 * THREADS

    def _arrange(self, rows: int, columns: int, whole_rows: bool) -> list[Cells]:
        self._place([self._thread // WARP * 16], 0, columns)
        group = expressions.uniform(expressions.index(self._thread // THREADS).cast("int32"))
        self._top = self._kernel.bind(group.cast("int64"), rows // 64) * 64
        return [self._piece(0, 0, columns)]

    def barrier(self) -> None:
        self._kernel.append(Synchronize("publish"))
        self._kernel.barrier()

    @contextlib.contextmanager
    def adding(
        self, left: Tile | Expr, right: Tile, lag: int = 0, first: bool = False
    ) -> Iterator[None]:
        self.start(left, right, first)
        yield
        if lag:
            self._kernel.append(Synchronize("await_products", lag))
        else:
            self.finish()

    def start(self, left: Tile | Expr, right: Tile, first: bool = False) -> None:
        (sums,), steps = self._sums, (right.columns if self._transposed else right.rows) // 16

        def described(tile: Tile, row: Dim, column: Dim) -> Expr:
            offset = tile.offset(row, column)
            return DescribeMatrices("int64", steps, tile.buffer, offset, tile.rows * PANEL)

        depth, dtype = lane(steps) * 16, right.buffer.dtype
        if isinstance(left, Tile):
            left = described(left, self._top, depth)
        rights = described(right, 0, depth) if self._transposed else described(right, depth, 0)
        product = expressions.wgmma(dtype, self._transposed, first, left, rights, sums)
        self._kernel.assign(sums, product)

    def finish(self, pending: int = 0) -> None:
        (sums,) = self._sums
        self._kernel.assign(sums, expressions.await_product(sums, pending))


def accumulator_for(target: Target, dtype: str, sides: Sequence[int]) -> type[Accumulator]:
    if dtype == "float32":
        return FloatAccumulator
    if dtype == "uint8":
        return Int8Accumulator
    whole_panels = all(side % PANEL == 0 for side in sides)
    return (
        WarpGroupAccumulator if "wgmma" in target.extensions and whole_panels else WarpAccumulator
    )
