"""Compiles a region with its weights as constants, which are folded and packed once."""

import dataclasses
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from nncomp.frontend.torch.importer import constant_of
from nncomp.ir import ops
from nncomp.ir.value import Value
from nncomp.torch_backend.calls import CompiledRegion
from nncomp.torch_backend.regions import Translated

Pick = Callable[[Sequence[Any]], tuple[Any, ...]]
_version_of = operator.attrgetter("_version")


def _picking(positions: Sequence[int]) -> Pick:
    """A model has hundreds of weights, so no Python runs for each of them in a call."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda operands: tuple(operands[at] for at in positions)


def _stamp(x: torch.Tensor) -> tuple[int, int | None]:
    """It shows most changes: not one through `.data`, nor any under inference mode."""
    return id(x), None if x.is_inference() else x._version


class _Frozen:
    """The code for one set of weights. `stamps` has theirs, by position among the operands."""

    def __init__(self, run: CompiledRegion, order: list[int], weights: Mapping[int, Any]) -> None:
        self.run, self.in_order = run, _picking(order)
        self.stamps = {at: _stamp(x) for at, x in weights.items()}
        # Parameters select this entry. The others are held, so that nothing takes their identities.
        held = {at: x for at, x in weights.items() if not isinstance(x, torch.nn.Parameter)}
        self._held, self._pick_held = tuple(held.values()), _picking(list(held))
        counted = {at: count for at, (_, count) in self.stamps.items() if count is not None}
        self._versions, self._pick_counted = tuple(counted.values()), _picking(list(counted))

    def is_current(self, operands: Sequence[Any]) -> bool:
        return (
            all(map(operator.is_, self._pick_held(operands), self._held))
            and tuple(map(_version_of, self._pick_counted(operands))) == self._versions
        )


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
        self._parameters: Pick | None = None
        self._compiled: dict[tuple[int, ...], _Frozen] = {}
        self._lock = threading.Lock()

    def __call__(self, symbols: Sequence[int], operands: Sequence[Any]) -> list[Any]:
        if self._parameters is None:
            kind = torch.nn.Parameter
            self._parameters = _picking([n for n in self._weights if isinstance(operands[n], kind)])
        parameters = self._parameters(operands)
        entry = self._compiled.get(tuple(map(id, parameters)))
        if not entry or not entry.is_current(operands):
            with self._lock:
                entry = self._renewed(parameters, operands)
        return entry.run(symbols, entry.in_order(operands))

    def _renewed(self, parameters: Sequence[Any], operands: Sequence[Any]) -> _Frozen:
        if entry := self._compiled.get(key := tuple(map(id, parameters))):
            frozen = [at for at, stamp in entry.stamps.items() if _stamp(operands[at]) == stamp]
            if len(frozen) == len(entry.stamps):  # another thread was quicker
                return entry
        else:
            frozen = self._weights
            for parameter in parameters:
                weakref.finalize(parameter, _forget, weakref.ref(self), key)
        entry = self._compiled[key] = self._compile(frozen, operands)
        return entry

    def _compile(self, frozen: list[int], operands: Sequence[Any]) -> _Frozen:
        region, weights = self._region, {at: operands[at] for at in frozen}
        constants: dict[Value, Value] = {}
        for at, x in weights.items():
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
        return _Frozen(CompiledRegion(rest, self._trusted, self._options), order, weights)


def _forget(region: "weakref.ref[FrozenRegion]", key: tuple[int, ...]) -> None:
    if alive := region():
        alive._compiled.pop(key, None)
