"""Tiles in shared memory, and the product of two of them in the registers of one block.

In float32, 16 x 8 threads each keep a few rows of a few vectors. In 16 bits, 2 x 2 warps each keep
squares of 16 x 16, in the layout of `mma.sync`: eight elements a thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Buffer,
    Expr,
    LoadMatrices,
    Mask,
    Variable,
    below,
    fma,
    lane,
    literal,
)
from nncomp.ir.types import bits
from nncomp.ir.value import Value

WARP, THREADS = 32, 128
SMALLEST = 32  # the sides of a product are multiples of this


def per_copy(dtype: str) -> int:
    """The elements in 16 bytes, which is what a thread moves at once."""
    return 128 // bits(dtype)


@dataclass(frozen=True)
class Tile:
    """Row-major. Each row is 16 bytes longer than it need be, so that a column spans the banks."""

    buffer: Buffer
    rows: int
    columns: int
    start: Dim = 0

    @staticmethod
    def allocate(
        kernel: KernelBuilder, dtype: str, rows: int, columns: int, stages: int = 1
    ) -> Tile:
        size = stages * rows * (columns + per_copy(dtype))
        return Tile(kernel.allocate_shared(size, dtype), rows, columns)

    def offset(self, row: Dim, column: Dim) -> Dim:
        return self.start + row * (self.columns + per_copy(self.buffer.dtype)) + column

    def stage(self, number: Dim) -> Tile:
        return replace(self, start=self.offset(number * self.rows, 0))

    def vectors(self, kernel: KernelBuilder, thread: Dim) -> Iterator[tuple[Dim, Dim]]:
        """The row and the vector of columns of each piece that falls to this thread."""
        lanes = per_copy(self.buffer.dtype)
        across = self.columns // lanes
        with kernel.loop(-(-self.rows * across // THREADS)) as turn:
            number = turn * THREADS + thread
            with kernel.when(below(number, self.rows * across)):
                column = kernel.bind(number % across, across) * lanes + lane(lanes)
                yield kernel.bind(number // across, self.rows), column

    def fetch(
        self,
        kernel: KernelBuilder,
        thread: Dim,
        source: Value,
        locate: Callable[[Dim, Dim], tuple[Shape, Mask]],
    ) -> None:
        """Start to fill the tile from `source`, with zeros where `locate` masks an element."""
        for row, column in self.vectors(kernel, thread):
            kernel.copy(self.buffer, self.offset(row, column), source, *locate(row, column))


@dataclass(frozen=True)
class Fragment:
    """One vector of a product, and the row and column of each of its lanes."""

    sums: Variable
    row: Dim
    column: Dim


class Product:
    """`left @ right`, or `left @ right^T`, accumulated in float32."""

    def __init__(
        self,
        kernel: KernelBuilder,
        thread: Dim,
        dtype: str,
        rows: int,
        columns: int,
        transposed: bool = False,
    ) -> None:
        self._kernel, self._dtype, self._transposed = kernel, dtype, transposed
        self._lane = thread % WARP
        if dtype == "float32":
            lanes, across = lane(4), thread % 8
            # Either way, the eight threads of a row read eight different sets of banks.
            column = across + 8 * lanes if transposed else 4 * across + lanes
            self._rows = [thread // 8 + start for start in range(0, rows, 16)]
            self._columns = [column + start for start in range(0, columns, 32)]
            within: tuple[Dim, Dim] = 0, 0
        else:
            lanes, warp = lane(8), thread // WARP
            self._rows = [warp // 2 * (rows // 2) + start for start in range(0, rows // 2, 16)]
            self._columns = [warp % 2 * (columns // 2) + at for at in range(0, columns // 2, 16)]
            within = (
                self._lane // 4 + lanes // 2 % 2 * 8,
                lanes // 4 * 8 + thread % 4 * 2 + lanes % 2,
            )
        self.fragments = [
            Fragment(
                kernel.variable(literal(0.0), dims.lanes(lanes)),
                row + within[0],
                column + within[1],
            )
            for row, column in itertools.product(self._rows, self._columns)
        ]

    def accumulate(self, left: Tile, right: Tile) -> None:
        kernel, step = self._kernel, 1 if self._dtype == "float32" else 16
        with kernel.loop(left.columns // step) as turn:
            lefts = [kernel.let(self._left(left, row, turn * step)) for row in self._rows]
            rights = [kernel.let(self._right(right, turn * step, at)) for at in self._columns]
            for fragment, (a, b) in zip(self.fragments, itertools.product(lefts, rights)):
                if self._dtype == "float32":
                    kernel.assign(fragment.sums, fma(a, b, fragment.sums))
                else:
                    kernel.assign(fragment.sums, expressions.mma(self._dtype, a, b, fragment.sums))

    def write(self, tile: Tile) -> None:
        for fragment in self.fragments:
            self._kernel.write(
                tile.buffer, tile.offset(fragment.row, fragment.column), fragment.sums
            )

    # For `ldmatrix`, each eight threads give the addresses of the rows of one 8 x 8 matrix.

    def _left(self, tile: Tile, row: Dim, depth: Dim) -> Expr:
        if self._dtype == "float32":
            return self._kernel.read(tile.buffer, tile.offset(row, depth))
        offset = tile.offset(row + self._lane % 16, depth + self._lane // 16 * 8)
        return LoadMatrices("int32", 4, tile.buffer, offset, transposed=False)

    def _right(self, tile: Tile, depth: Dim, column: Dim) -> Expr:
        if self._dtype != "float32":
            low, high = self._lane // 8 % 2 * 8, self._lane // 16 * 8
            depth += low + (0 if self._transposed else self._lane % 8)
            column += high + (self._lane % 8 if self._transposed else 0)
        offset = tile.offset(column, depth) if self._transposed else tile.offset(depth, column)
        if self._dtype == "float32":
            return self._kernel.read(tile.buffer, offset)
        return LoadMatrices("int32", 4, tile.buffer, offset, transposed=not self._transposed)
