"""Each per-token op, on packed operands."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nncomp.ir import dims, ops
from nncomp.ir.value import Value
from nncomp.passes.padding.axes import Grid, Labels, feature_axis


@dataclass(frozen=True)
class Packed:
    data: Value  # [tokens, features...]
    labels: Labels  # of the tensor that it stands for


Enter = Callable[[Value, Labels], Value | None]  # any operand, as data for a tensor so labelled


def on_tokens(
    node: Value, packed: Mapping[Value, Packed], grid: Grid, enter: Enter
) -> Packed | None:
    """None unless each token's result depends on that token alone."""
    first = next(x for x in node.operands if x in packed)
    x, labels = packed[first].data, packed[first].labels
    if _is_elementwise(node) or (type(node) is ops.Concat and labels[node.axis] == "f"):
        labels = ("f",) * (node.rank - len(labels)) + labels
        entered = [found for operand in node.operands if (found := enter(operand, labels))]
        if len(entered) < len(node.operands):
            return None
        if isinstance(node, ops.Concat):
            return Packed(ops.Concat(tuple(entered), feature_axis(labels, node.axis)), labels)
        return Packed(node.rebuilt(entered), labels)
    if type(node) is ops.Gather and first is node.indices and node.axis == 0:
        if not node.x.follows_from_constants:
            return None
        return Packed(ops.Gather(node.x, x, 0), labels + ("f",) * (node.x.rank - 1))
    if first is not node.operands[0] or not all(
        y.follows_from_constants for y in node.operands[1:]
    ):
        return None
    return _with_one_operand(node, x, labels, grid)


def _is_elementwise(node: Value) -> bool:
    is_affine = isinstance(node, ops.Quantize | ops.Dequantize) and not getattr(node, "block", 0)
    return is_affine or isinstance(node, ops.Elementwise)


def _with_one_operand(node: Value, x: Value, labels: Labels, grid: Grid) -> Packed | None:
    def reshaped(data: Value, new: Labels) -> Packed:
        return Packed(ops.reshape(data, (x.shape[0], *grid.features(new, node.shape))), new)

    def moved(*axes: int, **others: Any) -> Value | None:
        if any(labels[axis] != "f" for axis in axes):
            return None
        others["x"] = x
        return dataclasses.replace(node, **others)

    match node:
        case ops.Reshape(source):
            new = grid.regrouped(labels, source.shape, node.shape)
            return reshaped(x, new) if new else None
        case ops.Transpose(_, order):
            features = (feature_axis(labels, axis) for axis in order if "f" in labels[axis])
            return Packed(ops.Transpose(x, (0, *features)), tuple(labels[at] for at in order))
        case ops.Broadcast(source) if source.rank == node.rank:
            sizes = (x.shape[0], *grid.features(labels, node.shape))
            return Packed(ops.broadcast(x, sizes), labels)
        case ops.MatMul(_, right) if right.rank == 2 and labels[-1] == "f":
            rows = ops.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1]))
            return reshaped(node.rebuilt([rows, *node.operands[1:]]), labels)
        case ops.Gather(_, indices, axis) if labels[axis] == "f":
            new = (*labels[:axis], *["f"] * indices.rank, *labels[axis + 1 :])
            return Packed(ops.Gather(x, indices, feature_axis(labels, axis)), new)
        case ops.Slice(_, axis) | ops.Softmax(_, axis) | ops.LogSoftmax(_, axis):
            result = moved(axis, axis=feature_axis(labels, axis))
        case ops.Normalize(_, axis):
            result = moved(*range(axis, node.rank), axis=feature_axis(labels, axis))
        case ops.Reduce(_, _, axes) | ops.Mean(_, axes):
            result = moved(*axes, axes=tuple(feature_axis(labels, axis) for axis in axes))
        case _:
            return None
    return Packed(result, labels) if result else None
