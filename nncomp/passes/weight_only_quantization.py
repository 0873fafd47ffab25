"""Finds the products and lookups of quantised weights, which can then stay small.

A Dequantize may state its blocks. Exporters spell them in many other ways too, and then they are
read off the scales themselves.
"""

import math

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.ops import Constant
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.types import INT8S
from nncomp.ir.value import Value
from nncomp.passes.engine import has_one_user, rule
from nncomp.passes.select import has_schedule
from nncomp.passes.settings import current_settings, current_target
from nncomp.passes.weights import computed, is_worth_computing
from nncomp.schedules.products import narrowest

_FEWEST_WEIGHTS = 1 << 16  # fewer stay in the cache as floats, which need no unpacking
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
    faster = target.dot_extension(precision) and not target.unpacks_for_dots
    if not has_schedule(QuantizedMatMul, target) or faster:
        return None
    fits = right.rank == 2 and dims.at_most(_FEWEST_WEIGHTS, right.type.size)
    if not fits or node.dtype == "float64" or not (found := _matrices(right)):
        return None
    (numbers, scales, zeros), step, bits = found
    changes = (scales[1:] != scales[:-1]).any(1) | (zeros[1:] != zeros[:-1]).any(1)
    extra = -len(numbers) % _SHORTEST_BLOCK
    block = math.gcd(_LONGEST_BLOCK, len(numbers) + extra, *(np.flatnonzero(changes) + 1) * step)
    if block < _SHORTEST_BLOCK or not np.isfinite(scales).all():
        return None
    scales, zeros = (x[np.arange(0, len(numbers), block) // step, None] for x in (scales, zeros))
    lowest = min(numbers.min(), zeros.min())  # differences wrap to the right uint8
    numbers = np.pad((numbers - lowest).view(np.uint8), [(0, extra), (0, 0)])
    zeros, highest = (zeros - lowest).view(np.uint8), int(numbers.max())
    rows = ops.reshape(ops.widened(left), (dims.product(left.shape[:-1]), left.shape[-1]))
    product = QuantizedMatMul(
        ops.pad(rows, [0], [extra]),
        Constant(numbers.reshape(len(zeros), block, -1)),
        Constant(scales),
        Constant(np.array(zeros.max()) if zeros.min() == zeros.max() else zeros),
        next((n for n in (2, 4) if n >= bits and highest < 1 << n), 8),
    )
    return ops.cast(ops.reshape(product, node.shape), node.dtype)


@rule(ops.Gather)
def keep_table_quantized(node: ops.Gather) -> Value | None:
    """Only the rows that it takes become floats."""
    table = narrowest(node.x)
    if not isinstance(table, ops.Dequantize) or not dims.at_most(_FEWEST_WEIGHTS, table.type.size):
        return None
    if table.block or not all(isinstance(x, Constant) for x in table.operands):
        return None
    taken = [
        node.rebuilt([ops.broadcast(x, table.shape), node.indices]) if x.rank else x
        for x in table.operands
    ]
    return ops.cast(table.rebuilt(taken), node.dtype)
