"""The runtime's tensor."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nncomp.runtime import dlpack
from nncomp.runtime.devices import Device, card_of, cpu, cuda
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import InputError, OutOfMemoryError
from nncomp.runtime.gpu import dlpack as gpu_dlpack
from nncomp.runtime.gpu.memory import DeviceArray
from nncomp.runtime.memory import aligned_empty

Storage = np.ndarray | DeviceArray


class NDArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor on a device. Make one with `array`, `empty` or `from_dlpack`.

    Indexing and operators are NumPy's, run on the host, and give NumPy arrays.
    """

    __slots__ = ("__weakref__", "_data")
    __hash__ = object.__hash__  # by identity, as in PyTorch

    def __init__(self, data: Storage) -> None:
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
        return device_of(self._data)

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def size(self) -> int:
        return math.prod(self._data.shape)

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def item(self, *position: Any) -> Any:
        """An element as a Python number. The position may be left out if there is only one."""
        return np.asarray(self).item(*position)

    def numpy(self) -> np.ndarray:
        """A copy. On the CPU, `numpy.asarray(tensor)` shares the memory instead."""
        return self._data.to_host() if isinstance(self._data, DeviceArray) else self._data.copy()

    def copyfrom(self, source: Any) -> "NDArray":
        """Overwrite this tensor with one of the same shape and type, from any device."""
        data = storage_of(source, self.dtype)
        if data.shape != self.shape:
            raise InputError(f"cannot copy shape {data.shape} into a tensor of shape {self.shape}")
        self._check_writable()
        if isinstance(self._data, DeviceArray):
            self._data.fill(data)
        else:
            self._data[...] = data.to_host() if isinstance(data, DeviceArray) else data
        return self

    def copyto(self, target: "NDArray | Device | str") -> "NDArray":
        """Copy into another tensor, or into a new one on a device."""
        return target.copyfrom(self) if isinstance(target, NDArray) else array(self, target)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self[...])

    def __contains__(self, item: Any) -> bool:
        return item in np.asarray(self)

    def __getitem__(self, key: Any) -> Any:
        """What would be a view of a GPU's tensor is a read-only copy, so that no write is lost."""
        if not isinstance(self._data, DeviceArray):
            return self._data[key]
        part, key = self._data.locate(key)
        copy = part.to_host()
        copy.flags.writeable = False
        return copy[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_writable()
        if not isinstance(self._data, DeviceArray):
            self._data[key] = value
            return
        part, key = self._data.locate(key)
        copy = part.to_host()
        copy[key] = value
        part.fill(copy)

    def _check_writable(self) -> None:
        if not is_writable(self._data):
            raise InputError("cannot write into a read-only tensor")

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return operator.index(np.asarray(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        given = (*operands, *outputs, options.get("where"))
        arrays = {id(x): np.asarray(x) for x in given if isinstance(x, NDArray)}
        written = [x for x in (operands[:1] if method == "at" else outputs) if id(x) in arrays]
        for tensor in written:
            tensor._check_writable()

        def on_host(x: Any) -> Any:
            return (
                tuple(arrays.get(id(y), y) for y in x) if type(x) is tuple else arrays.get(id(x), x)
            )

        options = {name: on_host(x) for name, x in options.items()}
        result = getattr(ufunc, method)(*map(on_host, operands), **options)
        for tensor in written:
            if isinstance(tensor._data, DeviceArray):
                tensor._data.fill(arrays[id(tensor)])
        return outputs[0] if len(outputs) == 1 else result  # so `x += 1` keeps the tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not isinstance(self._data, DeviceArray):
            return np.array(self._data, dtype, copy=copy)
        if copy is False:
            raise InputError(f"NumPy cannot share the memory of a tensor on {self.device}")
        return np.asarray(self._data.to_host(), dtype)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if isinstance(self._data, DeviceArray):
            return gpu_dlpack.export_capsule(self._data, stream, copy, dl_device, max_version)
        if stream is not None:
            raise BufferError("a tensor on the CPU takes no stream")
        return dlpack.export_capsule(self._data, copy, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        on_gpu = isinstance(self._data, DeviceArray)
        return (gpu_dlpack.CUDA, self.device.index) if on_gpu else dlpack.CPU_DEVICE

    def __reduce__(self) -> tuple[Any, ...]:
        return array, (np.asarray(self), self.device)

    def __repr__(self) -> str:
        heading = f"<nncomp.NDArray {self.dtype}{list(self.shape)} on {self.device}>"
        return f"{heading}\n{np.asarray(self)}"


def device_of(data: Storage) -> Device:
    return cuda(data.card.index) if isinstance(data, DeviceArray) else cpu()


def is_writable(data: Storage) -> bool:
    return data.writable if isinstance(data, DeviceArray) else data.flags.writeable


def _shared(source: Any) -> Storage:
    if isinstance(source, NDArray):
        return source._data
    if isinstance(source, np.ndarray | np.generic):
        return np.asarray(source)
    if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] == gpu_dlpack.CUDA:
        return gpu_dlpack.import_tensor(source)
    return dlpack.import_array(source)


def storage_of(source: Any, dtype: np.dtype | None = None, *, widen: bool = False) -> Storage:
    """The memory of a tensor, which must have `dtype`. Python numbers are converted to it, and with
    `widen` so is a tensor whose every possible element it holds."""
    if not (isinstance(source, np.generic) or hasattr(source, "__dlpack__")):
        return _from_numbers(source, dtype)
    data = _shared(source)
    if dtype is None or data.dtype == dtype or data.dtype.name == dtype.name:
        return data
    if not (widen and _holds(dtype, data.dtype)):
        raise InputError(f"expected {dtype}, got {data.dtype}; convert it first")
    wide = empty(data.shape, dtype, device_of(data))
    if isinstance(wide._data, DeviceArray):
        return wide._data.fill(np.asarray(NDArray(data)))
    wide._data[...] = data
    return wide._data


def _holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """NumPy also calls the cast of int64 to float64 safe, and that one rounds."""
    return np.can_cast(narrow, wide) and narrow.name not in ("int64", "uint64")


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
    card = card_of(device)
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError as error:
        raise InputError(f"a shape is a sequence of integers, got {shape!r}") from error
    if any(size < 0 for size in sizes):
        raise InputError(f"the shape {sizes} has a negative size")
    dtype = numpy_dtype(dtype)
    if card:
        return NDArray(DeviceArray.empty(card, sizes, dtype))
    try:
        return NDArray(aligned_empty(sizes, dtype))
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(f"not enough memory for {dtype}{list(sizes)}") from error


def array(source: Any, device: Device | str = "cpu") -> NDArray:
    """A new tensor with a copy of `source`: an array, a DLPack tensor or nested lists."""
    data = storage_of(source)
    return empty(data.shape, data.dtype, device).copyfrom(NDArray(data))


def from_dlpack(source: Any) -> NDArray:
    """A tensor that shares the memory of `source`. Each side sees the other's writes."""
    data = _shared(source)
    if numpy_dtype(data.dtype) != data.dtype:
        raise InputError("an array in the other byte order cannot be shared; use runtime.array")
    return NDArray(data)
