"""Applies the user's `state=`, and works out how each state starts and lies in memory."""

import re
from collections.abc import Collection, Mapping, Sequence

from nncomp.ir import ops
from nncomp.ir.broadcasts import with_promised_names
from nncomp.ir.graph import Graph
from nncomp.ir.guards import Guard
from nncomp.ir.program import State
from nncomp.ir.types import TensorType
from nncomp.runtime.errors import InputError, ModelError, unknown_name
from nncomp.runtime.session import UNBOUND


def states_of(graph: Graph) -> list[ops.State]:
    return [x for x in graph.inputs if isinstance(x, ops.State)]


def without_states(graph: Graph) -> Graph:
    """Each state as a plain input, as the evaluator takes it."""
    plain = {x: ops.Input(x.label, x.dtype, x.shape) for x in states_of(graph)}
    return graph.substitute({}, dict(plain.items())) if plain else graph


def with_states(graphs: Mapping[str, Graph], wanted: Mapping[str, str]) -> dict[str, Graph]:
    """In every function, each of these inputs is a state, which its output replaces."""
    if not isinstance(wanted, Mapping) or not all(
        isinstance(name, str) for pair in wanted.items() for name in pair
    ):
        raise InputError(
            f"state maps the name of an input to that of an output, got {wanted!r:.60}"
        )
    inputs = dict.fromkeys(x.label for graph in graphs.values() for x in graph.inputs)
    outputs = dict.fromkeys(name for graph in graphs.values() for name in graph.outputs)
    pairs = {label: name for pair in wanted.items() for label, name in _matches(*pair, inputs)}
    for name in pairs.values():
        if name not in outputs:
            raise unknown_name("output", name, outputs)
    if len(replaced := {name: label for label, name in pairs.items()}) < len(pairs):
        label = next(label for label, name in pairs.items() if replaced[name] != label)
        both = f"{label!r} and {replaced[pairs[label]]!r}"
        raise InputError(f"output {pairs[label]!r} cannot replace both of the states {both}")
    return {name: _declared(graph, pairs) if pairs else graph for name, graph in graphs.items()}


def _matches(label: str, name: str, inputs: Collection[str]) -> list[tuple[str, str]]:
    """A `*` in both names stands for the same text."""
    if label in inputs:
        return [(label, name)]
    pattern = re.compile("(.*)".join(map(re.escape, label.split("*", 1))), re.DOTALL)
    if not (found := [match for x in inputs if (match := pattern.fullmatch(x))]):
        raise unknown_name("input", label, inputs)
    return [(match[0], name.replace("*", match[1], 1)) for match in found]


def _declared(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    graph = with_promised_names(graph)  # a state takes its sizes from the inputs
    inputs = {x.label: x for x in graph.inputs}
    read, written = {}, []
    for label, name in pairs.items():
        output = graph.outputs.get(name)
        if isinstance(inputs.get(label), ops.State):
            raise InputError(f"{label!r} is a state already")
        if x := inputs.get(label):
            read[x] = ops.State(label, x.dtype, x.shape, name if output else "")
        elif output:
            written.append(ops.State(label, output.dtype, (0,) * output.rank, name, is_read=False))
    wider = Graph([*graph.inputs, *written], graph.outputs, graph.guards, graph.binds)
    return wider.substitute({}, dict(read.items()))


def with_state_guards(graph: Graph) -> Graph:
    """An axis that a state fixes must come back at that size."""
    guards = list(graph.guards)
    for state in (x for x in states_of(graph) if x.output):
        if (output := graph.outputs.get(state.output)) is None:
            raise ModelError(
                f"state {state.label!r} is replaced by {state.output!r}: no such output"
            )
        if not state.is_read:
            continue
        problem = (
            f"state {state.label!r} is {state.type}, and output {state.output!r} is {output.type}"
        )
        if (state.dtype, state.rank) != (output.dtype, output.rank):
            raise InputError(problem)
        for before, after in zip(state.shape, output.shape):
            guard = Guard(after, "==", before, f"{problem}; an axis that grows must be symbolic")
            if isinstance(before, int) and not guard.is_proved():
                guards.append(guard)
    return Graph(graph.inputs, graph.outputs, guards, graph.binds)


def program_states(graphs: Mapping[str, Graph]) -> dict[str, State]:
    """Sizes that are equal must have one name by now, or they would seem to grow."""
    uses: dict[str, list[tuple[ops.State, Graph]]] = {}
    for graph in graphs.values():
        for state in states_of(graph):
            uses.setdefault(state.label, []).append((state, graph))
    return {label: _agreed(label, each) for label, each in uses.items()}


def _agreed(label: str, uses: Sequence[tuple[ops.State, Graph]]) -> State:
    read = [state.type for state, _ in uses if state.is_read]
    types = read + [graph.outputs[state.output].type for state, graph in uses if state.output]
    first = types[0]
    for other in types:
        sizes = zip(first.shape, other.shape)
        clash = any(a != b and isinstance(a, int) and isinstance(b, int) for a, b in sizes)
        if clash or (other.dtype, len(other.shape)) != (first.dtype, len(first.shape)):
            raise InputError(f"state {label!r} is {first} in one function and {other} in another")
    growing = {
        axis
        for state, graph in uses
        if state.is_read and state.output
        for axis, (before, after) in enumerate(zip(state.shape, graph.outputs[state.output].shape))
        if before != after and not isinstance(before, int)
    }
    shape = tuple(
        next((size for size in sizes if not isinstance(size, int)), sizes[0])
        for sizes in zip(*(x.shape for x in types))
    )
    start = [
        x if isinstance(x, int) else 0 if at in growing else UNBOUND for at, x in enumerate(shape)
    ]
    initial = next((state.initial for state, _ in uses if state.initial is not None), None)
    # With the axis that grows outermost, what is added goes after all that is there.
    outer = max(growing, default=0)
    if all(size == 1 for size in shape[:outer]):
        outer = 0
    layout = (outer, *(at for at in range(len(shape)) if at != outer)) if outer else ()
    first_sizes = tuple(start) if initial is None else initial.shape
    return State(TensorType(first.dtype, shape, layout), first_sizes, initial)
