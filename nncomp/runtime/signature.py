"""What a module takes and gives, and how callers' tensors are checked against that."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncomp.runtime.errors import InputError, OutOfMemoryError, unknown_name
from nncomp.runtime.ndarray import NDArray, Storage, device_of, storage_of


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. Each axis is a size, or the name or formula of one."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def check_names(kind: str, given: Any, specs: Sequence[TensorSpec]) -> None:
    if type(given) is not dict and not isinstance(given, Mapping):
        raise InputError(f"{kind}s are a mapping of names to tensors, got {type(given).__name__}")
    names = [spec.name for spec in specs]
    for name in given:
        if name not in names:
            raise unknown_name(kind, name, names)
    if missing := [f"{spec.name!r} ({spec})" for spec in specs if spec.name not in given]:
        raise InputError(f"missing {kind} {', '.join(missing)}")


def checked(kind: str, source: Any, spec: TensorSpec) -> Storage:
    try:
        data = storage_of(source, spec.dtype, widen=kind == "input")
    except InputError as error:
        raise InputError(f"{kind} {spec.name!r}: {error}") from None
    if len(data.shape) != len(spec.shape):
        raise InputError(
            f"{kind} {spec.name!r} must have rank {len(spec.shape)} ({spec}), "
            f"got shape {data.shape}"
        )
    return data


def _on_host(kind: str, source: Any, spec: TensorSpec) -> np.ndarray:
    if not isinstance(data := checked(kind, source, spec), np.ndarray):
        raise InputError(
            f"{kind} {spec.name!r} is on {device_of(data)}, and is needed on the CPU; "
            "move it with runtime.array(x)"
        )
    return data


def readable(source: Any, spec: TensorSpec) -> np.ndarray:
    """The input as generated code reads it: row-major, aligned and in native byte order."""
    data = _on_host("input", source, spec)
    try:
        return np.require(data, spec.dtype, ["C", "A"])
    except (MemoryError, ValueError) as error:
        message = f"not enough memory to copy input {spec.name!r} of shape {data.shape}"
        raise OutOfMemoryError(message) from error


def writable(target: Any, spec: TensorSpec) -> np.ndarray:
    """The memory of an output that the caller supplied. A copy would lose the result."""
    if not isinstance(target, NDArray | np.ndarray):
        raise InputError(f"output {spec.name!r} must be an NDArray, got {type(target).__name__}")
    data = _on_host("output", target, spec)
    if not (data.flags.carray and data.flags.writeable and data.dtype.isnative):
        raise InputError(f"output {spec.name!r} must be contiguous, aligned and writable")
    return data


def address_of(data: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(data))  # twice as fast as data.ctypes
    except (TypeError, ValueError):  # read-only, empty or bfloat16
        return data.ctypes.data


def check_disjoint(
    inputs: Mapping[str, Any], outputs: Mapping[str, Any], overlap: Callable[[Any, Any], bool]
) -> None:
    """Kernels assume that nothing they write is read or written under another name."""
    earlier = [("input", name, data) for name, data in inputs.items()]
    for name, data in outputs.items():
        for kind, other_name, other in earlier:
            if overlap(data, other):
                raise InputError(f"output {name!r} overlaps {kind} {other_name!r} in memory")
        earlier.append(("output", name, data))
