"""Compiles a region with its weights as constants, which are folded and packed once."""

import dataclasses
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from nncomp.frontend.torch.importer import constant_of
from nncomp.ir import ops
from nncomp.ir.value import Value
from nncomp.torch_backend.calls import CompiledRegion
from nncomp.torch_backend.regions import Translated


def _stamps(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """These show most changes: not one through `.data`, nor any under inference mode."""
    return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in weights]


@dataclass(frozen=True)
class _Frozen:
    run: CompiledRegion
    frozen: list[int]  # positions among the operands
    order: list[int]  # of the operands, as `run` takes them
    stamps: list[tuple[int, int]]
    memory: list[Any]  # of the frozen tensors, so that no other gets their addresses


class FrozenRegion:
    """Dynamo gives one graph to all modules of a class, so each set of parameters gets its own
    code. A weight that is seen to change is live from then on."""

    def __init__(
        self,
        region: Translated,
        trusted: Collection[Node],
        options: Mapping[str, Any],
        weights: Collection[Node],
    ) -> None:
        self._region, self._trusted, self._options = region, trusted, options
        self._weights = [
            at
            for at, port in enumerate(region.inputs)
            if port.node in weights and all(isinstance(size, int) for size in port.shape)
        ]
        self._parameters: list[int] | None = None
        self._compiled: dict[tuple[int, ...], _Frozen] = {}
        self._lock = threading.Lock()

    def __call__(self, symbols: Sequence[int], operands: Sequence[Any]) -> list[Any]:
        if self._parameters is None:
            kind = torch.nn.Parameter
            self._parameters = [at for at in self._weights if isinstance(operands[at], kind)]
        key = tuple([id(operands[at]) for at in self._parameters])
        entry = self._compiled.get(key)
        if not entry or _stamps([operands[at] for at in entry.frozen]) != entry.stamps:
            with self._lock:
                entry = self._renewed(key, operands)
        return entry.run(symbols, [operands[at] for at in entry.order])

    def _renewed(self, key: tuple[int, ...], operands: Sequence[Any]) -> _Frozen:
        if entry := self._compiled.get(key):
            pairs = zip(entry.stamps, _stamps([operands[at] for at in entry.frozen]))
            frozen = [at for at, (then, now) in zip(entry.frozen, pairs) if then == now]
            if frozen == entry.frozen:  # another thread was quicker
                return entry
        else:
            frozen = self._weights
            for at in self._parameters or ():
                weakref.finalize(operands[at], _forget, weakref.ref(self), key)
        entry = self._compiled[key] = self._compile(frozen, operands)
        return entry

    def _compile(self, frozen: list[int], operands: Sequence[Any]) -> _Frozen:
        region, weights = self._region, [operands[at] for at in frozen]
        constants: dict[Value, Value] = {}
        for at, x in zip(frozen, weights):
            declared = region.graph.inputs[at]
            constant = constant_of(x.detach().permute(region.inputs[at].order).contiguous())
            constants[declared] = ops.cast(constant, declared.dtype)
        live = sorted(set(range(len(region.inputs))) - set(frozen))
        order = [*live, *frozen, *range(len(region.inputs), len(operands))]
        rest = dataclasses.replace(
            region,
            graph=region.graph.substitute({}, constants),
            operands=[region.operands[at] for at in order],
            inputs=[region.inputs[at] for at in live],
        )
        run = CompiledRegion(rest, self._trusted, self._options)
        return _Frozen(run, frozen, order, _stamps(weights), [x.untyped_storage() for x in weights])


def _forget(region: "weakref.ref[FrozenRegion]", key: tuple[int, ...]) -> None:
    if alive := region():
        alive._compiled.pop(key, None)
