"""Finds the products and lookups of quantised weights, which can then stay small.

A Dequantize may state its blocks. Exporters spell them in many other ways too, and then they are
read off the scales themselves.
"""

import math

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.ops import Constant
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.types import INT8S, replaced
from nncomp.ir.value import Value
from nncomp.passes.engine import has_one_user, rule
from nncomp.passes.select import has_schedule
from nncomp.passes.settings import current_settings, current_target
from nncomp.passes.weights import computed, is_worth_computing
from nncomp.schedules.products import narrowest

FEWEST_WEIGHTS = 1 << 16  # fewer stay in the cache as floats, which need no unpacking
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128


def _matrices(weights: Value) -> tuple[list[np.ndarray], int, int] | None:
    """The integers, scales and zero points; how many rows share a scale; and the stated bits.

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
    if views or weights.axis:
        weights = weights.without_blocks()
    step, shape = weights.block or 1, weights.shape
    blocks = (dims.ceildiv(shape[0], step), *shape[1:]) if weights.block else shape
    matrices = list(map(ops.broadcast, weights.operands, (shape, blocks, blocks)))
    for view in views:
        matrices = [view.rebuilt([x]) for x in matrices]
    if weights.x.dtype not in INT8S or not is_worth_computing(matrices):
        return None
    return [computed(x).data for x in matrices], step, weights.bits


@rule(ops.MatMul)
def keep_weights_quantized(node: ops.MatMul) -> Value | None:
    """Where the target unpacks them as it goes, and has no faster arithmetic for the precision."""
    target, precision, (left, right) = current_target(), current_settings().precision, node.operands
    left, rounding = (left.x, left.block) if isinstance(left, ops.RoundToInt8) else (left, 0)
    gains = not target.dot_extension(precision) and dims.at_most(FEWEST_WEIGHTS, right.type.size)
    if not has_schedule(QuantizedMatMul, target) or not (rounding or gains) or right.rank != 2:
        return None
    if node.dtype == "float64" or 0 in right.shape or not (found := _matrices(right)):
        return None
    (numbers, scales, zeros), step, bits = found
    depth = len(numbers)
    extra = -depth % max(math.gcd(rounding, _LONGEST_BLOCK) if rounding else 0, _SHORTEST_BLOCK)
    changes = np.concatenate([_changes(scales), _changes(zeros)]) * step
    if (block := math.gcd(_LONGEST_BLOCK, depth + extra, *changes)) < _SHORTEST_BLOCK:
        return None
    firsts = np.minimum(np.arange(0, depth + extra, block), depth - 1) // step
    scales, zeros = scales[firsts, None], zeros[firsts, None]
    if not np.isfinite(scales).all():
        return None
    lowest = min(numbers.min(), zeros.min())  # differences wrap to the right uint8
    numbers, zeros = ((x - lowest).view(np.uint8) for x in (numbers, zeros))
    numbers = np.concatenate([numbers, zeros[-1].repeat(extra, 0)]) if extra else numbers
    rows = ops.reshape(ops.widened(left), (dims.product(left.shape[:-1]), left.shape[-1]))
    product = QuantizedMatMul(
        ops.pad(rows, [0], [extra]),
        Constant(numbers.reshape(len(zeros), block, -1)),
        Constant(scales),
        Constant(np.array(zeros.max()) if zeros.min() == zeros.max() else zeros),
        next((n for n in (2, 4) if n >= bits and numbers.max() < 1 << n), 8),
        rounding and max(math.gcd(rounding, block), _SHORTEST_BLOCK),
    )
    return ops.cast(ops.reshape(product, node.shape), node.dtype)


def _changes(matrix: np.ndarray) -> np.ndarray:
    """The rows that differ from the one before. A broadcast has none."""
    rows = matrix if matrix.strides[0] else matrix[:1]
    return np.flatnonzero((rows[1:] != rows[:-1]).any(1)) + 1


@rule(ops.Gather)
def keep_table_quantized(node: ops.Gather) -> Value | None:
    """Only the rows that it takes become floats."""
    table = narrowest(node.x)
    if not isinstance(table, ops.Dequantize) or not dims.at_most(FEWEST_WEIGHTS, table.type.size):
        return None
    if not all(isinstance(x, Constant) for x in table.operands):
        return None
    if table.block and table.axis <= node.axis:
        return None

    def rows_of(x: Value) -> Value:
        x = ops.reshape(x, (1,) * (table.rank - x.rank) + x.shape)
        whole = ops.broadcast(x, replaced(x.shape, node.axis, table.shape[node.axis]))
        return node.rebuilt([whole, node.indices])

    x, scale, zero = (rows_of(x) if x.rank else x for x in table.operands)
    axis = table.axis + node.indices.rank - 1 if table.block else 0
    return ops.cast(ops.Dequantize(x, scale, zero, axis, table.block, table.bits), node.dtype)
