"""Stores a tied embedding matrix once: lookups read the panels that its product has packed."""

from typing import Any

import numpy as np

from nncomp.ir import ops
from nncomp.ir.graph import Graph, walk
from nncomp.ir.value import Value
from nncomp.schedules.cpu.matmul import TiledMatMul


def place(data: np.ndarray) -> Any:
    """A key that is equal for equal views of one array."""
    return data.ctypes.data, data.shape, data.strides, data.dtype


def share_tied_tables(graph: Graph) -> Graph:
    tables = {
        place(x.x.data.T)
        for x in graph.values
        if isinstance(x, ops.Gather) and isinstance(x.x, ops.Constant)
    }
    views: dict[Any, Value] = {}
    for product in graph.values:
        if (
            isinstance(product, TiledMatMul)
            and product.panels.rank == 3
            and product.panels.dtype == "float32"
        ):
            # Packing only pads, splits and transposes the matrix, which is the first value here.
            matrix, *packing = walk([product.panels])
            moves = [
                x.op for x in packing if not isinstance(x, ops.Reshape | ops.Constant | ops.Pad)
            ]
            if isinstance(matrix, ops.Constant) and moves == ["Transpose", "Store"]:
                (count, depth, width), columns = product.panels.shape, product.columns
                if place(matrix.data) in tables and matrix.shape == (depth, columns):
                    rows = ops.Reshape(ops.swap_last_axes(product.panels), (count * width, depth))
                    views[place(matrix.data)] = ops.Slice(rows, 0, 0, columns)

    def change(_: Value, value: Value) -> Value:
        match value:
            case ops.Gather(ops.Constant(data), indices) if place(data.T) in views:
                return value.rebuilt([views[place(data.T)], indices])
        return value

    return graph.map(change) if views else graph
