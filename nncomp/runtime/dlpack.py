"""DLPack exchange through NumPy's own capsules.

A deleter written as a ctypes callback crashes during exceptions and at exit, so NumPy owns every
capsule. It does not know bfloat16, which therefore crosses as uint16 with the type code patched.
"""

import ctypes
from typing import Any

import numpy as np

from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import InputError
from nncomp.runtime.memory import aligned_copy, array_at

CPU_DEVICE = (1, 0)
_HOST_DEVICE_TYPES = (1, 3)  # ordinary and CUDA-pinned memory
_UINT, _BFLOAT = 1, 4
_IS_COPIED = 2
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

# Private prototypes: argtypes set on ctypes.pythonapi are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_address(capsule: object) -> int:
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError("its DLPack capsule has been used already")
    address = _capsule_pointer(capsule, name)
    if _is_versioned(capsule) and ctypes.c_uint32.from_address(address).value != 1:
        raise BufferError("its DLPack major version is not 1")
    return address + _TENSOR_OFFSETS[name]


def _type_code(capsule: object) -> ctypes.c_uint8:
    """The type code inside a capsule's tensor, writable in place."""
    return ctypes.c_uint8.from_address(_tensor_address(capsule) + 20)


def device_of(capsule: object) -> Any:
    """Its device's type and number, writable in place."""
    return (ctypes.c_int32 * 2).from_address(_tensor_address(capsule) + 8)


def _is_versioned(capsule: object) -> bool:
    return _capsule_name(capsule) == b"dltensor_versioned"


def must_copy(copy: bool | None, can_share: bool) -> bool:
    """PyTorch writes through the read-only flag, and aborts on negative strides."""
    if copy is False and not can_share:
        raise BufferError("a read-only or reversed tensor cannot be exported without a copy")
    return bool(copy) or not can_share


def capsule_of(data: np.ndarray, is_copy: bool, **options: Any) -> object:
    is_bfloat = data.dtype.name == "bfloat16"
    capsule = (data.view(np.uint16) if is_bfloat else data).__dlpack__(**options)
    if is_bfloat:
        _type_code(capsule).value = _BFLOAT
    if is_copy and _is_versioned(capsule):  # the flags come just before the tensor
        ctypes.c_uint64.from_address(_tensor_address(capsule) - 8).value |= _IS_COPIED
    return capsule


def export_capsule(data: np.ndarray, copy: bool | None, **options: Any) -> object:
    copy = must_copy(copy, data.flags.writeable and all(stride >= 0 for stride in data.strides))
    return capsule_of(aligned_copy(data) if copy else data, copy, **options)


class _Offer:
    """Hands NumPy a capsule that has been inspected already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def import_array(producer: Any, stream: int | None = None) -> np.ndarray:
    """A NumPy view of the producer's memory, which keeps that memory alive.

    With a `stream` the memory is on a GPU, and the view's elements must never be read.
    """
    kind, options = type(producer).__name__, {"stream": stream} if stream else {}
    if not hasattr(producer, "__dlpack__"):
        raise InputError(f"{kind} has no __dlpack__ method; pass the tensor itself")
    try:
        if not stream and producer.__dlpack_device__()[0] not in _HOST_DEVICE_TYPES:
            raise BufferError("it is not in host memory; move it to the CPU first")
        try:
            capsule = producer.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # a producer from before DLPack 1.0
            capsule = producer.__dlpack__(**options)
        code, place = _type_code(capsule), device_of(capsule)
        has_flags = _is_versioned(capsule)
        true_code, true_place = code.value, tuple(place)
        code.value, place[:] = _UINT if true_code == _BFLOAT else true_code, CPU_DEVICE
        data = np.from_dlpack(_Offer(capsule))
        code.value, place[:] = true_code, true_place
    except (BufferError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot take this {kind} through DLPack: {error}") from error
    if not has_flags:  # so nothing says that it is read-only, though NumPy assumes so
        data = array_at(data.ctypes.data, data.shape, data.dtype, data, data.strides)
    return data.view(numpy_dtype("bfloat16")) if true_code == _BFLOAT else data
