"""Merges the products that read one tensor, such as attention's queries, keys and values."""

import numpy as np

from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.ops import Add, Constant, MatMul
from nncomp.ir.value import Value
from nncomp.passes.settings import current_target


def _projection(graph: Graph, value: Value) -> tuple[Value, np.ndarray, np.ndarray] | None:
    """The operand, weights and bias, if `value` is such a product and nothing fuses after it."""
    product, bias = value, None
    if isinstance(value, Add) and isinstance(value.right, Constant):
        product, bias = value.left, value.right.data
    if not isinstance(product, MatMul) or product.dtype != "float32":
        return None
    x, weights = product.operands
    if not isinstance(weights, Constant) or weights.rank != 2 or len(graph.users[weights]) > 1:
        return None
    if bias is None:
        bias = np.zeros(weights.data.shape[1], np.float32)
    elif bias.shape != weights.shape[1:] or len(graph.users[product]) > 1:
        return None
    viewed = all(isinstance(user, ops.View) for user in graph.users[value])
    return (x, weights.data, bias) if viewed else None


def merge_projections(graph: Graph) -> Graph:
    """On a GPU, where one wide product saves launches and fills more of the card."""
    if not current_target().has_costly_launches:
        return graph
    outputs = set(graph.outputs.values())
    siblings: dict[Value, dict[Value, tuple[np.ndarray, np.ndarray]]] = {}
    for value in graph.values:
        if value not in outputs and (found := _projection(graph, value)):
            siblings.setdefault(found[0], {})[value] = found[1:]
    groups = {next(iter(members)): members for members in siblings.values() if len(members) > 1}
    slices: dict[Value, Value] = {}

    def change(old: Value, value: Value) -> Value:
        if members := groups.get(old):
            x = (value.left if isinstance(value, Add) else value).operands[0]
            weights, bias = (np.concatenate(parts, -1) for parts in zip(*members.values()))
            whole, start = MatMul(x, Constant(weights)) + Constant(bias), 0
            for member, (_, part) in members.items():
                slices[member] = ops.Slice(whole, member.rank - 1, start, len(part))
                start += len(part)
        return slices.get(old, value)

    return graph.map(change)
