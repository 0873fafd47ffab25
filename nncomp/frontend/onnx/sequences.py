"""Converters for sequences of tensors, which exporters write for splits of a symbolic axis, and
for the list that a loop appends to."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import onnx

from nncomp.frontend.onnx import indexing
from nncomp.frontend.onnx.node import Node, Tensors, converts
from nncomp.frontend.onnx.survey import check_node_count, names_read_by
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

# Their first input is a sequence.
READERS = "SequenceAt", "SequenceLength", "SequenceInsert", "SequenceErase", "ConcatFromSequence"


def _listed(sequence: Tensors) -> list[Value]:
    (count,) = dims.static([sequence.count])
    check_node_count(count)
    return [sequence.at(position) for position in range(count)]


def _of(tensors: Sequence[Value]) -> Tensors:
    return Tensors(len(tensors), lambda position: tensors[dims.static([position])[0]])


def _position(node: Node, given: Value, count: Dim, last: Dim) -> Dim:
    (position,) = node.known(given, "position")
    position += count * dims.is_negative(position)
    if dims.at_most(position, -1) or dims.at_most(last + 1, position):
        raise ModelError(f"the position is out of range for a sequence of {count}")
    return position


@converts("SequenceConstruct", "SequenceEmpty")
def construct(node: Node, *tensors: Value) -> Tensors:
    return _of(tensors)


@converts("SplitToSequence")
def split(node: Node, x: Value, lengths: Value | None = None) -> Tensors:
    size = x.shape[axis := node.axis(x.rank)]
    if lengths and lengths.rank:
        (count,) = dims.static(lengths.shape)
        return _of(indexing.split(replace(node, output_count=count), x, lengths))
    (share,) = node.computed(lengths, "split") or [1]

    def piece(position: Dim) -> Value:
        if not lengths and not node.get("keepdims", 1):
            return ops.pick(x, axis, position)
        y = ops.Slice(x, axis, position * share, dims.minimum(share, size - position * share))
        y.require_at_most(1, y.shape[axis], "the sequence is too short")
        return y

    return Tensors(dims.ceildiv(size, node.divisor(share)), piece)


@converts("SequenceAt")
def at(node: Node, sequence: Tensors, position: Value) -> Value:
    return sequence.at(_position(node, position, sequence.count, sequence.count - 1))


@converts("SequenceLength")
def length(node: Node, sequence: Tensors) -> Value:
    return ops.sizes([sequence.count])


@converts("SequenceInsert")
def insert(node: Node, sequence: Tensors, x: Value, position: Value | None = None) -> Tensors:
    count = len(tensors := _listed(sequence))
    (place,) = dims.static([_position(node, position, count, count) if position else count])
    return _of([*tensors[:place], x, *tensors[place:]])


@converts("SequenceErase")
def erase(node: Node, sequence: Tensors, position: Value | None = None) -> Tensors:
    count = len(tensors := _listed(sequence))
    (place,) = dims.static([_position(node, position or ops.sizes([-1]), count, count - 1)])
    return _of(tensors[:place] + tensors[place + 1 :])


@converts("ConcatFromSequence")
def concat(node: Node, sequence: Tensors) -> Value:
    if stack := sequence.stack:
        y = ops.move_axis(stack, 0, axis := node.axis(stack.rank - 1 + node.get("new_axis", 0)))
        if node.get("new_axis"):
            return y
        joined = y.shape[axis] * y.shape[axis + 1]
        return ops.Reshape(y, (*y.shape[:axis], joined, *y.shape[axis + 2 :]))
    pieces = _listed(sequence)
    axis = node.axis(pieces[0].rank + node.get("new_axis", 0))
    if node.get("new_axis"):
        pieces = [ops.Reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in pieces]
    return ops.Concat(tuple(pieces), axis)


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


def extended(sequence: Tensors, rows: Value) -> Tensors:
    if sequence.stack:
        earlier = [sequence.stack]
    else:
        earlier = [ops.Reshape(x, (1, *x.shape)) for x in _listed(sequence)]
    stack = ops.Concat((*earlier, rows), 0)
    return Tensors(stack.shape[0], lambda position: ops.pick(stack, 0, position), stack)
