"""Stores a tied embedding matrix once: lookups read the panels that its product has packed."""

from typing import Any

import numpy as np

from nncomp.ir import ops
from nncomp.ir.graph import Graph, walk
from nncomp.ir.value import Value
from nncomp.schedules.cpu.int8_matmul import DotMatMul
from nncomp.schedules.cpu.matmul import TiledMatMul
from nncomp.schedules.cpu.paired import PairedMatMul
from nncomp.schedules.cpu.paired.weights import origin


def place(data: np.ndarray) -> Any:
    """A key that is equal for equal views of one array."""
    return data.ctypes.data, data.shape, data.strides, data.dtype


def _matrix_of(product: TiledMatMul) -> np.ndarray | None:
    """The weights, if packing only narrows, pads, splits and transposes them."""
    matrix, *packing = walk([product.panels])
    moves = [x.op for x in packing if not isinstance(x, ops.Reshape | ops.Constant | ops.Pad)]
    plain = moves in (["Transpose", "Store"], ["Cast", "Transpose", "Store"])
    return matrix.data if plain and isinstance(matrix, ops.Constant) and matrix.rank == 2 else None


def _columns(product: TiledMatMul, depth: int) -> Value:
    """[columns, depth], as a view of the panels."""
    (count, steps, _), width, pack = product.panels.shape, product.width, product.pack
    words = ops.Reshape(product.panels, (count, steps, width, pack))
    rows = ops.Reshape(ops.Transpose(words, (0, 2, 1, 3)), (count * width, steps * pack))
    return ops.Slice(ops.Slice(rows, 0, 0, product.columns), 1, 0, depth)


def _tied_lookup(lookup: ops.Gather, product: TiledMatMul, matrix: np.ndarray) -> Value | None:
    match lookup.x:
        case ops.Constant(table) | ops.Store(ops.Cast(ops.Constant(table))) if table.ndim == 2:
            count, depth = table.shape
        case _:
            return None
    if isinstance(product, DotMatMul):  # its bytes are the table's, moved by an offset
        offset = np.uint8(product.offset)
        fits = (lookup.dtype, product.bits, product.columns) == ("int8", 8, count)
        if not (fits and np.array_equal(matrix[:depth].T, table.view(np.uint8) + offset)):
            return None
        return ops.cast(lookup.rebuilt([_columns(product, depth), lookup.indices]) - offset, "int8")
    if place(matrix) != place(table.T) or product.panels.dtype != lookup.dtype:
        return None
    return lookup.rebuilt([_columns(product, depth), lookup.indices])


def share_tied_tables(graph: Graph) -> Graph:
    if not any(isinstance(x, ops.Gather) and x.x.follows_from_constants for x in graph.values):
        return graph
    products = (x for x in graph.values if isinstance(x, TiledMatMul) and x.panels.rank == 3)
    found = ((x, _matrix_of(x)) for x in products if x.panels.follows_from_constants)
    matrices = {product: matrix for product, matrix in found if matrix is not None}

    paired = {
        place(source.data): x.weights
        for x in graph.values
        if isinstance(x, PairedMatMul) and isinstance(source := origin(x.panels), ops.Constant)
    }

    def change(_: Value, value: Value) -> Value:
        if not isinstance(value, ops.Gather):
            return value
        match value:
            case ops.Gather(ops.Constant(table), indices, 0) if place(table.T) in paired:
                return paired[place(table.T)].lookup(len(table), indices)
        tied = (_tied_lookup(value, *each) for each in matrices.items())
        return next(filter(None, tied), value)

    return graph.map(change)
