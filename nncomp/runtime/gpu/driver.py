"""The CUDA driver, through ctypes."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from nncomp.runtime.errors import DeviceError, InputError, OutOfMemoryError

LEGACY_STREAM = 1  # as a handle, and as DLPack numbers it
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_ATTRIBUTES = {"major": 75, "minor": 76, "multiprocessors": 16, "shared bytes of each": 81}
_P = c_void_p

# The names are the exported ones, which cuda.h hides behind macros.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, _P),
    "cuDeviceGetCount": (_P,),
    "cuDeviceGet": (_P, c_int),
    "cuDeviceGetAttribute": (_P, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_P, c_int),
    "cuCtxPushCurrent_v2": (_P,),
    "cuCtxPopCurrent_v2": (_P,),
    "cuCtxSynchronize": (),
    "cuMemAlloc_v2": (_P, c_size_t),
    "cuMemFree_v2": (_P,),
    "cuMemcpyHtoD_v2": (_P, _P, c_size_t),
    "cuMemcpyDtoH_v2": (_P, _P, c_size_t),
    "cuMemcpyDtoD_v2": (_P, _P, c_size_t),
    "cuMemcpyHtoDAsync_v2": (_P, _P, c_size_t, _P),
    "cuMemsetD8_v2": (_P, ctypes.c_ubyte, c_size_t),
    "cuMemAllocHost_v2": (_P, c_size_t),
    "cuMemFreeHost": (_P,),
    "cuStreamCreate": (_P, c_uint),
    "cuStreamSynchronize": (_P,),
    "cuStreamWaitEvent": (_P, _P, c_uint),
    "cuStreamDestroy_v2": (_P,),
    "cuModuleLoadData": (_P, c_char_p),
    "cuModuleGetFunction": (_P, _P, c_char_p),
    "cuModuleUnload": (_P,),
    "cuFuncSetAttribute": (_P, c_int, c_int),
    "cuGraphCreate": (_P, c_uint),
    "cuGraphAddKernelNode": (_P, _P, _P, c_size_t, _P),
    "cuGraphAddEventRecordNode": (_P, _P, _P, c_size_t, _P),
    "cuGraphAddDependencies_v2": (_P, _P, _P, _P, c_size_t),
    "cuGraphInstantiateWithFlags": (_P, _P, ctypes.c_ulonglong),
    "cuGraphLaunch": (_P, _P),
    "cuGraphDestroy": (_P,),
    "cuGraphExecDestroy": (_P,),
    "cuEventCreate": (_P, c_uint),
    "cuEventRecord": (_P, _P),
    "cuEventSynchronize": (_P,),
    "cuEventElapsedTime": (_P, _P, _P),
    "cuEventDestroy_v2": (_P,),
}


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1, which the unversioned cuGraphAddKernelNode takes."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("extra", c_void_p),
    )


def stream_handle(stream: Any) -> int:
    """Of a stream of PyTorch or CuPy, of one with CUDA's stream protocol, or of a handle."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or handle < 0:
        raise InputError(f"stream must be a CUDA stream or its handle, got {stream!r:.60}")
    return handle or LEGACY_STREAM


def _open_library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


class Driver:
    def __init__(self) -> None:
        try:
            library = _open_library()
            self._functions = {name: getattr(library, name) for name in PROTOTYPES}
        except (OSError, AttributeError) as error:
            raise DeviceError(
                f"CUDA needs a recent NVIDIA driver, and found none: {error}"
            ) from error
        self._process = os.getpid()
        for name, arguments in PROTOTYPES.items():
            self._functions[name].argtypes = arguments
        if (status := self._functions["cuInit"](0)) != _NO_DEVICE:
            self._check("cuInit", status)
        self.device_count: int = 0 if status else self.get("cuDeviceGetCount", kind=c_int)

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                "CUDA was started before this process was forked, and does not survive that; "
                'start workers by "spawn" or "forkserver", or first use the GPU after the fork'
            )

    def call(self, name: str, *arguments: Any) -> None:
        self.check_process()
        self._check(name, self._functions[name](*arguments))

    def get(self, name: str, *arguments: Any, kind: Any = c_void_p) -> Any:
        """Call a function that gives its result through its first parameter."""
        result = kind()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def _check(self, name: str, status: int) -> None:
        if status == _OUT_OF_MEMORY:
            raise OutOfMemoryError(f"the GPU is out of memory (in {name})")
        if status:
            self._functions["cuGetErrorString"](status, ctypes.byref(text := c_char_p()))
            raise DeviceError(
                f"{name} failed with CUDA error {status}: {(text.value or b'').decode()}"
            )


class Card:
    """One GPU, through the primary context that PyTorch and CuPy also use."""

    def __init__(self, driver: Driver, index: int) -> None:
        if not 0 <= index < driver.device_count:
            raise DeviceError(
                f"there is no device cuda:{index}; the driver sees {driver.device_count}"
            )
        self.index, self.call, self.get = index, driver.call, driver.get
        self.check_process = driver.check_process
        handle = self.get("cuDeviceGet", index, kind=c_int)
        major, minor, self.multiprocessors, self.shared_bytes = (
            self.get("cuDeviceGetAttribute", x, handle, kind=c_int) for x in _ATTRIBUTES.values()
        )
        self.capability: tuple[int, int] = major, minor
        self._handle = handle

    @functools.cached_property
    def _context(self) -> int:
        return self.get("cuDevicePrimaryCtxRetain", self._handle)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """The calling thread gets its own context back afterwards."""
        self.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.get("cuCtxPopCurrent_v2")

    def do(self, name: str, *arguments: Any) -> None:
        with self.current():
            self.call(name, *arguments)

    def release(self, name: str, handle: int) -> None:
        """For finalisers, which have nobody to tell if the driver has gone."""
        with contextlib.suppress(DeviceError):
            self.do(name, handle)


driver = functools.cache(Driver)


@functools.cache
def card(index: int) -> Card:
    return Card(driver(), index)
