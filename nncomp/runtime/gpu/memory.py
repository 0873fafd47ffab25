"""Device memory, and tensors in it.

Freed memory is idle and can be reused at once, unless another library has seen it, or a call
that did not wait has used it. Then the whole device is waited for.
"""

import contextlib
import functools
import math
import weakref
from typing import Any

import numpy as np

from nncomp.runtime.errors import DeviceError, OutOfMemoryError
from nncomp.runtime.gpu.driver import LEGACY_STREAM, Card
from nncomp.runtime.memory import aligned_empty

_MOST_IDLE_BYTES, _MOST_IDLE_BLOCKS = 256 << 20, 64
VECTOR_BYTES = 16  # kernels assume this alignment


@functools.cache
def _idle_blocks(card: Card) -> list[tuple[int, int]]:
    """Sizes and addresses, oldest first. Allocating is slow, and an address that comes back finds
    its CUDA graph again. Finalisers run at any moment, so this takes no lock."""
    return []


def _trim(card: Card, most_bytes: int) -> None:
    idle = _idle_blocks(card)
    with contextlib.suppress(IndexError):
        while len(idle) > _MOST_IDLE_BLOCKS or sum(size for size, _ in idle.copy()) > most_bytes:
            card.release("cuMemFree_v2", idle.pop(0)[1])


def _obtain(card: Card, size: int) -> int:
    for block in _idle_blocks(card)[::-1]:
        if block[0] == size:
            with contextlib.suppress(ValueError):  # another thread took it
                _idle_blocks(card).remove(block)
                return block[1]
    with card.current():
        for _ in range(2 if size < 1 << 62 else 0):
            with contextlib.suppress(OutOfMemoryError):
                return card.get("cuMemAlloc_v2", size)
            _trim(card, 0)
    raise OutOfMemoryError(f"cuda:{card.index} is out of memory: it cannot give {size:,} bytes")


def _recycle(card: Card, size: int, address: int, lent: list[bool]) -> None:
    with contextlib.suppress(DeviceError):
        if lent:
            card.do("cuCtxSynchronize")
        _idle_blocks(card).append((size, address))
        _trim(card, _MOST_IDLE_BYTES)


class Allocation:
    def __init__(self, card: Card, size: int) -> None:
        self.size = size = (size // 512 + 1) * 512
        self.address = _obtain(card, size)
        self.lent: list[bool] = []  # not empty once work may be pending on it
        weakref.finalize(self, _recycle, card, size, self.address, self.lent).atexit = False


class DeviceArray:
    """A row-major tensor on a GPU. `owner` keeps its memory alive."""

    def __init__(
        self,
        card: Card,
        shape: tuple[int, ...],
        dtype: np.dtype,
        address: int,
        owner: Any,
        writable: bool = True,
    ) -> None:
        self.card, self.shape, self.dtype = card, shape, dtype
        self.address, self.owner, self.writable = address, owner, writable
        self.nbytes = math.prod(shape) * dtype.itemsize

    @staticmethod
    def empty(card: Card, shape: tuple[int, ...], dtype: np.dtype) -> "DeviceArray":
        memory = Allocation(card, math.prod(shape) * dtype.itemsize)
        return DeviceArray(card, shape, dtype, memory.address, memory)

    def to_host(self) -> np.ndarray:
        data = aligned_empty(self.shape, self.dtype)
        if self.nbytes:
            self.card.do("cuMemcpyDtoH_v2", data.ctypes.data, self.address, self.nbytes)
        return data

    def fill(self, source: "np.ndarray | DeviceArray") -> "DeviceArray":
        """Copy from a tensor of the same shape and type."""
        if isinstance(source, DeviceArray) and (
            source.card is not self.card or self.overlaps(source)
        ):
            source = source.to_host()
        if not self.nbytes:
            return self
        with self.card.current():
            if isinstance(source, DeviceArray):
                self.card.call("cuMemcpyDtoD_v2", self.address, source.address, self.nbytes)
            else:
                source = np.require(source, self.dtype, ["C"])
                self.card.call("cuMemcpyHtoD_v2", self.address, source.ctypes.data, self.nbytes)
            self.card.call("cuStreamSynchronize", LEGACY_STREAM)  # both may return early
        return self

    def locate(self, key: Any) -> "tuple[DeviceArray, tuple[Any, ...]]":
        """The part that a NumPy index's leading integers leave, and the index within that."""
        key = list(key) if isinstance(key, tuple) else [key]
        shape, first = list(self.shape), 0
        for axis, (at, size) in enumerate(zip(key, self.shape)):
            if type(at) is not int or not -size <= at < size:
                break
            first += at % size * math.prod(self.shape[axis + 1 :])
            key[axis], shape[axis] = 0, 1
        address = self.address + first * self.dtype.itemsize
        return DeviceArray(self.card, tuple(shape), self.dtype, address, self.owner), tuple(key)

    def overlaps(self, other: "DeviceArray") -> bool:
        ends = self.address + self.nbytes, other.address + other.nbytes
        return max(self.address, other.address) < min(ends)
