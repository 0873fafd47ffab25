"""Rounds the operands of large products to a 16-bit type. Sums, norms and softmax stay float32.

A rounded operand is written `Cast(Cast(x, narrow), "float32")`, so the evaluator shows the effect.
Schedules look through the outer cast.
"""

from collections.abc import Iterator

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.passes.settings import current_settings, current_target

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


def _is_max_pool_of_its_own_copy(value: Value, graph: Graph) -> bool:
    """Rounding keeps the order of numbers, so it gives the same result before such a pool."""
    if not isinstance(value, ops.Pool) or value.kind != "max" or value in graph.outputs.values():
        return False
    readers = all(_is_large_product(x) or isinstance(x, ops.Add) for x in graph.users[value])
    return readers and bool(value.x.operands) and len(graph.users[value.x]) == 1


def _is_convolved(value: Value) -> bool:
    biased = isinstance(value, ops.Add) and isinstance(value.right, ops.Constant)
    source = value.operands[0] if biased else value
    return isinstance(source, ops.Conv) and _is_large_product(source)


def _projected_shortcuts(graph: Graph, narrowed: set[Value]) -> Iterator[Value]:
    """Of two convolutions whose sum is to be rounded, the one that waits in memory."""
    positions = {value: position for position, value in enumerate(graph.values)}
    for value in graph.values:
        if isinstance(value, ops.Add) and all(map(_is_convolved, value.operands)):
            first = min(value.operands, key=positions.__getitem__)
            if len(graph.users[first]) == 1 and narrowed & {value, *graph.users[value]}:
                yield first


def lower_precision(graph: Graph) -> Graph:
    """Without instructions for the type, only weights are rounded, which halves their memory."""
    precision, target = current_settings().precision, current_target()
    if precision == "float32":
        return graph
    native = target.dot_extension(precision) is not None
    # A second copy costs a CPU much only if it is an image, and costs a GPU a launch.
    sharing = (x for x in graph.values if target.is_gpu or isinstance(x, ops.Conv))
    narrowed = {x.operands[0] for x in sharing if _is_large_product(x)}
    pools: set[Value] = set()
    if target.is_gpu or target.matrix_extension(precision):
        # There a float32 image costs more time than its arithmetic.
        pools = {x for x in narrowed if _is_max_pool_of_its_own_copy(x, graph)}
        narrowed.update(list(_projected_shortcuts(graph, narrowed)))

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
        while target.is_gpu and isinstance(source, ops.View):
            views, source = [source, *views], source.x
        if not source.operands or all(isinstance(view, ops.Rearrangement) for view in views):
            return ops.Cast(x, precision)
        source = ops.Cast(source, precision)
        for view in views:
            source = view.rebuilt([source])
        return source

    def change(old: Value, value: Value) -> Value:
        if old in pools:
            return ops.widened(value.rebuilt([rounded(value.operands[0])]))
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
