"""What an importer knows of a model's sizes while it translates the nodes one by one."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.folding import Folder
from nncomp.ir.graph import Graph, walk
from nncomp.ir.value import Value


class Translation:
    """`made` and `binds` belong to the graph or region that is being built."""

    def __init__(self) -> None:
        self.made: list[Value] = []
        self.binds: dict[Any, ops.Bind] = {}
        self._numbers: dict[Value, int] = {}
        self._computations: dict[Any, int] = {}
        self._sizes = itertools.count(1)
        self.fold = Folder(()).fold_all  # the value as a Constant or Sizes, where it is one

    def bind(self, value: Value, lower: int) -> Dim:
        """A symbol for a computed scalar. Equal computations give one, so that sizes agree."""
        for each in walk([value], stop=self._numbers.__contains__):
            if each not in self._numbers:
                key = each.signature(self._numbers.__getitem__)
                self._numbers[each] = self._computations.setdefault(key, len(self._computations))
        if (key := (self._numbers[value], lower)) not in self.binds:
            size = dims.symbol(f"size#{next(self._sizes)}", lower)
            self.binds[key] = ops.Bind(value, size=size)
        return self.binds[key].size

    def graph(self, inputs: Iterable[Value], outputs: Mapping[str, Value]) -> Graph:
        # A size may rest on the guards of a tensor whose elements nobody reads.
        guards = [guard for value in walk(self.made) for guard in value.guards]
        kept = (x for x in inputs if isinstance(x, ops.Input))
        return Graph(kept, outputs, guards, self.binds.values())
