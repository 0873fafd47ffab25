"""Has functions pack a layer that they share in one way, so that the pool stores it once.

A schedule's packing depends on how many rows it expects. Where functions differ in that, each
schedules the layer as if its sizes were symbolic.
"""

from collections.abc import Callable, Iterable, Iterator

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
    operands: dict[tuple[int, float, float], dict[Graph, set[dims.Shape]]] = {}
    for graph in graphs:
        for node, size in _layers(graph):
            stored = (x.data for x in walk(node.operands[1:]) if isinstance(x, ops.Constant))
            data = max(stored, key=lambda x: x.size)
            key = size, float(data.min()), float(data.max())
            operands.setdefault(key, {}).setdefault(graph, set()).add(node.operands[0].shape)
    return frozenset(
        key[0]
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
    # What rounds the operand is part of the choice, so the stand-in goes beneath that.
    source = node.operands[0]
    casts: list[str] = []
    while isinstance(source, ops.Cast):
        casts.insert(0, source.dtype)
        source = source.x
    if not isinstance(node, ops.Conv):
        source = ops.reshape(source, (dims.product(source.shape[:-1]), source.shape[-1]))
    free = [axis for axis in range(source.rank) if axis != 1]
    symbols = {axis: dims.Symbol(f"shared axis {axis}", 0, dims.MAX_SYMBOLIC_SIZE) for axis in free}
    shape = tuple(dims.of(symbols[at]) if at in symbols else n for at, n in enumerate(source.shape))
    stand_in = ops.Input("", source.dtype, shape)
    general: Value = stand_in
    for dtype in casts:
        general = ops.Cast(general, dtype)
    if (scheduled := schedule(node.rebuilt([general, *node.operands[1:]]))) is None:
        return None
    sizes = {symbol: source.shape[axis] for axis, symbol in symbols.items()}
    kept = {x: x for x in node.operands[1:]} | {stand_in: source}
    made = substituted(walk([scheduled], kept.__contains__), sizes, kept)
    return ops.reshape(made[scheduled], node.shape)
