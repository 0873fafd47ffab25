"""Checks what constructors cannot: that a graph hangs together as a whole."""

from nncomp.ir import dims
from nncomp.ir.graph import Graph
from nncomp.ir.ops import Input
from nncomp.runtime.errors import ModelError


def verify(graph: Graph) -> None:
    """Raise a ModelError that names the first fault. Each type was checked when it was inferred."""
    if not graph.outputs:
        raise ModelError("the graph has no outputs")
    labels = [value.label for value in graph.inputs]
    if len(set(labels)) < len(labels):
        twice = next(label for label in labels if labels.count(label) > 1)
        raise ModelError(f"two inputs are named {twice!r}")
    declared = set(graph.inputs)
    bound = {dims.as_atom(size) for value in graph.inputs for size in value.shape}
    bound.update(dims.as_atom(bind.size) for bind in graph.binds)
    if len({symbol.name for symbol in graph.symbols}) < len(graph.symbols):
        raise ModelError("two symbols have one name and different bounds")

    for value in graph.values:
        if isinstance(value, Input) and value not in declared:
            raise ModelError(f"input {value.label!r} is used, but is not among the graph's inputs")
    for symbol in graph.mentioned_symbols():
        if symbol not in bound:
            raise ModelError(
                f"the graph uses the size {symbol.name!r}, which no input's axis gives"
            )
