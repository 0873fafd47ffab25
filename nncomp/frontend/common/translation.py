"""What an importer knows of a model's sizes while it translates the nodes one by one."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nncomp.frontend.common.ratios import SizeFolder
from nncomp.frontend.common.sizes import SizeReader
from nncomp.ir import dims, ops
from nncomp.ir.control import body_inputs, with_fresh_numbers
from nncomp.ir.dims import Dim
from nncomp.ir.graph import Graph, walk
from nncomp.ir.value import Value


@dataclass(frozen=True)
class Subgraph:
    """This is the body of an If or a Loop. `translate` is given its own inputs, and then what
    stands for `outer`."""

    outer: Sequence[Value]
    translate: Callable[[Sequence[Value], Sequence[Value]], list[Value]]

    def inline(self) -> list[Value]:
        """Gives the results of a branch that is sure to run."""
        return self.translate((), self.outer)


class Translation(SizeReader):
    """`made` and `binds` belong to the graph or region that is being built."""

    def __init__(self) -> None:
        self.made: list[Value] = []
        self.binds: dict[Any, ops.Bind] = {}
        self._numbers: dict[Value, int] = {}
        self._computations: dict[Any, int] = {}
        self._sizes = itertools.count(1)
        self.new_stream = itertools.count(1).__next__  # for a random op
        self._folded = SizeFolder(()).fold_all

    def fold(self, value: Value) -> Value:
        """The value as a Constant or Sizes, where it is one. The graph keeps what that assumes."""
        match known := self._folded(value):
            case ops.Constant() | ops.Sizes() | ops.Cast(ops.Sizes()):
                self.made.append(known)
        return known

    def bind(self, value: Value, lower: int) -> Dim:
        """A symbol for a computed scalar. Equal computations give one, so that sizes agree."""
        if (key := (self._number_of(value), lower)) not in self.binds:
            size = dims.symbol(f"{dims.FROM_DATA}{next(self._sizes)}", lower)
            self.binds[key] = ops.Bind(value, size=size)
        return self.binds[key].size

    def check(self, flags: Value, message: str) -> None:
        """The run fails with `message` if a flag is true; in a region, only if that runs."""
        check = ops.check(flags, message)
        self.binds.setdefault(self._number_of(check), check)

    def _number_of(self, value: Value) -> int:
        for each in walk([value], stop=self._numbers.__contains__):
            if each not in self._numbers:
                key = each.signature(self._numbers.__getitem__)
                self._numbers[each] = self._computations.setdefault(key, len(self._computations))
        return self._numbers[value]

    def region(
        self, inputs: Sequence[ops.Input], own: Sequence[Value], subgraph: Subgraph
    ) -> tuple[Graph, tuple[Value, ...]]:
        """Gives a body, and the tensors that it captures after its `inputs`.

        Its guards and sizes stay inside it, since it may never run.
        """
        visible: list[Value] = []
        captured: dict[Value, ops.Input] = {}
        for x in subgraph.outer:
            if not isinstance(known := self._folded(x), ops.Constant | ops.Sizes):
                known = captured.setdefault(x, *body_inputs([x], len(inputs) + len(captured)))
            visible.append(known)
        enclosing, self.made, self.binds = (self.made, self.binds), [], {}
        results = {str(n): value for n, value in enumerate(subgraph.translate(own, visible))}
        body = self.graph([*inputs, *captured.values()], results)
        self.made, self.binds = enclosing
        return with_fresh_numbers(body, list(captured))

    def graph(self, inputs: Iterable[Value], outputs: Mapping[str, Value]) -> Graph:
        # A size may rest on the guards of a tensor whose elements nobody reads.
        guards = [guard for value in walk(self.made) for guard in value.guards]
        kept = (x for x in inputs if isinstance(x, ops.Input))
        return Graph(kept, outputs, guards, self.binds.values())
