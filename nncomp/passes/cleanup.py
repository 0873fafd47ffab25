"""Passes that tidy a graph. Dead values need no pass: a graph holds only what its outputs use."""

from typing import Any

from nncomp.ir import dims, guards
from nncomp.ir.folding import Folder
from nncomp.ir.graph import Graph
from nncomp.ir.value import Value


def _late_symbols(graph: Graph) -> int:
    return len(graph.symbols) - len(dims.symbols(*(size for x in graph.inputs for size in x.shape)))


def unify_symbols(graph: Graph) -> Graph:
    """Give one name to sizes that guards make equal, and simplify with the bounds that they set."""
    while sizes := guards.solve(graph.guards, graph.symbols, _late_symbols(graph)):
        graph = graph.substitute(sizes)
    return graph


def fold_constants(graph: Graph) -> Graph:
    """Compute what depends only on constants and sizes."""
    folder = Folder(graph.values)
    return graph.map(lambda _, value: folder.fold(value))


def merge_duplicates(graph: Graph) -> Graph:
    """Compute each common subexpression once."""
    seen: dict[Any, Value] = {}
    return graph.map(lambda _, value: seen.setdefault(value.signature(), value))
