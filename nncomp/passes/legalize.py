"""What follows every pipeline: the least that makes a graph fit to lower.

After the default passes there is nothing left for it to do.
"""

from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.value import Value
from nncomp.passes.engine import rewrite
from nncomp.passes.fuse import is_in_memory, with_kernels
from nncomp.passes.select import compute_in_float32, decompose


def legalize(graph: Graph) -> Graph:
    """Decompose the composites that have no schedule, and give every value a kernel."""
    graph = rewrite(graph, [compute_in_float32, decompose])
    if any(isinstance(value, ops.MultiResult) for value in graph.values):
        return with_kernels(_with_each_result_once(graph)).map(in_plain_arrays)
    return with_kernels(graph)


def _with_each_result_once(graph: Graph) -> Graph:
    seen: dict[tuple[Value, int], Value] = {}
    return graph.map(
        lambda _, x: seen.setdefault((x.x, x.number), x) if isinstance(x, ops.Result) else x
    )


def in_plain_arrays(_: Value, value: Value) -> Value:
    def array(x: Value) -> Value:
        plain = is_in_memory(x) and not x.type.layout and ops.scalar(x) is None
        return x if plain else ops.Store(x)

    is_multiple = isinstance(value, ops.MultiResult)
    return value.rebuilt(list(map(array, value.operands))) if is_multiple else value
