"""DLPack exchange through NumPy's own capsules.

A deleter written as a ctypes callback crashes during exceptions and at exit, so NumPy owns every
capsule. It does not know bfloat16, which therefore crosses as uint16 with the type code patched.
"""

import ctypes
from typing import Any

import numpy as np

from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import InputError

CPU_DEVICE = (1, 0)
_HOST_DEVICE_TYPES = (1, 3)  # ordinary and CUDA-pinned memory
_UINT, _BFLOAT = 1, 4
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

# Private prototypes: argtypes set on ctypes.pythonapi are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    """The type code inside a capsule's tensor, writable in place."""
    name = _capsule_name(capsule)
    if name not in _TYPE_CODE_OFFSETS:
        raise BufferError("its DLPack capsule has been used already")
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned" and ctypes.c_uint32.from_address(address).value != 1:
        raise BufferError("its DLPack major version is not 1")
    return ctypes.c_uint8.from_address(address + _TYPE_CODE_OFFSETS[name])


def export_capsule(data: np.ndarray, copy: bool | None, **options: Any) -> object:
    # PyTorch aborts on negative strides and writes through the read-only flag.
    if not data.flags.writeable or any(stride < 0 for stride in data.strides):
        if copy is False:
            raise BufferError("a read-only or reversed tensor cannot be exported without a copy")
        data = data.copy()
    if data.dtype.name != "bfloat16":
        return data.__dlpack__(copy=copy, **options)
    capsule = data.view(np.uint16).__dlpack__(copy=copy, **options)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _Offer:
    """Hands NumPy a capsule that has been inspected already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def import_array(producer: Any) -> np.ndarray:
    """A NumPy view of the producer's memory, which keeps that memory alive."""
    kind = type(producer).__name__
    if not hasattr(producer, "__dlpack__"):
        raise InputError(f"{kind} has no __dlpack__ method; pass the tensor itself")
    try:
        if producer.__dlpack_device__()[0] not in _HOST_DEVICE_TYPES:
            raise BufferError("it is not in host memory; move it to the CPU first")
        try:
            capsule = producer.__dlpack__(max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            capsule = producer.__dlpack__()
        code = _type_code(capsule)
        if code.value != _BFLOAT:
            return np.from_dlpack(_Offer(capsule))
        code.value = _UINT
        data = np.from_dlpack(_Offer(capsule))
        code.value = _BFLOAT
    except (BufferError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot take this {kind} through DLPack: {error}") from error
    return data.view(numpy_dtype("bfloat16"))
