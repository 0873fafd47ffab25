"""What follows every pipeline: the least that makes a graph fit to lower.

After the default passes there is nothing left for it to do.
"""

from nncomp.ir import ops
from nncomp.ir.control import Loop
from nncomp.ir.graph import Graph
from nncomp.ir.value import Value
from nncomp.passes.engine import rewrite
from nncomp.passes.fuse import is_in_memory, with_kernels
from nncomp.passes.select import compute_in_float32, decompose


def legalize(graph: Graph) -> Graph:
    """Decompose the composites that have no schedule, and give every value a kernel."""
    graph = with_kernels(rewrite(graph, [compute_in_float32, decompose]))
    return graph.map(in_plain_arrays) if any(map(_reads_arrays, graph.values)) else graph


def _reads_arrays(value: Value) -> bool:
    return isinstance(value, ops.Custom | Loop)


def in_plain_arrays(_: Value, value: Value) -> Value:
    """A user's function reads and writes row-major memory, and a loop's body reads it."""

    def array(x: Value) -> Value:
        plain = is_in_memory(x) and not x.type.layout and ops.scalar(x) is None
        return x if plain else ops.Store(x)

    match value:
        case ops.Store(ops.Custom() as x, layout) if layout:
            return ops.Store(ops.Store(x), layout)
        case ops.Custom():
            return value.rebuilt(list(map(array, value.operands)))
        case Loop():
            return value.rebuilt([value.count, *value.states, *map(array, value.captured)])
    return value
