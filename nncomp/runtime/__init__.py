"""Loads and runs compiled models, with NumPy and the standard library alone."""

from nncomp.runtime.devices import Device, cpu, cuda, device
from nncomp.runtime.errors import ArtifactError, DeviceError, InputError, ModelError, NncompError
from nncomp.runtime.loading import load_module
from nncomp.runtime.module import Module
from nncomp.runtime.ndarray import NDArray, array, empty, from_dlpack
from nncomp.runtime.session import Session
from nncomp.runtime.signature import TensorSpec
from nncomp.runtime.timing import BenchmarkResult

Tensor = NDArray
tensor = array

__all__ = [
    "ArtifactError",
    "BenchmarkResult",
    "Device",
    "DeviceError",
    "InputError",
    "ModelError",
    "Module",
    "NDArray",
    "NncompError",
    "Session",
    "Tensor",
    "TensorSpec",
    "array",
    "cpu",
    "cuda",
    "device",
    "empty",
    "from_dlpack",
    "load_module",
    "tensor",
]
