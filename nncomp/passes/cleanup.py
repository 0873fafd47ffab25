"""Passes that tidy a graph. Dead values need no pass: a graph holds only what its outputs use."""

from typing import Any

from nncomp.ir import ops
from nncomp.ir.broadcasts import solved, with_equal_sizes
from nncomp.ir.dims import Dim
from nncomp.ir.folding import ConstantFolder
from nncomp.ir.graph import Graph
from nncomp.ir.value import Value
from nncomp.passes.settings import current_target


def unify_symbols(graph: Graph) -> Graph:
    """Give one name to sizes that guards make equal, and simplify with the bounds that they set."""
    graph = graph if current_target().has_computed_sizes else with_equal_sizes(graph)
    return _without_respellings(solved(graph))


def _without_respellings(graph: Graph) -> Graph:
    """A Reshape from `(h + 1) // 2` to a `h // 2` that must equal it would divide every index."""
    equals: dict[Dim, set[Dim]] = {}
    for guard in (x for x in graph.guards if x.relation == "=="):
        joined = equals.get(guard.left, {guard.left}) | equals.get(guard.right, {guard.right})
        equals |= dict.fromkeys(joined, joined)

    def without(_: Value, value: Value) -> Value:
        if not isinstance(value, ops.Reshape | ops.Stretch) or value.rank != value.x.rank:
            return value
        same = all(old in equals.get(new, {new}) for old, new in zip(value.x.shape, value.shape))
        return value.x if same else value

    return graph.map(without) if equals else graph


def fold_constants(graph: Graph) -> Graph:
    """Compute what depends only on constants and sizes."""
    folder = ConstantFolder(graph.values)
    return graph.map(lambda _, value: folder.fold(value))


def merge_duplicates(graph: Graph) -> Graph:
    """Compute each common subexpression once."""
    seen: dict[Any, Value] = {}
    return graph.map(lambda _, value: seen.setdefault(value.signature(), value))
