"""The product of two tiles in the registers of one block, on each kind of hardware."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from nncomp.ir.dims import Dim
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    DescribeMatrices,
    Expr,
    LoadMatrices,
    apply,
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
        self._cells = self._arrange(*shape, whole_rows)
        self._sums = [kernel.variable(literal(0, self.dtype), len(cells)) for cells in self._cells]

    @classmethod
    def threads(cls, rows: int) -> int:
        return THREADS

    def _arrange(self, rows: int, columns: int, whole_rows: bool) -> list[Cells]:
        raise NotImplementedError

    def _multiply(self, left: Tile, right: Tile) -> None:
        raise NotImplementedError

    def barrier(self) -> None:
        """After it, the product sees what all threads have put into its tiles."""
        self._kernel.barrier()

    @contextlib.contextmanager
    def adding(self, left: Tile, right: Tile, lag: int = 0) -> Iterator[None]:
        """Add one product. The body is other work to overlap with it, such as starting copies.
        The last `lag` products may go on reading their tiles, until `finish`."""
        yield
        self._multiply(left, right)

    def finish(self) -> None:
        pass

    def row(self, number: int) -> Expr:
        """The sums at one of `rows`, and at `columns`."""
        found = {
            column: (sums, position)
            for sums, cells in zip(self._sums, self._cells)
            for position, (row, column) in enumerate(cells)
            if row == number
        }
        return pick([found[column] for column in sorted(found)])

    def scale(self, factors: Sequence[Expr]) -> None:
        """Multiply each of `rows` by its factor."""
        for sums, cells in zip(self._sums, self._cells):
            self._kernel.assign(sums, sums * pick([(factors[row], 0) for row, _ in cells]))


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

    def _multiply(self, left: Tile, right: Tile) -> None:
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

    def _multiply(self, left: Tile, right: Tile) -> None:
        kernel, step = self._kernel, 2 * per_copy(left.buffer.dtype)
        with kernel.loop(left.columns // step) as turn:
            lefts = [kernel.let(self._left(left, top, turn * step)) for top in self._tops]
            rights = [kernel.let(self._right(right, turn * step, edge)) for edge in self._edges]
            for sums, (a, b) in zip(self._sums, itertools.product(lefts, rights)):
                kernel.assign(sums, expressions.mma(left.buffer.dtype, a, b, sums))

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


class ByteAccumulator(WarpAccumulator):
    """uint8 by int8. `ldmatrix` cannot turn bytes over, so the right tile must be transposed."""

    dtype = "int32"


class WarpGroupAccumulator(_TensorCoreAccumulator):
    """`wgmma`: each four warps keep 64 whole rows, and the tensor cores read the tiles."""

    swizzled = True

    @classmethod
    def threads(cls, rows: int) -> int:
        return rows // 64 * THREADS

    def _arrange(self, rows: int, columns: int, whole_rows: bool) -> list[Cells]:
        self._place([self._thread // WARP * 16], 0, columns)
        return [self._piece(0, 0, columns)]

    def barrier(self) -> None:
        self._kernel.append(Synchronize("publish"))
        self._kernel.barrier()

    @contextlib.contextmanager
    def adding(self, left: Tile, right: Tile, lag: int = 0) -> Iterator[None]:
        kernel, (sums,), steps = self._kernel, self._sums, left.columns // 16

        def described(tile: Tile, row: Dim, column: Dim) -> Expr:
            offset = tile.offset(row, column)
            return DescribeMatrices("int64", steps, tile.buffer, offset, tile.rows * PANEL)

        depth = lane(steps) * 16
        lefts = described(left, self._thread // THREADS * 64, depth)
        rights = described(right, 0, depth) if self._transposed else described(right, depth, 0)
        dtype = left.buffer.dtype
        kernel.assign(sums, expressions.wgmma(dtype, self._transposed, lefts, rights, sums))
        yield
        if lag:
            kernel.append(Synchronize("await_products", lag))
        else:
            self.finish()

    def finish(self) -> None:
        (sums,) = self._sums
        self._kernel.assign(sums, apply("await_product", sums))


def accumulator_for(target: Target, dtype: str, sides: Sequence[int]) -> type[Accumulator]:
    if dtype == "float32":
        return FloatAccumulator
    if dtype == "uint8":
        return ByteAccumulator
    whole_panels = all(side % PANEL == 0 for side in sides)
    return (
        WarpGroupAccumulator if "wgmma" in target.extensions and whole_panels else WarpAccumulator
    )
