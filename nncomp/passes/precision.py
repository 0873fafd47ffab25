"""Rounds the operands of large products, and embedding tables, to a 16-bit type.

Sums, norms and softmax stay float32. A rounded operand is written
`Cast(Cast(x, narrow), "float32")`, so the evaluator shows the effect. Schedules look through the
outer cast.
"""

from collections.abc import Iterator

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.passes.settings import current_settings, current_target
from nncomp.passes.weight_only_quantization import FEWEST_WEIGHTS

# A shallow product costs little, and is often of positions or angles, which need their digits.
_LEAST_DEPTH = 16


def _is_large_product(value: Value) -> bool:
    if isinstance(value, ops.Conv) and value.groups > 1 and value.weights.shape[1] == 1:
        return False
    if not isinstance(value, ops.MatMul | ops.Conv) or value.dtype != "float32":
        return False
    return dims.typical(dims.product(value.extents)) >= _LEAST_DEPTH


def _overflows(data: np.ndarray, precision: str) -> bool:
    return precision == "float16" and np.abs(data).max(initial=0) > np.finfo(np.float16).max


def _is_table_lookup(value: Value, precision: str) -> bool:
    match value:
        case ops.Gather(ops.Constant(table), _, 0) if table.dtype == np.float32 and table.ndim == 2:
            large = table.size >= FEWEST_WEIGHTS and table.shape[1] >= _LEAST_DEPTH
            return large and not _overflows(table, precision)
    return False


def _waiting_images(graph: Graph, narrowed: set[Value]) -> Iterator[Value]:
    """Convolved images that wait in memory for a max pool or a sum that is to be rounded."""
    images: dict[Value, int] = {}
    for position, value in enumerate(graph.values):
        reads = isinstance(value, ops.Add) or (isinstance(value, ops.Pool) and value.kind == "max")
        if reads and all(x in images for x in value.operands):
            first = min(value.operands, key=images.__getitem__)  # the sum fuses with the other
            if len(graph.users[first]) == 1 and narrowed & {value, *graph.users[value]}:
                yield first
        convolves = isinstance(value, ops.Conv) and _is_large_product(value)
        if convolves or (isinstance(value, ops.Elementwise) and value.operands[0] in images):
            images[value] = position


def lower_precision(graph: Graph) -> Graph:
    """Without instructions for the type, only weights are rounded, which halves their memory."""
    precision, target = current_settings().precision, current_target()
    if precision == "float32":
        return graph
    native = target.dot_extension(precision) is not None
    # A second copy costs much only if it is an image, or takes a launch.
    sharing = (x for x in graph.values if target.has_costly_launches or isinstance(x, ops.Conv))
    narrowed = {x.operands[0] for x in sharing if _is_large_product(x)}
    # Beside a matrix unit, a float32 image costs more time than its arithmetic.
    waiting = set(_waiting_images(graph, narrowed) if target.has_matrix_unit(precision) else ())
    narrowed |= waiting

    def positions(old: Value) -> list[int]:
        if _is_large_product(old):
            weights = old.operands[1]
            if isinstance(weights, ops.Constant) and _overflows(weights.data, precision):
                return []
            if native:
                return [0, 1]
            return [1] if isinstance(weights, ops.Constant) else []
        if native and isinstance(old, QuantizedMatMul):
            return [0]
        if native and isinstance(old, ops.Attention) and old.dtype == "float32":
            return [0, 1, 2]
        if native and isinstance(old, ops.Add):  # a shortcut shares the product's narrow copy
            return [at for at, x in enumerate(old.operands) if x in narrowed]
        return []

    def rounded(x: Value) -> Value:
        """On a GPU, before any slice or repetition, so that the producer makes the one copy."""
        views: list[Value] = []
        source = x
        while target.has_costly_launches and isinstance(source, ops.View):
            views, source = [source, *views], source.x
        if not source.operands or all(isinstance(view, ops.Rearrangement) for view in views):
            return ops.Cast(x, precision)
        source = ops.Cast(source, precision)
        for view in views:
            source = view.rebuilt([source])
        return source

    def change(old: Value, value: Value) -> Value:
        if isinstance(old, ops.Pool) and old.x in waiting:  # rounding keeps the order of numbers
            return ops.widened(value.rebuilt([rounded(value.operands[0])]))
        if _is_table_lookup(old, precision):
            table, indices = value.operands
            return ops.widened(value.rebuilt([ops.Store(ops.Cast(table, precision)), indices]))
        chosen = positions(old)
        return value.rebuilt(
            [ops.widened(rounded(x)) if at in chosen else x for at, x in enumerate(value.operands)]
        )

    return graph.map(change)


def precision_notes(precision: str, target: Target) -> list[str]:
    if precision == "float32" or target.dot_extension(precision):
        return []
    return [
        f"The target has no {precision} dot products, so weights are stored as {precision} and "
        "widened as they are loaded, and the arithmetic is float32."
    ]
