"""Has functions pack a layer that they share in one way, so that the pool stores it once.

A schedule's packing depends on how many rows it expects. Where functions differ in that, each
schedules the layer as if its sizes were symbolic.
"""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph, substituted, walk
from nncomp.ir.value import Value


def weights_size(node: Value) -> int | None:
    """The number of its weights, if it is a layer."""
    is_matrix = isinstance(node, ops.MatMul) and node.right.rank == 2 and node.left.rank > 1
    if not (is_matrix or isinstance(node, ops.Conv)) or not node.operands[1].follows_from_constants:
        return None
    return dims.typical(node.operands[1].type.size)


def shared_sizes(graphs: Iterable[Graph]) -> frozenset[int]:
    """Passes scale and transpose weights, so they are known by their number from here on."""
    operands: dict[Hashable, dict[Graph, set[dims.Shape]]] = collections.defaultdict(dict)
    for graph in graphs:
        for node, size in _layers(graph):
            stored = (x.data for x in walk(node.operands[1:]) if isinstance(x, ops.Constant))
            data = max(stored, key=lambda x: x.size)
            key = size, float(data.min()), float(data.max())
            operands[key].setdefault(graph, set()).add(node.operands[0].shape)
    return frozenset(
        key[0]  # type: ignore[index]
        for key, shapes in operands.items()
        if len(shapes) > 1 and len(set().union(*shapes.values())) > 1
    )


def _layers(graph: Graph) -> Iterator[tuple[Value, int]]:
    for node in graph.values:
        if size := weights_size(node):
            yield node, size
        for body in (x for x in node.arguments().values() if isinstance(x, Graph)):
            yield from _layers(body)


def for_any_size(node: Value, schedule: Callable[[Value], Value | None]) -> Value | None:
    x, is_conv = node.operands[0], isinstance(node, ops.Conv)
    if not is_conv:
        x = ops.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1]))
    free = [axis for axis in range(x.rank) if axis != 1]
    symbols = {axis: dims.Symbol(f"shared axis {axis}", 0, dims.MAX_SYMBOLIC_SIZE) for axis in free}
    shape = tuple(dims.of(symbols[at]) if at in symbols else n for at, n in enumerate(x.shape))
    # What rounds or pads the operand is part of the choice, so the stand-in goes beneath it.
    source, casts = x, []
    while isinstance(source, ops.Cast):
        source, casts = source.x, [source.dtype, *casts]
    general = stand_in = ops.Input("", source.dtype, shape)
    for dtype in casts:
        general = ops.Cast(general, dtype)
    if (scheduled := schedule(node.rebuilt([general, *node.operands[1:]]))) is None:
        return None
    sizes = {symbol: x.shape[axis] for axis, symbol in symbols.items()}
    kept = {x: x for x in node.operands[1:]} | {stand_in: source}
    made = substituted(walk([scheduled], kept.__contains__), sizes, kept)
    return ops.reshape(made[scheduled], node.shape)
