"""Converters for sequences of tensors, which exporters write for splits of a symbolic axis, and
for the list that a loop appends to."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from nncomp.frontend.common import loops
from nncomp.frontend.common.translation import Subgraph
from nncomp.frontend.onnx import indexing
from nncomp.frontend.onnx.lists import List, Listed, Ragged, Split, Stack, joined
from nncomp.frontend.onnx.node import Node, converts
from nncomp.frontend.onnx.survey import names_read_by
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.errors import MisfitError
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

# Their first input is a sequence.
READERS = "SequenceAt", "SequenceLength", "SequenceInsert", "SequenceErase", "ConcatFromSequence"


def _position(node: Node, given: Value, count: Dim, last: Dim) -> Dim:
    (position,) = node.computed(given, "position", signed=True)
    position += count * dims.is_negative(position)
    if dims.at_most(position, -1) or dims.at_most(last + 1, position):
        raise MisfitError(f"the position is out of range for a sequence of {count}")
    return position


@converts("SequenceConstruct", "SequenceEmpty")
def construct(node: Node, *tensors: Value) -> List:
    return Listed(tensors)


@converts("SplitToSequence")
def split(node: Node, x: Value, lengths: Value | None = None) -> List:
    if lengths and lengths.rank:
        (count,) = dims.static(lengths.shape)
        return Listed(indexing.split(replace(node, output_count=count), x, lengths))
    if not lengths and not node.get("keepdims", 1):
        return Split(x, node.axis(x.rank), None)
    (share,) = node.computed(lengths, "split") or [1]
    return Split(x, node.axis(x.rank), node.divisor(share))


@converts("SequenceAt")
def at(node: Node, sequence: List, position: Value) -> Value:
    place = _position(node, position, sequence.count, sequence.count - 1)
    return sequence.at(node.translation, place)


@converts("SequenceLength")
def length(node: Node, sequence: List) -> Value:
    return ops.sizes([sequence.count])


@converts("SequenceInsert")
def insert(node: Node, sequence: List, x: Value, position: Value | None = None) -> List:
    if not position and not isinstance(sequence.count, int):
        return joined([*sequence.packed(node.translation), Stack(loops.as_row(x))])
    count = len(tensors := sequence.listed(node.translation))
    (place,) = dims.static([_position(node, position, count, count) if position else count])
    return Listed([*tensors[:place], x, *tensors[place:]])


@converts("SequenceErase")
def erase(node: Node, sequence: List, position: Value | None = None) -> List:
    count = len(tensors := sequence.listed(node.translation))
    (place,) = dims.static([_position(node, position or ops.sizes([-1]), count, count - 1)])
    return Listed(tensors[:place] + tensors[place + 1 :])


@converts("ConcatFromSequence")
def concat(node: Node, sequence: List) -> Value:
    return sequence.concatenated(node.translation, node.axis, node.flag("new_axis"))


def stacking(loop: onnx.NodeProto, state: int) -> onnx.NodeProto:
    """The Loop without a state that is a sequence. Its last output stacks what it appended."""
    loop = copy.deepcopy(loop)
    body = onnx.helper.get_node_attr_value(loop, "body")
    before, after = body.input.pop(2 + state).name, body.output.pop(1 + state).name
    del loop.input[2 + state]
    for node in [x for x in body.node if x.op_type == "SequenceInsert" and x.output == [after]]:
        sequence, row, *position = node.input
        body.node.remove(node)
        body.output.add(name=row)
        is_read = {before, after} & {*names_read_by(body)}
        if sequence == before and not any(position) and not is_read:
            return loop
    raise ModelError("a loop may append one tensor to a sequence in each step, and not read it")


def appending(node: Node, lists: Mapping[int, List]) -> list[Any]:
    """Converts a Loop from which `stacking` took these states, the last one first."""
    count, condition, *states = node.inputs
    body, translation = node.attributes["body"], node.translation
    starts = list(filter(None, states))
    steady = dims.symbols(*(size for x in (*starts, *body.outer) for size in x.shape))
    common: list[tuple[Dim | None, ...]] = []

    def is_steady(size: Dim) -> bool:
        return all(x in steady or not x.name.startswith(dims.FROM_DATA) for x in dims.symbols(size))

    def iterate(own: Sequence[Value], outer: Sequence[Value]) -> list[Value]:
        results = body.translate(own, outer)
        appended = [results.pop() for _ in lists]
        results[1 + len(starts) :] = map(loops.as_row, results[1 + len(starts) :])
        common[:] = (tuple(n if is_steady(n) else None for n in x.shape) for x in appended)
        for piece, sizes in zip(appended, common):
            row = loops.as_row(piece)
            ragged = Stack(row).as_ragged()
            results += (ragged.elements, ragged.shapes) if None in sizes else (row,)
        return results

    results: list[Any] = loops.loop(
        translation, count, condition, starts, Subgraph(body.outer, iterate)
    )
    added: list[Stack | Ragged] = []
    for sizes in reversed(common):
        last = results.pop()
        added.append(Ragged.of(results.pop(), last, sizes) if None in sizes else Stack(last))
    for state, pieces in zip(sorted(lists), reversed(added)):
        results.insert(state, joined([*lists[state].packed(translation), pieces]))
    return results
