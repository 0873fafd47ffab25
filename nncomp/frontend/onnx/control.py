"""Converters for If, Loop and Scan."""

from collections.abc import Sequence

from nncomp.frontend.common.branches import branch
from nncomp.frontend.common.sizes import checked_axis
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.control import Loop, body_graph, body_inputs
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_FOREVER = (1 << 62) - 1


def _start(states: Sequence[Value]) -> list[ops.Input]:
    return body_inputs([ops.sizes([0]), *states])


@converts("If")
def either(node: Node, condition: Value) -> list[Value]:
    then, otherwise = node.attributes["then_branch"], node.attributes["else_branch"]
    return branch(node.translation, condition, then, otherwise)


@converts("Loop")
def loop(
    node: Node, count: Value | None, condition: Value | None = None, *states: Value
) -> list[Value]:
    going = ops.reshape(condition, ()) if condition else ops.constant(True)
    inputs = _start([going, *states])
    inner, captured = node.translation.region(inputs, inputs, node.attributes["body"])
    still_going, *results = inner.outputs.values()
    # Without a condition to start from, the body's own is ignored.
    still_going = ops.reshape(still_going, ()) if condition else inputs[1]
    body = body_graph(inner.inputs, [still_going, *results], inner)
    limit = ops.reshape(count, ()) if count else ops.sizes([_FOREVER])
    limit = ops.clip(limit, 0, _FOREVER)
    capacity: Dim = 0
    if len(results) > len(states):
        (known,) = node.entries(limit)
        if isinstance(known, int) and known > dims.MAX_SYMBOLIC_SIZE:
            # Nothing bounds the stacks, so a first run only counts the iterations.
            counting = body_graph(inner.inputs, [still_going, *results[: len(states)]], inner)
            known = Loop(limit, (going, *states), captured, counting, 0).results()[0]
        limit = ops.sizes([capacity := node.bound(known)])
    whole = Loop(limit, (going, *states), captured, body, capacity)
    done, finals, stacks = whole.results()
    if stacks and whole.may_stop_early:
        length = node.bound(done)
        stacks = [ops.Slice(stack, 0, 0, length) for stack in stacks]
    return [*finals[1:], *stacks]


@converts("Scan")
def scan(node: Node, *operands: Value) -> list[Value]:
    if node.opset < 9:
        raise ModelError("the Scan of opset 8 is not supported; convert the model to a later opset")

    def options(kind: str, count: int) -> list[tuple[int, int]]:
        names = f"scan_{kind}_axes", f"scan_{kind}_directions"
        return list(zip(*(node.get(name, [0] * count) for name in names), strict=True))

    split = len(operands) - node.attributes["num_scan_inputs"]
    states, sequences = (ops.constant(True), *operands[:split]), []
    for x, (axis, backwards) in zip(operands[split:], options("input", len(operands) - split)):
        x = ops.move_axis(x, checked_axis(axis, x.rank), 0)
        sequences.append(ops.flip(x, 0) if backwards else x)
        length = x.require_equal(
            sequences[0].shape[0], x.shape[0], "the sequences differ in length"
        )
    inputs = _start([*states, *sequences])
    rows = [ops.Gather(x, inputs[0], 0) for x in inputs[1 + len(states) :]]
    own = [*inputs[2 : 1 + len(states)], *rows]
    inner, captured = node.translation.region(inputs, own, node.attributes["body"])
    body = body_graph(inner.inputs, [inputs[1], *inner.outputs.values()], inner)
    _, finals, stacks = Loop(
        ops.sizes([length]), states, (*sequences, *captured), body, length
    ).results()
    return finals[1:] + [
        ops.move_axis(ops.flip(x, 0) if backwards else x, 0, checked_axis(axis, x.rank))
        for x, (axis, backwards) in zip(stacks, options("output", len(stacks)))
    ]
