"""One guest's graphs and contexts. Each method is an import, and takes unsigned arguments.

No call frees a handle, so every table has a limit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from nncomp.runtime import Module, Session, TensorSpec
from nncomp.wasi_nn.guest import Errno, GuestMemory, Refusal, require
from nncomp.wasi_nn.models import compile_bytes

MOST_GRAPHS = 64
MOST_CONTEXTS = 1024
MOST_MODEL_BYTES = 1 << 31  # in all of a guest's calls of `load`
MOST_TENSOR_BYTES = 1 << 31  # in all of its contexts

Item = TypeVar("Item")


@dataclass
class _Context:
    session: Session
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    outputs: list[np.ndarray] = field(default_factory=list)
    kept_bytes: int = 0  # in its states


def _at(table: Sequence[Item], number: int, kind: str) -> Item:
    require(number < len(table), Errno.INVALID_ARGUMENT, "there is no {} {}", kind, number)
    return table[number]


def _has_shape(given: np.ndarray, spec: TensorSpec) -> bool:
    pairs = zip(spec.shape, given.shape)
    return given.ndim == len(spec.shape) and all(isinstance(x, str) or x == y for x, y in pairs)


def _need_room(needed: int, most: int, what: str) -> None:
    require(needed <= most, Errno.TOO_LARGE, "a guest may have {:,} {}", most, what)


class Host:
    def __init__(self, named: Mapping[str, Module]) -> None:
        self._named = {name.encode(): module for name, module in named.items()}
        self._graphs: list[Module] = []
        self._contexts: list[_Context] = []
        self._model_bytes = self._tensor_bytes = 0

    def load(
        self,
        memory: GuestMemory,
        builders: int,
        count: int,
        encoding: int,
        target: int,
        result: int,
    ) -> None:
        handle = memory.words(result)
        require(count in (1, 2), Errno.INVALID_ARGUMENT, "no encoding takes {} builders", count)
        places = memory.words(builders, 2 * count).reshape(count, 2).tolist()
        parts = [memory.view(*place) for place in places]
        total = self._model_bytes + sum(map(len, parts))
        _need_room(total, MOST_MODEL_BYTES, "bytes of models")
        _need_room(len(self._graphs) + 1, MOST_GRAPHS, "graphs")
        self._graphs.append(compile_bytes([part.tobytes() for part in parts], encoding, target))
        self._model_bytes, handle[0] = total, len(self._graphs) - 1

    def load_by_name(self, memory: GuestMemory, name: int, length: int, result: int) -> None:
        handle, given = memory.words(result), memory.view(name, length)
        key = given[: 1 + max(map(len, self._named), default=0) + 60].tobytes()
        require(key in self._named, Errno.NOT_FOUND, "there is no graph named {!r}", key)
        if self._named[key] not in self._graphs:
            _need_room(len(self._graphs) + 1, MOST_GRAPHS, "graphs")
            self._graphs.append(self._named[key])
        handle[0] = self._graphs.index(self._named[key])

    def init_execution_context(self, memory: GuestMemory, graph: int, result: int) -> None:
        handle = memory.words(result)
        _need_room(len(self._contexts) + 1, MOST_CONTEXTS, "contexts")
        self._contexts.append(_Context(_at(self._graphs, graph, "graph").session()))
        handle[0] = len(self._contexts) - 1

    def set_input(self, memory: GuestMemory, handle: int, index: int, address: int) -> None:
        context = _at(self._contexts, handle, "context")
        spec, given = _at(context.session.inputs, index, "input"), memory.tensor(address)
        old = context.inputs.get(spec.name)
        dtype = np.uint8 if spec.dtype.kind == "b" else spec.dtype
        is_new = old is None or old.shape != given.shape
        fits = given.dtype == dtype and (not is_new or _has_shape(given, spec))
        problem = "input {0.name!r} must be {0}, got {1.dtype}{2}"
        require(fits, Errno.INVALID_ARGUMENT, problem, spec, given, list(given.shape))
        if is_new:
            self._hold(given.nbytes - (0 if old is None else old.nbytes))
            context.inputs[spec.name] = np.empty(given.shape, spec.dtype)
        context.inputs[spec.name][...] = given

    def compute(self, memory: GuestMemory, handle: int) -> None:
        context = _at(self._contexts, handle, "context")
        self._hold(-sum(result.nbytes for result in context.outputs))
        context.outputs = []  # so that a failure leaves no stale result
        unset = [x.name for x in context.session.inputs if x.name not in context.inputs]
        require(not unset, Errno.INVALID_ARGUMENT, "these inputs have not been set: {}", unset)
        results = list(map(np.asarray, context.session.run(context.inputs).values()))
        try:
            self._hold((kept := context.session.state.nbytes) - context.kept_bytes)
        except Refusal:
            context.session.reset()
            raise
        context.kept_bytes = kept
        self._hold(sum(result.nbytes for result in results))
        context.outputs = results

    def get_output(
        self, memory: GuestMemory, handle: int, index: int, address: int, capacity: int, result: int
    ) -> None:
        written, buffer = memory.words(result), memory.view(address, capacity)
        output = _at(_at(self._contexts, handle, "context").outputs, index, "computed output")
        problem = "the output takes {} bytes, and the buffer has {}"
        require(output.nbytes <= capacity, Errno.TOO_LARGE, problem, output.nbytes, capacity)
        buffer[: output.nbytes] = output.reshape(-1).view(np.uint8)
        written[0] = output.nbytes

    def _hold(self, more: int) -> None:
        _need_room(self._tensor_bytes + more, MOST_TENSOR_BYTES, "bytes of tensors")
        self._tensor_bytes += more
