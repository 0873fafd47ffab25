"""What belongs to a context and goes with it; and tensors, the simplest such thing."""

import math
import weakref
from typing import Any

import numpy as np

from nncomp import runtime
from nncomp.frontend.webnn import arguments
from nncomp.frontend.webnn.network import elements
from nncomp.runtime import Device, InputError, NDArray, NncompError


class InvalidStateError(NncompError, RuntimeError):
    """An object has been used up or destroyed, or does not allow this."""


class Owner:
    """The part of a context that its graphs and tensors know."""

    def __init__(self, device: Device) -> None:
        self._device, self._lost = device, False
        self._resources: weakref.WeakSet[Any] = weakref.WeakSet()

    def destroy(self) -> None:
        """Lose the context, with its graphs and tensors."""
        self._lost = True
        for resource in list(self._resources):
            resource.destroy()

    def _check_alive(self) -> None:
        if self._lost:
            raise InvalidStateError("the context has been destroyed")

    def _own(self, resource: Any, kind: type, what: str) -> None:
        if not isinstance(resource, kind):
            raise InputError(f"{what} must be an {kind.__name__}, got {type(resource).__name__}")
        if resource not in self._resources:
            raise InputError(f"{what} belongs to a different MLContext")


def checked_shape(shape: Any, data_type: str) -> tuple[int, ...]:
    dtype = np.dtype(arguments.stored_as(arguments.one_of(*arguments.DATA_TYPES)(data_type)))
    sizes = arguments.listed(arguments.integer(1))(shape)
    if len(sizes) > arguments.MAX_RANK or math.prod(sizes) * dtype.itemsize > arguments.MAX_BYTES:
        limits = f"{arguments.MAX_RANK} axes and {arguments.MAX_BYTES:,} bytes"
        raise InputError(f"{data_type}{list(sizes)} is past the limit of {limits}")
    return sizes


class MLTensor:
    """An NDArray on the context's device. DLPack shares its memory."""

    def __init__(
        self,
        owner: Owner,
        shape: Any,
        data_type: str,
        *,
        readable: bool = False,
        writable: bool = False,
        exportable_to_gpu: bool = False,
        data: Any = None,
    ) -> None:
        owner._check_alive()
        self.data_type, self.constant = data_type, data is not None
        self.readable, self.writable, self.exportable_to_gpu = readable, writable, exportable_to_gpu
        self._device, self._shape = owner._device, checked_shape(shape, data_type)
        self._storage: NDArray | None = None
        self._fill(data)
        owner._resources.add(self)

    def _fill(self, data: Any) -> None:
        storage = runtime.empty(self._shape, arguments.stored_as(self.data_type), self._device)
        zeros = np.broadcast_to(np.zeros((), storage.dtype), self._shape)
        given = zeros if data is None else elements(data, self._shape, self.data_type)
        self._storage = storage.copyfrom(given)

    @property
    def shape(self) -> list[int]:
        return list(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def _array(self) -> NDArray:
        if self._storage is None:
            raise InvalidStateError("the tensor has been destroyed")
        return self._storage

    def read(self) -> np.ndarray:
        if not self.readable:
            raise InvalidStateError("the tensor is not readable; create it with readable=True")
        return self._array.numpy()

    def write(self, data: Any) -> None:
        if not self.writable:
            raise InvalidStateError("the tensor is not writable; create it with writable=True")
        self._array.copyfrom(elements(data, self._shape, self.data_type))

    def _resize(self, shape: Any) -> None:
        old, sizes = self._array.numpy().ravel(), checked_shape(shape, self.data_type)
        arguments.require(not self.constant, "a constant tensor cannot be resized")
        self._shape = sizes
        self._fill(np.pad(old[: self.size], (0, max(self.size - old.size, 0))))

    def destroy(self) -> None:
        self._storage = None

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __repr__(self) -> str:
        return f"MLTensor(shape={self.shape}, data_type={self.data_type!r})"
