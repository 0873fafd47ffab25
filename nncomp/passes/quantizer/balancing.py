"""Evens out features of very different sizes before they are rounded, with no data.

A feature that is 1,000 times its neighbours usually has weights that are 1,000 times smaller.
Rounded as they stand, it would erase its neighbours, and their weights would erase its own.
"""

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph
from nncomp.ir.value import Value
from nncomp.passes.quantizer.layers import matrix_of
from nncomp.passes.settings import current_settings
from nncomp.passes.tied_weights import place

# Of two, by which a row of weights differs from the median. Each layer that is balanced rounds
# its own copy of the activations, so small differences are left alone.
_LEAST_POWER, _MOST_POWER = 3, 24
_SAMPLED_COLUMNS = 128


def _powers(matrix: np.ndarray) -> np.ndarray:
    """By each row's typical weight. Moving a few large ones onto the feature loses accuracy."""
    sample = matrix[:, :: dims.ceildiv(matrix.shape[1], _SAMPLED_COLUMNS)]
    sizes = np.median(np.abs(sample.astype(np.float64)), 1)
    if not sizes.any():
        return np.zeros(len(matrix), np.int32)
    powers = np.log2(np.where(sizes > 0, sizes / np.median(sizes[sizes > 0]), 1))
    powers[np.abs(powers) < _LEAST_POWER] = 0
    return np.rint(powers).clip(-_MOST_POWER, _MOST_POWER).astype(np.int32)


def balance_features(graph: Graph) -> Graph:
    """x @ w -> (x * s) @ (w / s), in layers that will be quantised. Powers of two are exact."""
    if not (options := current_settings().quantization):
        return graph
    tables = (matrix_of(x) for x in graph.values if isinstance(x, ops.Gather))
    tied = {place(table) for table in tables if table is not None}

    def change(_: Value, layer: Value) -> Value:
        if not isinstance(layer, ops.MatMul) or options.keeps(layer.name):
            return layer
        matrix = matrix_of(layer)
        if matrix is None or place(matrix) in tied or not (powers := _powers(matrix)).any():
            return layer
        factors = np.ldexp(np.float32(1), powers)
        weights = ops.Constant(matrix.astype(np.float32) / factors[:, None])
        rows = ops.widened(layer.left) * ops.Constant(factors)
        return ops.cast(layer.rebuilt([rows, weights]), layer.dtype)

    return graph.map(change)
