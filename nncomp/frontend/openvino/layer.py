"""What a converter sees of one layer, and the table of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from xml.etree import ElementTree

from nncomp.frontend.common.op_builder import OpBuilder
from nncomp.ir import dims, ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_TYPES = {
    **{f"{short}{bits}": f"{long}{bits}" for short, long in (("i", "int"), ("u", "uint"))
       for bits in (8, 16, 32, 64)},
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64", "boolean": "bool",
}  # fmt: skip


@dataclass(frozen=True)
class Layer:
    """An attribute with no default is required."""

    type: str
    opset: int
    attributes: Mapping[str, str]
    output_count: int
    onnx: OpBuilder
    weights: bytes
    element: ElementTree.Element

    def word(self, name: str, default: str | None = None) -> str:
        if (text := self.attributes.get(name, default)) is None:
            raise ModelError(f"it lacks the attribute {name}")
        return text.strip().lower()

    def choose(self, name: str, choices: Mapping[str, Any], default: str | None = None) -> Any:
        if (word := self.word(name, default)) not in choices:
            raise ModelError(f"its {name} {word!r} is not supported")
        return choices[word]

    def one_of(self, name: str, default: str, *others: str) -> str:
        return self.choose(name, {word: word for word in (default, *others)}, default)

    def flag(self, name: str, default: bool = False) -> bool:
        words = {"true": True, "1": True, "false": False, "0": False}
        return self.choose(name, words, str(default))

    def words(self, name: str, default: str | None = None) -> list[str]:
        text = self.word(name, default).strip("[]")
        return [word.strip() for word in text.split(",")] if text else []

    def integers(self, name: str, default: str | None = None) -> list[int]:
        return list(map(int, self.words(name, default)))

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self.word(name, None if default is None else str(default)))

    def number(self, name: str) -> float:
        return float(self.word(name))

    def dtype(self, name: str, default: str | None = None) -> str:
        return self.choose(name, _TYPES, default)

    def as_output(self, positions: Value) -> Value:
        return ops.cast(positions, self.dtype("output_type", "i64"))

    def axis(self, value: Value, rank: int) -> int:
        (axis,) = self.onnx.axes(value, rank)
        return axis

    def static(self, value: Value, role: str) -> tuple[int, ...]:
        return dims.static(self.onnx.known(value, role))


Converter = TypeVar("Converter", bound=Callable[..., Value | Sequence[Value]])
CONVERTERS: dict[tuple[str, int], Callable[..., Value | Sequence[Value]]] = {}


def converts(layers: str) -> Callable[[Converter], Converter]:
    """Each of `layers` is a type and its opsets, as in "Gather-1-7-8". With none, it is opset 1."""

    def register(converter: Converter) -> Converter:
        for layer in layers.split():
            name, *opsets = layer.split("-")
            CONVERTERS.update({(name, int(opset)): converter for opset in opsets or ["1"]})
        return converter

    return register
