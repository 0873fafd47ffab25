"""The register tile on a CPU with matrix registers (AMX), each of up to 16 rows of 16 words.

            right: 6 and 7
            +---+---+
left:   4   | 0 | 1 |     Each step of the depth loads up to four registers, and adds their
        5   | 2 | 3 |     products to the sums. Those leave only by way of memory.
            +---+---+
"""

import itertools
from collections.abc import Callable

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import below, lane
from nncomp.ir.kernel.statements import MatrixInstruction, Rows
from nncomp.ir.value import Value
from nncomp.schedules import products

SIDE = 16
_LEFT, _RIGHT = 4, 6


def set_shapes(kernel: KernelBuilder, rows: Dim = SIDE, words: int = SIDE) -> None:
    """For this phase, the rows of a left operand, and the words of the depth in one step."""
    shapes = [(rows, SIDE)] * 4 + [(rows, words)] * 2 + [(words, SIDE)] * 2
    kernel.phases[-1].matrix_shapes = tuple(shapes)


def square(matrix: Rows, row: Dim, column: Dim) -> Rows:
    """Of a matrix of words, a part that one register holds."""
    return Rows(matrix.buffer, matrix.offset + (row * matrix.pitch + column) * SIDE, matrix.pitch)


def rows_of(
    kernel: KernelBuilder,
    x: Value,
    index: Callable[[Dim, Dim], Shape],
    extents: tuple[Dim, int],
    first: Dim,
    count: Dim,
) -> Rows:
    """Some rows of the matrix of `extents` that `index(row, column)` picks from an operand. They
    are read in place if they are evenly spaced there, and from a copy if not."""
    row, column = (dims.Symbol(f"matrix {n}", 0, extent - 1) for n, extent in enumerate(extents))
    if found := kernel.locate(x, index(dims.of(row), dims.of(column))):
        buffer, offset = found
        zeroth, next_row = (dims.substitute(offset, {row: n, column: 0}) for n in (0, 1))
        if offset == zeroth + dims.of(row) * (pitch := next_row - zeroth) + dims.of(column):
            return Rows(buffer, zeroth + first * pitch, pitch)
    pitch = SIDE * products.packing(x.dtype)
    copy, real = kernel.allocate(SIDE * pitch, x.dtype), below(lane(pitch), extents[1])
    with kernel.loop(count) as number:
        elements = kernel.load(x, index(first + number, lane(pitch)), real)
        kernel.write(copy, number * pitch + lane(pitch), elements)
    return Rows(copy, 0, pitch)


def multiply(
    kernel: KernelBuilder,
    dtype: str,
    counts: tuple[int, int],
    depth: Shape,
    left: Callable[[int, Shape], Rows],
    right: Callable[[Shape, int], Rows],
    result: Callable[[int, int], Rows],
    *,
    adds: bool = False,
    loads: tuple[str, str] = ("load", "load"),
) -> None:
    """For `counts` of one or two registers each way, the sum over `depth` of
    `left(row, step) @ right(step, column)` replaces `result(row, column)`, or `adds` to it."""

    def emit(what: str, *registers: int, rows: Rows | None = None) -> None:
        kernel.append(MatrixInstruction(what, registers, rows))

    extension = kernel.target.matrix_extension(dtype)
    assert extension
    sums = {(r, c): 2 * r + c for r, c in itertools.product(*map(range, counts))}
    for place, total in sums.items():
        emit("load" if adds else "clear", total, rows=result(*place) if adds else None)
    with kernel.loops(depth) as step:
        for row in range(counts[0]):
            emit(loads[0], _LEFT + row, rows=left(row, step))
        for column in range(counts[1]):
            emit(loads[1], _RIGHT + column, rows=right(step, column))
        for (row, column), total in sums.items():
            emit(extension, total, _LEFT + row, _RIGHT + column)
    for place, total in sums.items():
        emit("store", total, rows=result(*place))
