"""Reads and updates a session's table of states. See docs/artifact-format.md."""

import ctypes
from collections.abc import Iterable

from llvmlite import ir

from nncomp.codegen.llvm.abi import INT64, word
from nncomp.ir.program import StateUse
from nncomp.runtime.cpu_states import StateRecord


class StateTable:
    def __init__(self, builder: ir.IRBuilder, address: ir.Value) -> None:
        self._builder, self._address = builder, address

    def _field(self, use: StateUse, name: str, position: int = 0) -> ir.Value:
        offset = use.number * ctypes.sizeof(StateRecord) + getattr(StateRecord, name).offset
        return word(self._builder, self._address, offset // 8 + position)

    def size(self, use: StateUse, axis: int) -> ir.Value:
        return self._builder.load(self._field(use, "shape", axis), typ=INT64)

    def block(self, use: StateUse, space: str) -> ir.Value:
        return self._field(use, "now" if space == "state" else "next")

    def commit(self, use: StateUse, shape: Iterable[ir.Value]) -> None:
        """The call has succeeded. Until now, nothing that the table shows has changed."""
        for axis, size in enumerate(shape):
            self._builder.store(size, self._field(use, "shape", axis))
        if use.after and not use.in_place:
            places = [self._field(use, name, at) for name in ("now", "next") for at in range(2)]
            words = [self._builder.load(place, typ=INT64) for place in places]
            for place, item in zip(places, words[2:] + words[:2]):
                self._builder.store(item, place)
