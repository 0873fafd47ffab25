"""What a converter sees of one ONNX node, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nncomp.frontend.common.sizes import SizeReader, checked_axis
from nncomp.frontend.common.translation import Translation
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


class Tensors:
    """This is a sequence or an optional. It exists only while importing, so it is no output."""

    @property
    def parts(self) -> Sequence[Value]:
        """A body that reads it captures these."""
        return ()

    def on(self, parts: Sequence[Value]) -> "Tensors":
        """Gives it as that body sees it."""
        return self


@dataclass
class Node(SizeReader):
    op_type: str
    opset: int
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]
    output_count: int
    name: str
    translation: Translation
    omission: str = "is not supported"  # says of an output that the converter does not give

    def __post_init__(self) -> None:
        self.fold, self.bind = self.translation.fold, self.translation.bind
        self.new_stream = self.translation.new_stream

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def flag(self, attribute: str, default: bool = False) -> bool:
        """ONNX Runtime takes other numbers for true in some ops, and for false in others."""
        if (given := self.get(attribute, default)) not in (0, 1):
            raise ModelError(f"{attribute} must be 0 or 1, not {given}")
        return bool(given)

    def refuse(self, *attributes: str, **inputs: Value | None) -> None:
        """Raises if any of these is set."""
        given = {name: self.get(name) for name in attributes} | inputs
        if name := next(filter(given.get, given), None):
            raise ModelError(f"{name} is not supported")

    def computed(self, value: Value | None, role: str, signed: bool = False) -> list[Dim]:
        return super().computed(value, role, signed) if value else self.sizes(None, role)

    def sizes(self, value: Value | None, role: str) -> list[Dim]:
        """Newer opsets take these integers as an input, and older ones as an attribute."""
        return super().sizes(value, role) if value else list(self.get(role, []))

    def together(self, *tensors: Value, kept: int = 0) -> list[Value]:
        return self.translation.broadcasting.together(tensors, kept)

    def axis(self, rank: int, default: int = 0) -> int:
        return checked_axis(self.get("axis", default), rank)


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
