"""The key-value cache of `nncomp.tasks.cache`, as transformers' models see it."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

from nncomp.ir import Graph, ops
from nncomp.ir.value import Value


def as_log(x: torch.Tensor) -> torch.Tensor:
    """From [rows, heads, tokens, width] to [rows * tokens, heads, width]."""
    return x.transpose(1, 2).flatten(0, 1)


def looked_up(log: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """[rows, heads, tokens, width]. Padding, which is -1, reads the last entry, and is masked."""
    return log[slots].transpose(1, 2)


class LoggedLayer(DynamicLayer):
    """It appends a call's keys and values to `logs`, and gives those that `slots` lists."""

    def __init__(self, logs: Sequence[torch.Tensor], slots: torch.Tensor, past: Any) -> None:
        super().__init__()
        self.logs, self._slots, self._past, self.is_initialized = logs, slots, past, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.logs = [torch.cat([log, as_log(x)]) for log, x in zip(self.logs, (keys, values))]
        self.keys, self.values = (looked_up(log, self._slots) for log in self.logs)
        self._past = self._slots.shape[1]
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._past


def logged_cache(logs: Sequence[torch.Tensor], slots: torch.Tensor, past: Any) -> Cache:
    return Cache([LoggedLayer(x, slots, past) for x in zip(logs[::2], logs[1::2])])


def source_cache(logs: Sequence[torch.Tensor], slots: torch.Tensor, beams: Any) -> Cache:
    """The encoder's keys and values, repeated for the beams of each source."""
    layers = [LoggedLayer((), slots, slots.shape[1]) for _ in logs[::2]]
    for layer, *pair in zip(layers, logs[::2], logs[1::2]):
        layer.keys, layer.values = (repeated(looked_up(x, slots), beams) for x in pair)
    return Cache(layers)


def repeated(x: torch.Tensor, count: Any) -> torch.Tensor:
    return x[:, None].expand(-1, count, *x.shape[1:]).flatten(0, 1)


def with_cache_as_state(graph: Graph, dtype: str) -> Graph:
    """Each table and log X is a state, which any output next_X replaces. The logs get this type."""

    def state(x: ops.Input) -> ops.State:
        output = f"next_{x.label}" if f"next_{x.label}" in graph.outputs else ""
        return ops.State(x.label, dtype if "log_" in x.label else x.dtype, x.shape, output)

    def narrow(x: Value) -> Value:
        return x.x if isinstance(x, ops.Cast) and x.x.dtype == dtype else ops.cast(x, dtype)

    def narrow_append(old: Value, new: Value) -> Value:
        return ops.widened(new.rebuilt(list(map(narrow, new.operands)))) if old in logs else new

    states = {x: state(x) for x in graph.inputs if x.label.endswith("slots") or "log_" in x.label}
    graph = Graph([*graph.inputs, *states.values()], graph.outputs, graph.guards, graph.binds)
    graph = graph.substitute({}, {x: ops.widened(y) for x, y in states.items()})
    logs = {x for name, x in graph.outputs.items() if "log_" in name}
    graph = graph.map(narrow_append)
    outputs = {name: narrow(x) if "log_" in name else x for name, x in graph.outputs.items()}
    return Graph(dict.fromkeys(graph.inputs), outputs, graph.guards, graph.binds)
