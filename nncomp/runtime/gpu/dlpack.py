"""DLPack for tensors on a GPU, again through NumPy's capsules and their native deleters.

An array over a device address carries the tensor, and must never be read. This runtime's streams
wait for CUDA's legacy default stream, so that is the stream that a producer is told of.
"""

from typing import Any

from nncomp.runtime import dlpack
from nncomp.runtime.errors import InputError
from nncomp.runtime.gpu import driver
from nncomp.runtime.gpu.memory import Allocation, DeviceArray
from nncomp.runtime.memory import array_at

CUDA = 2


def export_capsule(
    tensor: DeviceArray, stream: int | None, copy: bool | None, dl_device: Any, max_version: Any
) -> object:
    if dl_device is not None and tuple(dl_device) != (CUDA, tensor.card.index):
        if tuple(dl_device) != dlpack.CPU_DEVICE or copy is False:
            raise BufferError(f"the tensor is on cuda:{tensor.card.index}")
        return dlpack.capsule_of(tensor.to_host(), True, max_version=max_version)
    if stream == 0:
        raise BufferError("stream 0 is ambiguous; DLPack calls the default stream 1")
    if (copy := dlpack.must_copy(copy, tensor.writable)) or not tensor.address:
        tensor = DeviceArray.empty(tensor.card, tensor.shape, tensor.dtype).fill(tensor)
    if stream not in (None, -1, driver.LEGACY_STREAM):  # another library may have work pending
        tensor.card.do("cuStreamSynchronize", driver.LEGACY_STREAM)
    if isinstance(tensor.owner, Allocation):
        tensor.owner.lent[:] = [True]
    carrier = array_at(tensor.address, tensor.shape, tensor.dtype, tensor)
    capsule = dlpack.capsule_of(carrier, copy, max_version=max_version)
    dlpack.device_of(capsule)[:] = CUDA, tensor.card.index
    return capsule


def import_tensor(producer: Any) -> DeviceArray:
    card = driver.card(producer.__dlpack_device__()[1])
    with card.current():  # the stream's number means that of the current card
        carrier = dlpack.import_array(producer, stream=driver.LEGACY_STREAM)
    if not (carrier.flags.c_contiguous and carrier.flags.aligned):
        raise InputError("a tensor on a GPU must be contiguous; call .contiguous() on it first")
    address = carrier.ctypes.data if carrier.size else 0
    owner = lambda: carrier  # noqa: E731 (a debugger that printed the array would read it)
    return DeviceArray(card, carrier.shape, carrier.dtype, address, owner, carrier.flags.writeable)
