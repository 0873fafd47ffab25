"""The runtime's tensor."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nncomp.runtime import dlpack
from nncomp.runtime.devices import Device, cpu, require_host
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import InputError, OutOfMemoryError


class NDArray:
    """A tensor on a device. Make one with `array`, `empty` or `from_dlpack`."""

    __slots__ = ("__weakref__", "_data")

    def __init__(self, data: np.ndarray) -> None:
        self._data = data

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    @property
    def dtype(self) -> np.dtype:
        """A NumPy dtype, which also compares equal to its name."""
        return self._data.dtype

    @property
    def device(self) -> Device:
        return cpu()

    def numpy(self) -> np.ndarray:
        """A copy. `numpy.asarray(tensor)` shares the memory instead."""
        return self._data.copy()

    def copyfrom(self, source: Any) -> "NDArray":
        """Overwrite this tensor with one of the same shape and type."""
        data = to_numpy(source, self.dtype)
        if data.shape != self.shape:
            raise InputError(f"cannot copy shape {data.shape} into a tensor of shape {self.shape}")
        if not self._data.flags.writeable:
            raise InputError("cannot copy into a read-only tensor")
        self._data[...] = data
        return self

    def copyto(self, target: "NDArray | Device | str") -> "NDArray":
        """Copy into another tensor, or into a new one on a device."""
        return target.copyfrom(self) if isinstance(target, NDArray) else array(self, target)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._data, dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if stream is not None:
            raise BufferError("a tensor on the CPU takes no stream")
        return dlpack.export_capsule(self._data, copy, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE

    def __repr__(self) -> str:
        return f"<nncomp.NDArray {self.dtype}{list(self.shape)} on {self.device}>\n{self._data}"


def to_numpy(source: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """View `source` as an array. Tensors must have `dtype`; Python numbers are converted to it."""
    if isinstance(source, NDArray):
        data = source._data
    elif isinstance(source, np.ndarray | np.generic):
        data = np.asarray(source)
    elif hasattr(source, "__dlpack__"):
        data = dlpack.import_array(source)
    else:
        return _from_numbers(source, dtype)
    if dtype is not None and data.dtype != dtype and data.dtype.name != dtype.name:
        raise InputError(f"expected {dtype}, got {data.dtype}; convert it first")
    return data


def _from_numbers(source: Any, dtype: np.dtype | None) -> np.ndarray:
    try:
        data = np.array(source)
    except ValueError as error:
        raise InputError("the nested list is ragged; pad its rows to one length") from error
    if data.dtype.kind not in "biuf":
        raise InputError(f"expected a tensor or nested lists of numbers, got {source!r:.60}")
    if dtype is None:
        return data
    with np.errstate(invalid="ignore", over="ignore"):
        converted = data.astype(dtype)
    if dtype.kind in "biu" and not np.array_equal(converted, data):
        raise InputError(f"the list holds numbers that {dtype} cannot represent")
    return converted


def empty(shape: Sequence[int], dtype: Any = "float32", device: Device | str = "cpu") -> NDArray:
    """A tensor whose elements are not initialised."""
    require_host(device)
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError as error:
        raise InputError(f"a shape is a sequence of integers, got {shape!r}") from error
    if any(size < 0 for size in sizes):
        raise InputError(f"the shape {sizes} has a negative size")
    dtype = numpy_dtype(dtype)
    try:
        return NDArray(np.empty(sizes, dtype))
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(f"not enough memory for {dtype}{list(sizes)}") from error


def array(source: Any, device: Device | str = "cpu") -> NDArray:
    """A new tensor with a copy of `source`: an array, a DLPack tensor or nested lists."""
    data = to_numpy(source)
    return empty(data.shape, data.dtype, device).copyfrom(data)


def from_dlpack(source: Any) -> NDArray:
    """A tensor that shares the memory of `source`. Each side sees the other's writes."""
    data = np.asarray(source) if isinstance(source, np.ndarray) else dlpack.import_array(source)
    if numpy_dtype(data.dtype) != data.dtype:
        raise InputError("an array in the other byte order cannot be shared; use runtime.array")
    return NDArray(data)
