"""What a converter sees of one ONNX node, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


@dataclass
class Node:
    op_type: str
    opset: int
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]
    output_count: int
    fold: Callable[[Value], Value]  # the value as a Constant or Sizes, where it is one

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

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


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


# A converter takes the node and then its inputs, with None for one that was left empty.
Converter = TypeVar("Converter", bound=Callable[..., Value | Sequence[Value]])
CONVERTERS: dict[str, Callable[..., Value | Sequence[Value]]] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register
