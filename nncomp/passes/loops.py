"""Keeps a loop from copying, and packing again, what its iterations do not change."""

from collections.abc import Callable, Sequence

from nncomp.ir import ops
from nncomp.ir.control import Loop, body_graph
from nncomp.ir.graph import Graph
from nncomp.ir.value import Value

Results = tuple[Value, Sequence[Value], Sequence[Value]]  # as `Loop.results` gives them


def replace_loops(graph: Graph, results_of: Callable[[Loop], Results | None]) -> Graph:
    """What reads a loop's result gets the value that stands for it."""
    replaced: dict[Value, list[Value]] = {}

    def change(_: Value, value: Value) -> Value:
        if isinstance(value, ops.Result) and value.x in replaced:
            return replaced[value.x][value.number]
        if isinstance(value, Loop) and (results := results_of(value)):
            done, states, stacks = results
            replaced[value] = [done, *states, *stacks]
        return value

    return graph.map(change)


def settle_loops(graph: Graph) -> Graph:
    """Capture the states that never change, and move constants into the body that reads them."""
    return replace_loops(graph, _settled)


def _settled(loop: Loop) -> Results | None:
    """Exporters of Keras and Paddle pass all weights as such states."""
    iteration, *inputs = loop.body.inputs
    given = dict(zip(inputs, (*loop.states, *loop.captured)))
    states, results = inputs[: len(loop.states)], list(loop.body.outputs.values())
    changing = {x: y for x, y in zip(states, results) if y is not x or x is states[0]}
    steady = [x for x in inputs if x not in changing]
    constants: dict[Value, Value] = {
        x: given[x] for x in steady if isinstance(given[x], ops.Constant)
    }
    if len(changing) == len(states) and not constants:
        return None
    outputs = [*changing.values(), *results[len(states) :]]
    body = body_graph([iteration, *changing, *steady], outputs, loop.body).substitute({}, constants)
    starts = tuple(given[x] for x in changing)
    captured = tuple(given[x] for x in steady if x not in constants)
    done, finals, stacks = Loop(loop.count, starts, captured, body, loop.capacity).results()
    after = given | dict(zip(changing, finals))
    return done, [after[x] for x in states], stacks
