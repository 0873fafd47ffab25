"""A kernel that computes its vectors along some axes and stores them along others.

A task computes a square into local memory, transposes it in registers, and stores it. So it uses
whole cache lines on both sides, whatever the strides.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder, part_length
from nncomp.ir.kernel.expressions import Expr, Mask, lane, pick
from nncomp.ir.types import computed_as, unflatten
from nncomp.ir.value import Value

_SIDE = 32


class Axes(NamedTuple):
    outer: tuple[int, ...]
    read: tuple[int, ...]  # flattened into the vectors that are computed
    written: tuple[int, ...]  # and into those that are stored


def emit_transposing(
    kernel: KernelBuilder,
    value: Value,
    axes: Axes,
    compute: Callable[[Shape, Mask], Expr],
    store: Callable[[Shape, Expr, Mask], None],
    cycles: Dim,
) -> None:
    shape, dtype, lanes = value.shape, computed_as(value.dtype), kernel.target.lanes
    outer, read, written = axes
    extents = [dims.product(shape[axis] for axis in run) for run in (read, written)]
    squares = [dims.ceildiv(extent, _SIDE) for extent in extents]
    with kernel.parallel([*(shape[axis] for axis in outer), *squares], cycles) as task:
        rows, columns = (part_length(n, _SIDE, at, lanes) for n, at in zip(extents, task[-2:]))

        def index(*within: Dim) -> Shape:
            places = dict(zip(outer, task))
            for run, square, at in zip((read, written), task[-2:], within):
                places |= zip(run, unflatten(square * _SIDE + at, [shape[axis] for axis in run]))
            return tuple(places.get(axis, 0) for axis in range(len(shape)))

        by_column, by_row = (kernel.allocate(_SIDE * _SIDE, dtype) for _ in range(2))
        with kernel.loop(columns) as column:
            for row, mask in kernel.vectors(rows, lanes):
                kernel.write(by_column, column * _SIDE + row, compute(index(row, column), mask))
        with kernel.loops(dims.ceildiv(size, lanes) for size in (rows, columns)) as (down, across):
            source = (across * _SIDE + down) * lanes + lane(lanes)
            result = (down * _SIDE + across) * lanes + lane(lanes)
            vectors = [kernel.read(by_column, source + n * _SIDE) for n in range(lanes)]
            for n, vector in enumerate(transposed(kernel, vectors)):
                kernel.write(by_row, result + n * _SIDE, vector)
        with kernel.loop(rows) as row:
            for column, mask in kernel.vectors(columns, lanes):
                store(index(row, column), kernel.read(by_row, row * _SIDE + column), mask)


def transposed(kernel: KernelBuilder, vectors: Sequence[Expr]) -> list[Expr]:
    """Each round swaps one bit of an element's row number with that of its lane."""
    numbers, rows = range(len(vectors)), list(map(kernel.let, vectors))
    for bit in (1 << n for n in range(len(rows).bit_length() - 1)):
        rows = [
            kernel.let(pick([(rows[n & ~bit | k & bit], k & ~bit | n & bit) for k in numbers]))
            for n in numbers
        ]
    return rows
