"""Goes through a function a few layers at a time, so that a large model is never packed whole."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

from nncomp.calibration.probes import Probes
from nncomp.ir import Graph, dims, ops
from nncomp.ir.graph import walk
from nncomp.ir.value import Value


class Sweep(contextlib.ExitStack):
    """What later layers need of earlier ones waits in a temporary file, for each sample."""

    def __init__(self, probes: Probes, function: str, graph: Graph) -> None:
        super().__init__()
        self._probes, self._function = probes, function
        self._files = [self.enter_context(tempfile.TemporaryFile()) for _ in range(2)]  # noqa: SIM115
        self._done, self._kept, self._costly = set[Value](), list[Value](), set[Value]()
        for x in graph.values:
            if isinstance(x, ops.MatMul | ops.Conv) or self._costly.intersection(x.operands):
                self._costly.add(x)
        # A check of the last layer's result would have every group run the whole model.
        binds = [x for x in graph.binds if not (isinstance(x, ops.Check) and x in self._costly)]
        self._graph = Graph(graph.inputs, graph.outputs, graph.guards, binds)

    def results(self, wanted: Sequence[Value]) -> Iterator[tuple[str, list[np.ndarray]]]:
        """Each sample's title, and these values for it."""
        self._done.update(reached := walk(wanted, stop=self._kept.__contains__))
        earlier = self._kept
        self._kept = list(filter(self._is_needed_later, dict.fromkeys([*earlier, *reached])))
        graph = self._from(earlier, [*wanted, *self._kept])
        run = self._probes.build(
            graph, {x: y for x, y in graph.outputs.items() if x[:6] == "sweep "}
        )
        self._files.reverse()
        read, written = self._files
        read.seek(0)
        written.seek(0)
        for title, inputs in self._probes.samples.each(self._function, "calibrate"):
            found = list(run(title, inputs | (pickle.load(read) if earlier else {})).values())
            kept = {f"kept {at}": x.ravel() for at, x in enumerate(found[len(wanted) :])}
            pickle.dump(kept, written)
            yield title, found[: len(wanted)]

    def _is_needed_later(self, x: Value) -> bool:
        is_tensor = not isinstance(x, ops.MultiResult | ops.Bind) and not x.follows_from_constants
        return is_tensor and x in self._costly and not self._done.issuperset(self._graph.users[x])

    def _from(self, given: Sequence[Value], wanted: Sequence[Value]) -> Graph:
        """The function with further outputs, and with `given` values read from flat inputs."""
        graph, labels = self._graph, (f"kept {at}" for at in range(len(given)))
        flat = {
            x: ops.Input(name, x.dtype, (dims.symbol(name, 0),)) for x, name in zip(given, labels)
        }
        outputs = {**graph.outputs, **{f"sweep {at}": x for at, x in enumerate(wanted)}}
        graph = Graph([*graph.inputs, *flat.values()], outputs, graph.guards, graph.binds)
        return graph.substitute({}, {x: _shaped(y, x) for x, y in flat.items()})


def _shaped(flat: Value, like: Value) -> Value:
    return ops.Reshape(ops.Slice(flat, 0, 0, like.type.size), like.shape)
