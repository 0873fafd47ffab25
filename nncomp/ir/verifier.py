"""Checks what constructors cannot: that a graph hangs together as a whole."""

from collections.abc import Mapping

from nncomp.ir import dims
from nncomp.ir.graph import Graph
from nncomp.ir.ops import Bind, Input
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def verify(graph: Graph) -> None:
    """Raise a ModelError that names the first fault. Each type was checked when it was inferred."""
    if not graph.outputs:
        raise ModelError("the graph has no outputs")
    labels = [value.label for value in graph.inputs]
    if len(set(labels)) < len(labels):
        twice = next(label for label in labels if labels.count(label) > 1)
        raise ModelError(f"two inputs are named {twice!r}")
    declared = {*graph.inputs, *graph.binds, *graph.random_states}
    bound = {dims.as_atom(size) for value in graph.inputs for size in value.shape}
    bound.update(dims.as_atom(bind.size) for bind in graph.binds)
    if len({symbol.name for symbol in graph.symbols}) < len(graph.symbols):
        raise ModelError("two symbols have one name and different bounds")

    for value in graph.values:
        if isinstance(value, Input | Bind) and value not in declared:
            what = f"input {value.label!r}" if isinstance(value, Input) else repr(value)
            user = "".join(f" by {x!r}" for x in graph.users[value][:1])
            listed = "inputs" if isinstance(value, Input) else "binds"
            raise ModelError(f"{what} is used{user}, but is not among the graph's {listed}")
    for symbol in graph.mentioned_symbols():
        if symbol not in bound:
            user = next((repr(x) for x in graph.values if symbol in dims.symbols(*x.shape)), "")
            raise ModelError(
                f"{user or 'the graph'} uses the size {symbol.name!r}, which no input's axis gives"
            )


def can_replace(old: Value, new: object) -> bool:
    """Symbolic sizes may be spelt differently; guards have made them equal."""
    if not isinstance(new, Value) or (new.dtype, new.rank) != (old.dtype, old.rank):
        return False
    return not any(a != b and not dims.symbols(a, b) for a, b in zip(old.shape, new.shape))


def verify_change(before: Graph, after: object) -> None:
    """A pass gives a sound graph with the inputs and outputs that it was given."""
    if not isinstance(after, Graph):
        raise ModelError(f"it gave {after!r:.60}, not a Graph")
    if (after.values, after.inputs, after.guards) != (before.values, before.inputs, before.guards):
        verify(after)
    _verify_same("input", *({x.label: x for x in graph.inputs} for graph in (before, after)))
    _verify_same("output", before.outputs, after.outputs)


def _verify_same(kind: str, old: Mapping[str, Value], new: Mapping[str, Value]) -> None:
    if list(old) != list(new):
        raise ModelError(f"it changed the {kind}s from {list(old)} to {list(new)}")
    for name, value in new.items():
        if not can_replace(old[name], value):
            raise ModelError(f"{kind} {name!r} was {old[name].type}, and became {value!r}")
