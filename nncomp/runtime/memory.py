"""Host memory that is aligned as kernels and other libraries want it."""

import math

import numpy as np

ALIGNMENT = 64  # TVM's from_dlpack refuses less
_HUGE_PAGE = 2 << 20


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """NumPy asks Linux for huge pages where the array is large, so that starts on one."""
    size = math.prod(shape) * dtype.itemsize
    alignment = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else ALIGNMENT
    space = np.empty(size + alignment, np.uint8)
    return np.ndarray(shape, dtype, space.data, -space.ctypes.data % alignment)


def aligned_bytes(size: int) -> np.ndarray:
    return aligned_empty((size,), np.dtype(np.uint8))


def aligned_copy(data: np.ndarray) -> np.ndarray:
    copy = aligned_empty(data.shape, data.dtype)
    copy[...] = data
    return copy


class _Foreign:
    def __init__(self, owner: object, **interface: object) -> None:
        self._owner, self.__array_interface__ = owner, {"version": 3, **interface}


def array_at(
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype,
    owner: object,
    strides: tuple[int, ...] | None = None,
) -> np.ndarray:
    """A writable array over memory that `owner` keeps alive."""
    words = f"=u{dtype.itemsize}"  # the interface cannot name bfloat16
    memory = _Foreign(owner, data=(address, False), shape=shape, typestr=words, strides=strides)
    return np.asarray(memory).view(dtype)
