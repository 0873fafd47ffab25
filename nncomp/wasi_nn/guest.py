"""What crosses the boundary: error numbers, and the guest's memory. Nothing in it is trusted."""

import enum
import math
import struct

import numpy as np

from nncomp.runtime.errors import NncompError

MOST_AXES = 16
_TENSOR = struct.Struct("<IIB3xII")  # dims address, rank, type, data address, byte length
_TYPES = ("float16", "float32", "float64", "uint8", "int32", "int64")
_OLD_TYPES = {(2, 1): "uint8", (3, 4): "int32"}  # early bindings, told apart by the element's size


class Errno(enum.IntEnum):
    SUCCESS = 0
    INVALID_ARGUMENT = 1
    INVALID_ENCODING = 2
    MISSING_MEMORY = 3
    BUSY = 4
    RUNTIME_ERROR = 5
    UNSUPPORTED_OPERATION = 6
    TOO_LARGE = 7
    NOT_FOUND = 8


class Refusal(NncompError):
    def __init__(self, errno: Errno, reason: object) -> None:
        super().__init__(reason)
        self.errno = errno


def require(condition: object, errno: Errno, reason: str, *values: object) -> None:
    """`values` go into `reason` only on failure: printing a dtype outlasts a small model."""
    if not condition:
        raise Refusal(errno, reason.format(*values))


class GuestMemory:
    """Valid for one call only, since the memory moves when it grows."""

    def __init__(self, data: np.ndarray) -> None:
        self._data = data

    def view(self, address: int, length: int) -> np.ndarray:
        problem = "{} bytes at {} lie outside the guest's memory"
        require(
            address + length <= len(self._data), Errno.INVALID_ARGUMENT, problem, length, address
        )
        return self._data[address : address + length]

    def words(self, address: int, count: int = 1) -> np.ndarray:
        return self.view(address, 4 * count).view("<u4")

    def tensor(self, address: int) -> np.ndarray:
        """A view, which may not be aligned."""
        sizes, rank, tag, start, length = _TENSOR.unpack(self.view(address, _TENSOR.size).data)
        require(rank <= MOST_AXES, Errno.INVALID_ARGUMENT, "a tensor has {} axes", rank)
        require(tag < len(_TYPES), Errno.INVALID_ARGUMENT, "there is no tensor type {}", tag)
        count = math.prod(shape := self.words(sizes, rank).tolist())
        dtype = np.dtype(_OLD_TYPES.get((tag, length // max(count, 1)), _TYPES[tag]))
        fits = count * dtype.itemsize == length and math.prod(filter(None, shape)) < 1 << 32
        require(fits, Errno.INVALID_ARGUMENT, "{}{} does not take {} bytes", dtype, shape, length)
        return self.view(start, length).view(dtype).reshape(shape)
