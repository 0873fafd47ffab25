"""Converters for optional tensors. One that is sure to be there is just that tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

from nncomp.frontend.onnx.node import Node, Tensors, converts
from nncomp.ir import ops
from nncomp.ir.errors import MisfitError
from nncomp.ir.value import Value

READERS = "OptionalHasElement", "OptionalGetElement"
EMPTY = Tensors()


@dataclass(frozen=True)
class Maybe(Tensors):
    """The caller may leave this input out."""

    x: Value
    is_given: Value

    @property
    def parts(self) -> Sequence[Value]:
        return [self.x, self.is_given]

    def on(self, parts: Sequence[Value]) -> "Maybe":
        return Maybe(*parts)


@converts("Optional")
def optional(node: Node, x: Value | None = None) -> Value | Tensors:
    return x or EMPTY


@converts("OptionalHasElement")
def has_element(node: Node, x: Value | Tensors | None = None) -> Value:
    return x.is_given if isinstance(x, Maybe) else ops.constant(x is not None and x is not EMPTY)


@converts("OptionalGetElement")
def get_element(node: Node, x: Value | Tensors) -> Value | Tensors:
    if x is EMPTY:
        raise MisfitError("the optional is empty")
    if isinstance(x, Maybe):
        node.translation.check(ops.Not(x.is_given), "it needs an optional input that was left out")
        return x.x
    return x
