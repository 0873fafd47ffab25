"""States in the host's memory, as the table that generated code reads and updates."""

import ctypes
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.runtime.errors import OutOfMemoryError
from nncomp.runtime.executable import Executable
from nncomp.runtime.memory import array_at
from nncomp.runtime.session import UNBOUND, States


class StateRecord(ctypes.Structure):
    """`struct state` of docs/artifact-format.md."""

    _fields_ = (
        ("now", ctypes.c_int64 * 2),
        ("next", ctypes.c_int64 * 2),
        ("shape", ctypes.c_int64 * 16),
    )


class CpuStates(States):
    def __init__(self, described: Sequence[Mapping[str, Any]], executable: Executable) -> None:
        super().__init__(described)
        self._executable, self._records = executable, (StateRecord * len(described))()
        self.address = ctypes.addressof(self._records)
        weakref.finalize(self, _release, executable.support, self._records).atexit = False
        self.reset()

    def _memory(self, number: int, shape: Sequence[int]) -> np.ndarray:
        """With room for this shape. What it held stays."""
        spec, axis = self.specs[number], self.described[number]["outer_axis"]
        size = math.prod(shape) * spec.dtype.itemsize
        if not (
            address := self._executable.support.nncomp_reserve(self._records[number].now, size)
        ):
            raise OutOfMemoryError(f"not enough memory: state {spec.name!r} needs {size:,} bytes")
        if not axis:
            return array_at(address, tuple(shape), spec.dtype, self)
        stored = (shape[axis], *shape[:axis], *shape[axis + 1 :])
        return np.moveaxis(array_at(address, stored, spec.dtype, self), 0, axis)

    def view(self, number: int) -> np.ndarray:
        sizes = self._records[number].shape[: len(self.specs[number].shape)]
        return self._memory(number, [max(size, 0) for size in sizes])

    def assign(self, tensors: Mapping[int, np.ndarray]) -> None:
        targets = {number: self._memory(number, x.shape) for number, x in tensors.items()}
        for number, tensor in tensors.items():
            targets[number][...] = tensor
            record, sizes = self._records[number], self.sizes_for(number, tensor.shape)
            record.shape[: len(sizes)] = sizes
            if UNBOUND in sizes:  # then it stands for zeros
                _release(self._executable.support, [record])

    def reset(self) -> None:
        _release(self._executable.support, self._records)
        offsets, weights = self._executable.variant.get("initial", {}), self._executable.weights
        for number, (spec, described) in enumerate(zip(self.specs, self.described)):
            self._records[number].shape[: len(spec.shape)] = described["start"]
            if spec.name in offsets:
                memory = self.view(number)
                ctypes.memmove(
                    memory.ctypes.data, weights.ctypes.data + offsets[spec.name], memory.nbytes
                )


def _release(support: ctypes.CDLL, records: Any) -> None:
    for record in records:
        support.nncomp_release(record.now)
        support.nncomp_release(record.next)
