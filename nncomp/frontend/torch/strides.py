"""Where a tensor's elements lie in memory, and converters for the ops that go by that."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from nncomp.frontend.torch.call import Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.ops.views import SlidingWindows
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_BY_STRIDES = "as_strided", "as_strided_copy", "as_strided_scatter"


def is_view(node: Node) -> bool:
    """Whether it only names another node's memory."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def memory_order(x: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost to the innermost, if the elements leave no gap and never meet."""
    if statically_known_true(x.numel() == 0):
        return tuple(range(x.ndim))
    long = [axis for axis in range(x.ndim) if not statically_known_true(x.size(axis) == 1)]
    ordered = sorted(long, key=lambda axis: -optimization_hint(x.stride(axis), fallback=64))
    span = padded_span = 1
    for axis in reversed(ordered):
        if not any(statically_known_true(x.stride(axis) == n) for n in (span, padded_span)):
            return None
        span, padded_span = span * x.size(axis), padded_span * torch.sym_max(x.size(axis), 1)
    places = dict(zip(long, ordered))  # an axis of size 1 stays where it is
    return tuple(places.get(axis, axis) for axis in range(x.ndim))


def goes_by_strides(node: Node) -> bool:
    return getattr(node.target, "_opname", None) in _BY_STRIDES


def has_offset(node: Node) -> bool:
    """Whether it counts from the start of its operand's storage, and not from the operand's."""
    if not goes_by_strides(node):
        return False
    last = node.args[len(node.target._schema.arguments) - 1 :]
    return any(x is not None for x in (*last, node.kwargs.get("storage_offset")))


@dataclass(frozen=True)
class Strided:
    """A tensor as a view of `memory`, a vector that starts at `first` in the tensor's storage."""

    memory: Value
    first: Dim
    strides: Shape
    offset: Dim

    def view(
        self, vector: Value, shape: Sequence[Dim], strides: Sequence[Dim], offset: Any
    ) -> Value:
        start = (self.offset if offset is None else offset) - self.first
        return SlidingWindows(vector, 0, start, tuple(shape), tuple(strides))


def strided(reader: Node, values: Mapping[Node, Value], size: Callable[[Any], Dim]) -> Strided:
    """The first operand. Its memory is the last tensor without gaps that its views lead back to.

    A scatter stays within its operand, since its result could not hold a write beyond that.
    """
    node = reader.all_input_nodes[0]
    own, found = node.meta["val"], None
    while node in values:
        x = node.meta["val"]
        if torch.is_tensor(x) and (x.dtype, x.is_neg()) != (own.dtype, own.is_neg()):
            break
        if torch.is_tensor(x) and (order := memory_order(x)) is not None:
            found = ops.Transpose(values[node], order), size(x.storage_offset())
        if not is_view(node) or reader.target._opname == "as_strided_scatter":
            break
        node = node.all_input_nodes[0]
    if not found:
        raise ModelError("its operand has gaps in memory; call .contiguous() first")
    memory = ops.reshape(found[0], (found[0].type.size,))
    return Strided(memory, found[1], tuple(map(size, own.stride())), size(own.storage_offset()))


@converts("as_strided", "as_strided_copy")
def as_strided(call: Call, x: Strided, shape: Shape, strides: Shape, offset: Any) -> Value:
    return x.view(x.memory, shape, strides, offset)


@converts("as_strided_scatter")
def replace_strided(
    call: Call, x: Strided, part: Value, shape: Shape, strides: Shape, offset: Any
) -> Value:
    reach: Dim = 0
    for step, size in sorted(zip(strides, shape), key=lambda axis: dims.typical(axis[0])):
        if size != 1 and 0 not in shape and not dims.at_most(reach + 1, step):
            raise ModelError("it writes to elements that may overlap")
        reach += step * (size - 1)
    places = x.view(ops.Iota(x.memory.type.size), shape, strides, offset)
    return x.view(
        ops.scatter_points(x.memory, [places], call.value(part)), call.shape, x.strides, None
    )
