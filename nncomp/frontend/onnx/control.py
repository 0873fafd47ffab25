"""Converters for If, Loop and Scan."""

from collections.abc import Sequence
from dataclasses import replace

from nncomp.frontend.common import branches, loops
from nncomp.frontend.common.sizes import checked_axis
from nncomp.frontend.common.translation import Subgraph
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import ops
from nncomp.ir.value import Value


@converts("If")
def branch(node: Node, condition: Value) -> list[Value]:
    then, otherwise = node.attributes["then_branch"], node.attributes["else_branch"]
    return branches.branch(node.translation, condition, then, otherwise)


@converts("Loop")
def loop(
    node: Node, count: Value | None, condition: Value | None = None, *states: Value
) -> list[Value]:
    body, split = node.attributes["body"], 1 + len(states)

    def iterate(own: Sequence[Value], outer: Sequence[Value]) -> list[Value]:
        results = body.translate(own, outer)
        return [*results[:split], *map(loops.as_row, results[split:])]

    return loops.loop(node.translation, count, condition, states, Subgraph(body.outer, iterate))


@converts("Scan")
def scan(node: Node, *operands: Value) -> list[Value]:
    body = node.attributes["body"]
    if node.opset > 8:
        return _scan(node, body, operands)
    node.refuse(sequence_lens=operands[0])
    if directions := node.get("directions"):
        node.attributes["scan_input_directions"] = directions
    batches = operands[1:]  # each item of which is scanned by itself
    for x in batches:
        count = x.require_equal(batches[0].shape[0], x.shape[0], "the batches differ in size")

    def iterate(own: Sequence[Value], outer: Sequence[Value]) -> list[Value]:
        items = [ops.Gather(x, own[0], 0) for x in outer[: len(batches)]]
        results = _scan(node, replace(body, outer=outer[len(batches) :]), items)
        return [own[1], *map(loops.as_row, results)]

    subgraph = Subgraph([*batches, *body.outer], iterate)
    return loops.loop(node.translation, ops.sizes([count]), None, [], subgraph)


def _scan(node: Node, body: Subgraph, operands: Sequence[Value]) -> list[Value]:
    def options(kind: str, count: int) -> list[tuple[int, int]]:
        names = f"scan_{kind}_axes", f"scan_{kind}_directions"
        return list(zip(*(node.get(name, [0] * count) for name in names), strict=True))

    split = len(operands) - node.attributes["num_scan_inputs"]
    sequences = []
    for x, (axis, backwards) in zip(operands[split:], options("input", len(operands) - split)):
        x = ops.move_axis(x, checked_axis(axis, x.rank), 0)
        sequences.append(ops.flip(x, 0) if backwards else x)
        length = x.require_equal(
            sequences[0].shape[0], x.shape[0], "the sequences differ in length"
        )

    def iterate(own: Sequence[Value], outer: Sequence[Value]) -> list[Value]:
        iteration, going, *states = own
        rows = [ops.Gather(x, iteration, 0) for x in outer[: len(sequences)]]
        results = body.translate([*states, *rows], outer[len(sequences) :])
        return [going, *results[:split], *map(loops.as_row, results[split:])]

    subgraph = Subgraph([*sequences, *body.outer], iterate)
    results = loops.loop(node.translation, ops.sizes([length]), None, operands[:split], subgraph)
    return results[:split] + [
        ops.move_axis(ops.flip(x, 0) if backwards else x, 0, checked_axis(axis, x.rank))
        for x, (axis, backwards) in zip(results[split:], options("output", len(results) - split))
    ]
