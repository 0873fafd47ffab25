"""One variant's code and weights, and the native calling convention around them."""

import ctypes
import enum
import platform
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from nncomp.runtime.archive import Archive
from nncomp.runtime.errors import (
    ArtifactError,
    InputError,
    NncompError,
    OutOfMemoryError,
    check_message,
)
from nncomp.runtime.features import host_features
from nncomp.runtime.library import Library, support_library
from nncomp.runtime.signature import TensorSpec


class Status(enum.IntEnum):
    OK = 0
    CHECK_FAILED = 1
    OUT_OF_MEMORY = 2


class ContextHeader(ctypes.Structure):
    """The part of a context that generated code reads and writes."""

    _fields_ = (
        ("size", ctypes.c_int64),
        ("parallel_for", ctypes.c_void_p),
        ("allocate", ctypes.c_void_p),
        ("trace", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("code", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("check", ctypes.c_int64),
        ("values", ctypes.c_int64 * 4),
    )


def choose_variant(archive: Archive) -> tuple[dict[str, Any], ctypes.CDLL]:
    """The first variant that this machine can run, and its support library."""
    host = platform.system().lower(), platform.machine()
    reasons = []
    for variant in archive.manifest["variants"]:
        if variant["kind"] != "cpu":
            reasons.append(f"{variant['target']} is not for a CPU")
            continue
        if (variant["system"], variant["architecture"]) != host:
            reasons.append(
                f"{variant['target']} is for {variant['system']} on {variant['architecture']}, "
                f"and this is {host[0]} on {host[1]}"
            )
            continue
        support = support_library(archive.read(variant["support"]), variant["support_version"])
        if not (lacking := sorted(set(variant["features"]) - host_features(support))):
            return variant, support
        reasons.append(f"{variant['target']} needs CPU features it lacks: {', '.join(lacking)}")
    raise ArtifactError(f"it cannot run here: {'; '.join(reasons)}. Compile it for this machine")


class Executable:
    """Loaded code and weights. It is never changed, so threads share it."""

    def __init__(self, archive: Archive, *, mapped: bool, verify: bool) -> None:
        self.variant, self.support = choose_variant(archive)
        code = archive.read(self.variant["code"])
        self.weights = archive.weights(self.variant["weights"], mapped=mapped, verify=verify)
        self.library = Library(code)
        self.entry = self.library.functions[self.variant["entry"]]
        self.entry.restype = ctypes.c_int32


class Call:
    """The native context and tensor records of one call at a time. It keeps its arena."""

    def __init__(
        self,
        executable: Executable,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        threads: int,
    ) -> None:
        self._executable = executable
        self._destroy = executable.support.nncomp_context_destroy
        self.context = executable.support.nncomp_context_create(threads)
        if not self.context:
            raise OutOfMemoryError("not enough memory for a context")
        self._first_output = sum(1 + len(spec.shape) for spec in inputs)
        count = self._first_output + sum(1 + len(spec.shape) for spec in outputs)
        self._words = (ctypes.c_int64 * count)()
        self._pack = struct.Struct(f"{count}q").pack_into
        # Converted once: ctypes passes the result of byref without looking at it again.
        self._arguments = (
            ctypes.byref(ContextHeader.from_address(self.context)),
            ctypes.byref(ctypes.c_char.from_address(executable.weights.ctypes.data)),
            ctypes.byref(self._words),
            ctypes.byref(self._words, 8 * self._first_output),
        )

    def __del__(self) -> None:
        self._destroy(self.context)

    def invoke(self, records: list[int]) -> int:
        """Run with each tensor's address and sizes, inputs first. Gives a Status."""
        self._pack(self._words, 0, *records)
        return self._executable.entry(*self._arguments)

    def adopt_output(self, position: int, spec: TensorSpec) -> np.ndarray | None:
        """Own the output that native code allocated, whose record starts at `position`."""
        address, *shape = self._words[position : position + 1 + len(spec.shape)]
        if not address:
            return None
        memory = _NativeMemory(self._executable.support, address, shape, spec.dtype.itemsize)
        return np.asarray(memory).view(spec.dtype)

    def error(self) -> NncompError:
        header = ContextHeader.from_address(self.context)
        values = list(header.values)
        if header.code == Status.OUT_OF_MEMORY:
            amount = f"{values[0]:,} bytes" if values[0] >= 0 else "more than 2^63 bytes"
            return OutOfMemoryError(f"not enough memory: these input sizes need {amount} at once")
        return InputError(check_message(self._executable.variant["checks"][header.check], values))


class _NativeMemory:
    """The base object of an array over an allocated output; frees it with the last view."""

    def __init__(self, support: ctypes.CDLL, address: int, shape: list[int], size: int) -> None:
        self._free, self._address = support.nncomp_output_free, address
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tuple(shape),
            "typestr": f"=u{size}",
        }

    def __del__(self) -> None:
        self._free(self._address)
