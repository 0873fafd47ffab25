"""What an importer knows of a model's sizes while it translates the nodes one by one."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nncomp.frontend.common.broadcasting import Broadcasting
from nncomp.frontend.common.ratios import SizeFolder
from nncomp.frontend.common.sizes import SizeReader
from nncomp.ir import dims, ops
from nncomp.ir.control import body_inputs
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
        self.broadcasting = Broadcasting(self)
        self.narrow_types: dict[Any, tuple[str, Value]] = {}  # of tensors that are held wider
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
            self.binds[key] = ops.Bind(value, size=self.new_size(lower))
        return self.binds[key].size

    def new_size(self, lower: int = 0) -> Dim:
        return dims.symbol(f"{dims.FROM_DATA}{next(self._sizes)}", lower)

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
        self, inputs: Sequence[ops.Input], subgraph: Subgraph, outer: Sequence[Value]
    ) -> tuple[Graph, tuple[Value, ...]]:
        """Gives a body, and those of `outer` that it captures after its `inputs`.

        Its guards and sizes stay inside it, since it may never run.
        """
        visible: dict[Value, Value] = {}
        captured: list[Value] = []
        for x in dict.fromkeys(outer):
            if isinstance(known := self._folded(x), ops.Constant | ops.Sizes):
                visible[x] = dataclasses.replace(known)  # a copy, as converters add guards to it
                visible[x].guards.extend(known.guards)
            else:
                (visible[x],) = body_inputs([x], len(inputs) + len(captured))
                captured.append(x)
        enclosing, self.made, self.binds = (self.made, self.binds), [], {}
        try:
            results = subgraph.translate(inputs, [visible[x] for x in subgraph.outer])
            outputs = {str(number): value for number, value in enumerate(results)}
            return self.graph([*inputs, *visible.values()], outputs), tuple(captured)
        finally:
            self.made, self.binds = enclosing

    def graph(self, inputs: Iterable[Value], outputs: Mapping[str, Value]) -> Graph:
        # A size may rest on the guards of a tensor whose elements nobody reads.
        guards = [guard for value in walk(self.made) for guard in value.guards]
        kept = (x for x in inputs if isinstance(x, ops.Input))
        return Graph(kept, outputs, guards, self.binds.values())
