"""Keeps loops and branches from copying, and packing again, what does not change."""

from collections.abc import Callable, Sequence

from nncomp.ir import ops
from nncomp.ir.control import Control, If, Loop, body_graph
from nncomp.ir.graph import Graph
from nncomp.ir.value import Value


def replace_control(graph: Graph, results_of: Callable[[Control], Sequence[Value] | None]) -> Graph:
    """What reads a result of a Loop or an If gets the value that stands for it."""
    replaced: dict[Value, Sequence[Value]] = {}

    def change(_: Value, value: Value) -> Value:
        if isinstance(value, ops.Result) and value.x in replaced:
            new = replaced[value.x][value.number]
            if value.sizes is not None and isinstance(new, ops.Result) and new.x.finds_sizes:
                return ops.Result(new.x, new.number, value.sizes)
            return ops.reshape(new, value.shape)
        if isinstance(value, Control) and (results := results_of(value)):
            replaced[value] = results
        return value

    return graph.map(change)


def settle_loops(graph: Graph) -> Graph:
    """Capture the states that never change, and move constants into the bodies that read them."""
    return replace_control(graph, _settled)


def _settled(op: Control) -> list[Value] | None:
    if isinstance(op, Loop):
        return _settled_loop(op)
    assert isinstance(op, If)
    read = [
        any(_reads(body, body.inputs[at]) for body in op.bodies) for at in range(len(op.captured))
    ]
    kept = [at for at, x in enumerate(op.captured) if read[at] and not isinstance(x, ops.Constant)]
    if len(kept) == len(op.captured):
        return None

    def settled(body: Graph) -> Graph:
        given = zip(body.inputs, op.captured)
        new = body.substitute({}, {x: y for x, y in given if isinstance(y, ops.Constant)})
        return Graph([body.inputs[at] for at in kept], new.outputs, new.guards, new.binds)

    captured = tuple(op.captured[at] for at in kept)
    return If(op.condition, captured, *map(settled, op.bodies)).each_result()


def _reads(body: Graph, x: Value) -> bool:
    return bool(body.users[x]) or x in body.outputs.values()


def _settled_loop(loop: Loop) -> list[Value] | None:
    """Exporters of Keras and Paddle pass all weights as such states."""
    iteration, *inputs = loop.body.inputs
    given = dict(zip(inputs, (*loop.states, *loop.captured)))
    states, results = inputs[: len(loop.states)], list(loop.body.outputs.values())
    changing = {x: y for x, y in zip(states, results) if y is not x or x is states[0]}
    steady = [x for x in inputs if x not in changing]
    constants: dict[Value, Value] = {
        x: given[x] for x in steady if isinstance(given[x], ops.Constant)
    }
    kept = [x for x in steady if x not in constants and _reads(loop.body, x)]
    if len(changing) == len(states) and len(kept) == len(steady):
        return None
    outputs = [*changing.values(), *results[len(states) :]]
    body = body_graph([iteration, *changing, *steady], outputs, loop.body).substitute({}, constants)
    body = Graph([iteration, *changing, *kept], body.outputs, body.guards, body.binds)
    starts, captured = (tuple(given[x] for x in listed) for listed in (changing, kept))
    done, finals, stacks = Loop(loop.count, starts, captured, body, loop.capacity).results()
    after = given | dict(zip(changing, finals))
    return [done, *(after[x] for x in states), *stacks]
