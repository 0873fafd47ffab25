"""Finds the products and lookups of quantised weights, which can then stay small.

Exporters spell the blocks in many ways, so they are read off the scales themselves.
"""

import math

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.ops import Constant
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.types import INT8S
from nncomp.ir.value import Value
from nncomp.passes.engine import has_one_user, rule
from nncomp.passes.settings import current_settings, current_target
from nncomp.passes.weights import computed, is_worth_computing
from nncomp.schedules.products import narrowest

_FEWEST_WEIGHTS = 1 << 16  # fewer stay in the cache as floats, which need no unpacking
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128


def _matrices(weights: Value) -> list[np.ndarray] | None:
    """The integer, the scale and the zero point of each weight.

    Not of weights that several products share: each would get a copy.
    """
    views: list[Value] = []
    while has_one_user(weights) and (
        isinstance(weights, ops.View) or narrowest(weights) is not weights
    ):
        if isinstance(weights, ops.View):
            views.insert(0, weights)
        weights = weights.operands[0]
    if not (isinstance(weights, ops.Dequantize) and has_one_user(weights)):
        return None
    if weights.x.dtype not in INT8S:
        return None
    matrices: list[Value] = [ops.broadcast(x, weights.shape) for x in weights.operands]
    for view in views:
        matrices = [view.rebuilt([x]) for x in matrices]
    return [computed(x).data for x in matrices] if is_worth_computing(matrices) else None


@rule(ops.MatMul)
def keep_weights_quantized(node: ops.MatMul) -> Value | None:
    """Where the target unpacks them as it goes, and has no faster arithmetic for the precision."""
    target, (left, right) = current_target(), node.operands
    faster = target.dot_extension(current_settings().precision) and not target.is_gpu
    if target.lanes == 1 or faster:
        return None
    fits = right.rank == 2 and dims.at_most(_FEWEST_WEIGHTS, right.type.size)
    if not fits or node.dtype == "float64" or not (matrices := _matrices(right)):
        return None
    numbers, scales, zeros = matrices
    changes = (scales[1:] != scales[:-1]).any(1) | (zeros[1:] != zeros[:-1]).any(1)
    extra = -len(numbers) % _SHORTEST_BLOCK
    block = math.gcd(_LONGEST_BLOCK, len(numbers) + extra, *np.flatnonzero(changes) + 1)
    if block < _SHORTEST_BLOCK or not np.isfinite(scales[::block]).all():
        return None
    lowest = min(numbers.min(), zeros.min())  # differences wrap to the right uint8
    numbers = np.pad((numbers - lowest).view(np.uint8), [(0, extra), (0, 0)])
    zeros = (zeros[::block, None] - lowest).view(np.uint8)
    rows = ops.reshape(ops.widened(left), (dims.product(left.shape[:-1]), left.shape[-1]))
    product = QuantizedMatMul(
        ops.pad(rows, [0], [extra]),
        Constant(numbers.reshape(len(zeros), block, -1)),
        Constant(scales[::block, None].copy()),
        Constant(np.array(zeros.max()) if zeros.min() == zeros.max() else zeros),
    )
    return ops.cast(ops.reshape(product, node.shape), node.dtype)


@rule(ops.Gather)
def keep_table_quantized(node: ops.Gather) -> Value | None:
    """Only the rows that it takes become floats."""
    table = narrowest(node.x)
    if not isinstance(table, ops.Dequantize) or not dims.at_most(_FEWEST_WEIGHTS, table.type.size):
        return None
    if not all(isinstance(x, Constant) for x in table.operands):
        return None
    taken = [
        node.rebuilt([ops.broadcast(x, table.shape), node.indices]) if x.rank else x
        for x in table.operands
    ]
    return ops.cast(table.rebuilt(taken), node.dtype)
