"""The names that an ONNX node can read, and how a subgraph captures them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from nncomp.frontend.common.branches import RanksDifferError
from nncomp.frontend.common.translation import Subgraph
from nncomp.frontend.onnx import survey
from nncomp.frontend.onnx.lists import List
from nncomp.frontend.onnx.node import Tensors
from nncomp.ir.errors import MisfitError
from nncomp.ir.value import Value, named
from nncomp.runtime.errors import ModelError, NncompError


@dataclass(frozen=True)
class Scope:
    """A graph or one call of a function."""

    tensors: MutableMapping[str, Value | Tensors]
    opset: int
    attributes: Mapping[str, onnx.AttributeProto]  # of the calling node
    prefix: str
    depth: int
    ranks: Mapping[str, int]  # that the model declares for its outputs, if this scope has those
    omitted: dict[str, str] = field(default_factory=dict)  # outputs of nodes, each with why

    def look_up(self, name: str) -> Value:
        if name not in self.tensors:
            raise ModelError(self.omitted.get(name) or f"tensor {name!r} is never defined")
        if isinstance(found := self.tensors[name], Tensors):
            raise ModelError(f"{name!r} is a sequence or an optional, and a tensor is needed here")
        return found

    def sequence(self, name: str) -> List:
        if not isinstance(found := self.tensors.get(name), List):
            raise ModelError(f"{name!r} is not a sequence")
        return found

    @contextlib.contextmanager
    def blaming(self, node: onnx.NodeProto) -> Iterator[str]:
        """Values and errors that are made inside take the node's name, which this gives."""
        name = f"{self.prefix}{survey.label(node)}"
        try:
            with named(name):
                yield name
        except (NncompError, onnx.checker.ValidationError) as error:
            kind = type(error) if isinstance(error, MisfitError | RanksDifferError) else ModelError
            cause = str(error).split("\n\n==>")[0]
            raise kind(f"node {name!r} ({node.op_type}): {cause}") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"its inputs or attributes are not valid ({error})"
            raise MisfitError(f"node {name!r} ({node.op_type}): {problem}") from error

    def subgraph(
        self, names: Iterable[str], translate: Callable[[Sequence[Value], "Scope"], list[Value]]
    ) -> Subgraph:
        """`translate` is given the subgraph's own inputs, and a new scope that has these names."""
        found = {name: self.tensors[name] for name in names if name in self.tensors}
        parts = {name: x.parts if isinstance(x, Tensors) else [x] for name, x in found.items()}

        def enter(own: Sequence[Value], visible: Sequence[Value]) -> list[Value]:
            rest, inside = iter(visible), dict(found)
            for name, x in found.items():
                given = [next(rest) for _ in parts[name]]
                inside[name] = x.on(given) if isinstance(x, Tensors) else given[0]
            return translate(own, replace(self, tensors=inside))

        return Subgraph([x for values in parts.values() for x in values], enter)
