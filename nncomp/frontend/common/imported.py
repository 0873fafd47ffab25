"""A graph, with what its model held besides."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

from nncomp.ir.graph import Graph
from nncomp.ir.states import states_of


@dataclass(frozen=True)
class Buffers:
    """Tensors that are constants unless a function writes them, as a PyTorch module's are."""

    labels: Mapping[Hashable, str]  # by what identifies each among all the models of a process
    reimport: Callable[[Mapping[Hashable, str]], Graph]  # with these as states, under these labels

    def then(self, change: Callable[[Graph], Graph]) -> "Buffers":
        return replace(self, reimport=lambda labels: change(self.reimport(labels)))


class Imported(Graph):
    """What a front end gives. Any graph that is made from it is a plain one."""

    def __init__(
        self, graph: Graph, metadata: Mapping[str, str], buffers: Buffers | None = None
    ) -> None:
        vars(self).update(vars(graph))
        self.metadata, self.buffers = metadata, buffers

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"buffers": None}  # they are this process's


def with_shared_buffers(graphs: Mapping[str, Graph]) -> dict[str, Graph]:
    """A buffer that one function writes is one state in all that read it. Two that only have the
    same name are two states, and the later one's name starts with its function's."""
    owners = {n: x.buffers for n, x in graphs.items() if isinstance(x, Imported) and x.buffers}
    states = {name: {x.label for x in states_of(graphs[name])} for name in owners}
    written: dict[Hashable, str] = {}
    for name, buffers in owners.items():
        for key, label in buffers.labels.items():
            if label in states[name] and key not in written:
                written[key] = f"{name}.{label}" if label in written.values() else label
    shared = dict(graphs)
    for name, buffers in owners.items():
        own = {key: written[key] for key in buffers.labels if key in written}
        if any(x not in states[name] or x != buffers.labels[key] for key, x in own.items()):
            shared[name] = buffers.reimport(own)
    return shared
