"""DLPack for tensors on a GPU, again through NumPy's capsules and their native deleters.

An array over a device address carries the tensor, and must never be read. This runtime's streams
wait for CUDA's legacy default stream, so that is the stream that a producer is told of.
"""

from typing import Any

import numpy as np

from nncomp.runtime import dlpack
from nncomp.runtime.errors import InputError
from nncomp.runtime.gpu import driver
from nncomp.runtime.gpu.memory import Allocation, DeviceArray

CUDA = 2


class _Carrier:
    def __init__(self, tensor: DeviceArray) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.address, False),
            "shape": tensor.shape,
            "typestr": f"=u{tensor.dtype.itemsize}",
        }


def export_capsule(
    tensor: DeviceArray, stream: int | None, copy: bool | None, dl_device: Any, max_version: Any
) -> object:
    if dl_device is not None and tuple(dl_device) != (CUDA, tensor.card.index):
        if tuple(dl_device) != dlpack.CPU_DEVICE or copy is False:
            raise BufferError(f"the tensor is on cuda:{tensor.card.index}")
        return dlpack.export_capsule(tensor.to_host(), None, max_version=max_version)
    if stream == 0:
        raise BufferError("stream 0 is ambiguous; DLPack calls the default stream 1")
    if copy or not tensor.address:
        tensor = DeviceArray.empty(tensor.card, tensor.shape, tensor.dtype).fill(tensor)
    if stream not in (None, -1, driver.LEGACY_STREAM):  # another library may have work pending
        tensor.card.do("cuStreamSynchronize", driver.LEGACY_STREAM)
    if isinstance(tensor.owner, Allocation):
        tensor.owner.lent[:] = [True]
    carrier = np.asarray(_Carrier(tensor)).view(tensor.dtype)
    capsule = dlpack.export_capsule(carrier, None, max_version=max_version)
    dlpack.device_of(capsule)[:] = CUDA, tensor.card.index
    return capsule


def import_tensor(producer: Any) -> DeviceArray:
    card = driver.card(producer.__dlpack_device__()[1])
    carrier = dlpack.import_array(producer, stream=driver.LEGACY_STREAM)
    if not (carrier.flags.c_contiguous and carrier.flags.aligned):
        raise InputError("a tensor on a GPU must be contiguous; call .contiguous() on it first")
    address = carrier.ctypes.data if carrier.size else 0
    return DeviceArray(card, carrier.shape, carrier.dtype, address, lambda: carrier)  # unprintable
