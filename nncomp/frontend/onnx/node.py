"""What a converter sees of one ONNX node, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from nncomp.frontend.common.axes import checked_axis
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.graph import Graph
from nncomp.ir.guards import nonzero_divisor
from nncomp.ir.limits import MAX_RANK
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


@dataclass(frozen=True)
class Tensors:
    """A sequence. It exists only while importing, so it cannot be an output."""

    count: Dim
    at: Callable[[Dim], Value]
    stack: Value | None = None  # all of them along a first axis, if a loop made them


@dataclass
class Node:
    op_type: str
    opset: int
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]
    output_count: int
    name: str
    fold: Callable[[Value], Value]  # the value as a Constant or Sizes, where it is one
    bind: Callable[[Value, int], Dim]  # a symbol for a computed scalar, with its lower bound
    inline: Callable[[Any], list[Value]]  # the results of one that is sure to run
    # A subgraph as a Graph of the given inputs and of what it captures, with values for its own.
    region: Callable[[Any, Sequence[ops.Input], Sequence[Value]], tuple[Graph, tuple[Value, ...]]]
    new_stream: Callable[[], int]  # a number that no other random op has

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def flag(self, attribute: str, default: bool = False) -> bool:
        """ONNX Runtime takes other numbers for true in some ops, and for false in others."""
        if (given := self.get(attribute, default)) not in (0, 1):
            raise ModelError(f"{attribute} must be 0 or 1, not {given}")
        return bool(given)

    def refuse(self, *attributes: str, **inputs: Value | None) -> None:
        """If any of these is set."""
        given = {name: self.get(name) for name in attributes} | inputs
        if name := next(filter(given.get, given), None):
            raise ModelError(f"{name} is not supported")

    def known(self, value: Value, role: str) -> list[Any]:
        """The elements of a tensor that decides a shape: numbers, or symbolic sizes."""
        match self.fold(value):
            case ops.Sizes(entries) | ops.Cast(ops.Sizes(entries)):
                return list(entries)
            case ops.Constant(data):
                return (data.astype(float) if "float" in value.dtype else data).ravel().tolist()
        raise ModelError(
            f"its {role} depends on the values in an input, and must be known at compile time; "
            "give that input with constants="
        )

    def entries(self, value: Value) -> list[Any]:
        """The elements of a small tensor: numbers, symbolic sizes, or scalars to be computed."""
        match self.fold(value):
            case ops.Constant() | ops.Sizes() | ops.Cast(ops.Sizes()):
                return self.known(value, "size")
        match value:
            case ops.Concat(pieces, 0):
                return [entry for piece in pieces for entry in self.entries(piece)]
            case ops.Reshape(x):
                return self.entries(x)
            case ops.View() if _is_short(value) and _is_short(value.x):  # as pads are reordered
                found = self.entries(value.x)
                places = np.arange(len(found)).reshape(dims.static(value.x.shape))
                return [found[place] for place in value.evaluate(places).flat]
        (count,) = dims.static([value.type.size])
        if count > 2 * MAX_RANK:
            raise ModelError(f"it takes {count} sizes from one tensor")
        return (
            [ops.pick(ops.reshape(value, (count,)), 0, at) for at in range(count)]
            if value.rank
            else [value]
        )

    def bound(self, entry: Any, signed: bool = False) -> Dim:
        """An entry as a size. A signed one is a position, where anything huge means the end."""
        if not isinstance(entry, Value):
            return entry
        entry, limit = ops.cast(entry, "int64"), dims.MAX_SYMBOLIC_SIZE
        if signed:
            entry = ops.clip(entry, -limit, limit)
        return self.bind(entry, -limit * signed)

    def divisor(self, size: Dim) -> Dim:
        """A size that the model divides by. A run that gets here fails if it is zero."""
        checked = ops.sizes([size])
        checked.guards.extend(nonzero_divisor(size, checked.name))
        self.fold(checked)  # which leaves its guards with the graph or region
        return size

    def computed(self, value: Value | None, attribute: str, signed: bool = False) -> list[Dim]:
        """Like `sizes`, where they may also depend on data."""
        if value is None or "int" not in value.dtype:
            return self.sizes(value, attribute)
        return [self.bound(entry, signed) for entry in self.entries(value)]

    def sizes(self, value: Value | None, attribute: str) -> list[Dim]:
        """Integers that newer opsets take as an input, and older ones as an attribute."""
        found = list(self.get(attribute, [])) if value is None else self.known(value, attribute)
        if any(isinstance(entry, float) for entry in found):
            raise ModelError(f"its {attribute} must be integers")
        return found

    def axes(self, value: Value | None, rank: int) -> list[int]:
        axes = [checked_axis(axis, rank) for axis in dims.static(self.sizes(value, "axes"))]
        if len(set(axes)) < len(axes):
            raise ModelError(f"the axes {axes} name one axis twice")
        return axes

    def axis(self, rank: int, default: int = 0) -> int:
        return checked_axis(self.get("axis", default), rank)


def _is_short(x: Value) -> bool:
    return not x.is_symbolic() and isinstance(x.type.size, int) and x.type.size <= 2 * MAX_RANK


# A converter takes the node and then its inputs, with None for one that was left empty.
Converter = TypeVar("Converter", bound=Callable[..., Value | Tensors | Sequence[Value | None]])
CONVERTERS: dict[str, Callable[..., Value | Tensors | Sequence[Value | None]]] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def convert(node: Node, *inputs: Value) -> Value:
    """For a converter that calls that of another op, which has one result."""
    result = CONVERTERS[node.op_type](node, *inputs)
    assert isinstance(result, Value)
    return result
