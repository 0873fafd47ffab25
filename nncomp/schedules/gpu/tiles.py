"""Tiles in shared memory, and how a block's threads fill and drain them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, Expr, Mask, below, both, lane
from nncomp.ir.types import bits
from nncomp.ir.value import Value
from nncomp.schedules.order import written_axis

WARP, THREADS = 32, 128
RESIDENT_THREADS = 2048  # the most on one multiprocessor
PANEL = 64  # columns of a swizzled tile
_DRAINED_AT_ONCE = 12  # vectors
_SECTOR = 8  # sums in the 32 bytes that memory moves at once


def per_copy(dtype: str) -> int:
    """The elements in 16 bytes, which is what a thread moves at once."""
    return 128 // bits(dtype)


@dataclass(frozen=True)
class Tile:
    """Row-major, and such that a column spans the banks: either each row is longer than it need be,
    or the tile is a run of swizzled panels."""

    kernel: KernelBuilder
    buffer: Buffer
    rows: int
    columns: int
    pitch: int  # from one row to the next, unless it is swizzled
    start: Dim = 0

    @staticmethod
    def size(dtype: str, rows: int, columns: int, swizzled: bool) -> int:
        return rows * (columns if swizzled else columns + per_copy(dtype))

    @staticmethod
    def allocate(
        kernel: KernelBuilder,
        dtype: str,
        rows: int,
        columns: int,
        stages: int = 1,
        swizzled: bool = False,
    ) -> Tile:
        size = stages * Tile.size(dtype, rows, columns, swizzled)
        buffer = kernel.allocate_shared(size, dtype, swizzled)
        return Tile(kernel, buffer, rows, columns, columns + per_copy(dtype))

    @staticmethod
    def for_results(kernel: KernelBuilder, rows: int, columns: int, dtype: str = "float32") -> Tile:
        """It takes the place of all tiles so far. Tensor cores give 8 sums of each of 4 rows at a
        time, so rows lie 8 banks apart."""
        kernel.barrier()
        kernel.release_shared()
        pitch = columns + _SECTOR
        return Tile(kernel, kernel.allocate_shared(rows * pitch, dtype), rows, columns, pitch)

    @staticmethod
    def results_bytes(rows: int, columns: int) -> int:
        return rows * (columns + _SECTOR) * 4

    def offset(self, row: Dim, column: Dim) -> Dim:
        if self.buffer.swizzled:
            return self.start + (column // PANEL * self.rows + row) * PANEL + column % PANEL
        return self.start + row * self.pitch + column

    def stage(self, number: Dim) -> Tile:
        size = Tile.size(self.buffer.dtype, self.rows, self.columns, self.buffer.swizzled)
        return replace(self, start=number * size)

    def read(self, row: Dim, column: Dim) -> Expr:
        return self.kernel.read(self.buffer, self.offset(row, column))

    def write(self, row: Dim, column: Dim, value: Expr) -> None:
        self.kernel.write(self.buffer, self.offset(row, column), value)

    def fetch(
        self, thread: Dim, source: Value, locate: Callable[[Dim, Dim], tuple[Shape, Mask]]
    ) -> None:
        """Start to fill the tile from `source`, with zeros where `locate` masks an element."""
        for row, column in self._vectors(thread, per_copy(self.buffer.dtype)):
            self.kernel.copy(self.buffer, self.offset(row, column), source, *locate(row, column))

    def drain(self, thread: Dim, corner: Shape, shape: Shape) -> None:
        """Store the tile as the part of a result of `shape` that starts at `corner`.

        A load cannot pass a store that might overlap it. So a thread takes several vectors as one,
        and waits for the epilogue's operands once for all of them. Where a vector is not one
        access, neighbouring threads take single neighbours in memory, and so still fill sectors.
        """
        (*outer, top, left_edge), width = corner, per_copy(self.buffer.dtype)
        down = _SECTOR if written_axis(self.kernel, shape, self.buffer.dtype) == len(outer) else 1
        width = width if down == 1 and shape[-1] % width == 0 else 1
        for row, column in self._vectors(thread, width, _DRAINED_AT_ONCE, down):
            inside = both(below(top + row, shape[-2]), below(left_edge + column, shape[-1], width))
            mask = None if inside is None else self.kernel.let(inside)
            self.kernel.store((*outer, top + row, left_edge + column), self.read(row, column), mask)

    def _vectors(
        self, thread: Dim, width: int, most_at_once: int = 1, down: int = 1
    ) -> Iterator[tuple[Dim, Dim]]:
        """The rows and columns that fall to this thread. Threads go `down` rows, then across."""
        across, threads = self.columns // width, self.kernel.phases[-1].threads
        iterations = -(-self.rows * across // threads)
        at_once = max(count for count in range(1, most_at_once + 1) if iterations % count == 0)
        lanes = lane(at_once * width)
        if threads % across == 0:  # a column with known bounds drops out of a filter tap's formula
            thread = thread // across * across + self.kernel.bind(thread % across, across)
        with self.kernel.loop(iterations // at_once) as iteration:
            number = (iteration * at_once + lanes // width) * threads + thread
            with self.kernel.when(below(number, self.rows * across)):
                row = number // (across * down) * down + number % down
                yield row, number // down % across * width + lanes % width
