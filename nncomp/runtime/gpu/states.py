"""A session's states, in a card's memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.runtime.gpu.driver import LEGACY_STREAM
from nncomp.runtime.gpu.executable import GpuExecutable
from nncomp.runtime.gpu.memory import Allocation, DeviceArray
from nncomp.runtime.gpu.sizes import Sizes
from nncomp.runtime.session import UNBOUND, States

Uses = Sequence[Mapping[str, Any]]


class GpuStates(States):
    """A state that has no memory yet stands for zeros."""

    def __init__(self, described: Sequence[Mapping[str, Any]], executable: GpuExecutable) -> None:
        super().__init__(described)
        self._executable, self._card = executable, executable.card
        self.reset()

    def reset(self) -> None:
        self.shapes = [tuple(state["start"]) for state in self.described]
        self._now: dict[int, Allocation] = {}
        self._next: dict[int, Allocation] = {}
        offsets, weights = self._executable.variant.get("initial", {}), self._executable.weights
        for number, spec in enumerate(self.specs):
            if spec.name in offsets:
                address = weights.address + offsets[spec.name]
                stored = self._stored(number)
                stored.fill(DeviceArray(self._card, stored.shape, spec.dtype, address, weights))

    def _stored(self, number: int) -> DeviceArray:
        """With its axes in the order of memory."""
        shape, dtype = [max(size, 0) for size in self.shapes[number]], self.specs[number].dtype
        if axis := self.described[number]["outer_axis"]:
            shape.insert(0, shape.pop(axis))
        memory = self._reserve(self._now, number, math.prod(shape) * dtype.itemsize)
        return DeviceArray(self._card, tuple(shape), dtype, memory.address, memory)

    def view(self, number: int) -> np.ndarray:
        self._executable.settle()
        stored, axis = self._stored(number).to_host(), self.described[number]["outer_axis"]
        return np.moveaxis(stored, 0, axis) if axis else stored

    def assign(self, tensors: Mapping[int, np.ndarray]) -> None:
        copies = {}
        for number, tensor in tensors.items():
            axis = self.described[number]["outer_axis"]
            stored = np.moveaxis(tensor, axis, 0) if axis else tensor
            copy = DeviceArray.empty(self._card, stored.shape, self.specs[number].dtype)
            copies[number] = copy.fill(stored).owner
        for number, tensor in tensors.items():
            self.shapes[number] = tuple(self.sizes_for(number, tensor.shape))
            self._now[number] = copies[number]
            if UNBOUND in self.shapes[number]:
                del self._now[number]

    def _reserve(self, blocks: dict[int, Allocation], number: int, size: int) -> Allocation:
        """At least so many bytes. What it held stays, and zeros follow."""
        if (old := blocks.get(number)) and old.size >= size:
            return old
        self._executable.settle()
        new, card = Allocation(self._card, size), self._card
        with card.current():
            card.call("cuMemsetD8_v2", new.address, 0, new.size)
            if old:
                card.call("cuMemcpyDtoD_v2", new.address, old.address, old.size)
            card.call("cuStreamSynchronize", LEGACY_STREAM)
        blocks[number] = new
        return new

    def buffers(self, uses: Uses, sizes: Sizes) -> list[Allocation]:
        """Each state that a call uses and then its next buffer, if any, with room for the call."""
        found = []
        for use, (size, next_size) in zip(uses, sizes.room):
            found.append(self._reserve(self._now, use["number"], size))
            if use["swaps"]:
                found.append(self._reserve(self._next, use["number"], next_size))
        return found

    def commit(self, uses: Uses, sizes: Sizes) -> None:
        """The call has succeeded. Until now, nothing that `view` shows has changed."""
        for use, shape in zip(uses, sizes.states):
            self.shapes[number := use["number"]] = shape
            if use["swaps"]:
                self._now[number], self._next[number] = self._next[number], self._now[number]
