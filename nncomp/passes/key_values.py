"""Lets attention read its keys and values where they lie: once, narrow, and through a table."""

from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.types import HALVES
from nncomp.ir.value import Value
from nncomp.passes.engine import rewrite, rule
from nncomp.schedules.products import narrowest


def _repeated(x: Value) -> tuple[Value, int] | None:
    """If `x` repeats each entry of an axis: the entries, with an axis of 1 after that one."""
    match x:
        case ops.Reshape(ops.Broadcast(source) as spread) if source.rank == x.rank + 1:
            for axis in range(x.rank - 2):
                before, (outer, count), after = (
                    spread.shape[:axis],
                    spread.shape[axis : axis + 2],
                    spread.shape[axis + 2 :],
                )
                merges = x.shape == (*before, outer * count, *after)
                if merges and source.shape == (*before, outer, 1, *after):
                    return source, axis
    return None


@rule(ops.Attention)
def group_queries(node: ops.Attention) -> Value | None:
    """Query heads that share a key head, or beams that share a source, get an axis of their own."""
    keys, values = _repeated(node.keys), _repeated(node.values)
    if not (keys and values and node.keys.shape[:-1] == node.values.shape[:-1]):
        return None
    axis, sizes = keys[1], node.keys.operands[0].shape[keys[1] : keys[1] + 2]
    if node.keys.shape[:-2] != node.shape[:-2] or keys[0].shape[:-1] != values[0].shape[:-1]:
        return None

    def split(x: Value) -> Value:
        if (at := axis - node.rank + x.rank) < 0:
            return x
        parts = (1, 1) if x.shape[at] == 1 else sizes
        return ops.Reshape(x, (*x.shape[:at], *parts, *x.shape[at + 1 :]))

    operands = split(node.queries), keys[0], values[0], split(node.bias), split(node.visible)
    return ops.Reshape(node.rebuilt(operands), node.shape)


def _in_place(x: Value) -> Value:
    """With any widening on the outside, and any lookup of whole rows marked as such."""
    if isinstance(x, ops.Cast) and x.dtype == "float32" and x.x.dtype in HALVES:
        inner = _in_place(x.x)
        return x if inner is x.x else x.rebuilt([inner])
    if not isinstance(x, ops.View | ops.Gather):
        return x
    inner = _in_place(x.operands[0]) if isinstance(x, ops.View) else x.x
    if type(x) is ops.Gather and x.axis < x.x.rank - 1:
        return ops.cast(ops.GatherRows(narrowest(inner), x.indices, x.axis), x.dtype)
    if isinstance(x, ops.Gather) or narrowest(inner) is x.x:
        return x
    return ops.cast(x.rebuilt([narrowest(inner)]), x.dtype)


@rule(ops.Attention)
def read_in_place(node: ops.Attention) -> Value | None:
    queries, keys, values, *masks = node.operands
    return node.rebuilt([queries, _in_place(keys), _in_place(values), *masks])


def share_keys(graph: Graph) -> Graph:
    """Spare attention the copies of a key-value cache that a model's code asks for."""
    return rewrite(graph, [group_queries, read_in_place])
