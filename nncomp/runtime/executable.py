"""One variant's code and weights, and the native calling convention around them."""

import ctypes
import enum
import functools
import platform
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from nncomp.runtime.archive import Archive
from nncomp.runtime.errors import (
    ArtifactError,
    InputError,
    OutOfMemoryError,
    check_message,
)
from nncomp.runtime.features import host_features, is_permitted
from nncomp.runtime.library import Library, support_library
from nncomp.runtime.memory import array_at
from nncomp.runtime.signature import TensorSpec


class Status(enum.IntEnum):
    OK = 0
    CHECK_FAILED = 1
    OUT_OF_MEMORY = 2
    STOPPED = 3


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
        ("reserve", ctypes.c_void_p),
    )


def choose_variant(archive: Archive) -> tuple[dict[str, Any], ctypes.CDLL]:
    """The first variant that this machine can run, and its support library."""
    host = platform.system().lower(), platform.machine()
    reasons, forbidden = [], []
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
        if lacking := ", ".join(sorted(set(variant["features"]) - host_features(support))):
            reasons.append(f"{variant['target']} needs CPU features it lacks: {lacking}")
        elif is_permitted(variant["features"]):
            return variant, support
        else:
            forbidden.append((variant, support))
    if forbidden:  # its code asks again in each call, and says why it cannot run
        return forbidden[0]
    raise ArtifactError(f"it cannot run here: {'; '.join(reasons)}. Compile it for this machine")


class Executable:
    """Loaded code and weights. It is never changed, so threads share it."""

    def __init__(self, archive: Archive, *, mapped: bool, verify: bool) -> None:
        self.variant, self.support = choose_variant(archive)
        code = archive.read(self.variant["code"])
        self.has_calls = self.variant["support_version"] >= 2
        needed = 0 if mapped else archive.size(self.variant["weights"])
        if self.has_calls and needed >> 24 and needed > self.support.nncomp_available_memory():
            raise MemoryError
        self.weights = archive.weights(self.variant["weights"], mapped=mapped, verify=verify)
        self.library = Library(code)


def _handle_signals(raised: list[BaseException]) -> Iterator[bool]:
    """Gives whether a run must stop. Python runs its signal handlers as this resumes, which is
    inside the `try`; a plain callback would be interrupted before it got there."""
    try:
        while True:
            yield False
    except GeneratorExit:
        raise
    except BaseException as error:
        raised.append(error)
    yield True


_Poll = ctypes.CFUNCTYPE(ctypes.c_int)


def _pointer(address: int | None) -> Any:
    """Converted once: ctypes passes the result of byref without looking at it again."""
    return ctypes.byref(ctypes.c_char.from_address(address or 0))


class Call:
    """The native context and tensor records of one call at a time. It keeps its arena."""

    def __init__(
        self, executable: Executable, entry: Any, input_words: int, output_words: int, threads: int
    ) -> None:
        self._executable = executable
        self._destroy = executable.support.nncomp_context_destroy
        self.context = executable.support.nncomp_context_create(threads)
        if not self.context:
            raise OutOfMemoryError("not enough memory for a context")
        self._words = (ctypes.c_int64 * (input_words + output_words))()
        self._pack = struct.Struct(f"{len(self._words)}q").pack_into
        self._raised: list[BaseException] = []
        context, weights = _pointer(self.context), _pointer(executable.weights.ctypes.data)
        records = ctypes.byref(self._words), ctypes.byref(self._words, 8 * input_words)
        self._run = functools.partial(entry, context, weights, *records)
        if executable.has_calls:
            support, entry = executable.support, ctypes.cast(entry, ctypes.c_void_p)
            self._run = functools.partial(
                support.nncomp_call, context, _pointer(entry.value), weights, *records
            )
            next(polls := _handle_signals(self._raised))
            self._poll = _Poll(polls.__next__)
            support.nncomp_context_poll(self.context, self._poll)

    def __del__(self) -> None:
        self._destroy(self.context)

    def invoke(self, records: list[int]) -> int:
        """Run with each tensor's address and sizes, inputs first. Gives a Status."""
        self._pack(self._words, 0, *records)
        return self._run()

    def adopt_output(self, position: int, spec: TensorSpec) -> np.ndarray | None:
        """Own the output that native code allocated, whose record starts at `position`."""
        address, *shape = self._words[position : position + 1 + len(spec.shape)]
        if not address:
            return None
        owner = _Output(self._executable.support, address)
        return array_at(address, tuple(shape), spec.dtype, owner)

    def error(self) -> BaseException:
        """Why the last run failed. The call is of no further use."""
        if self._raised:
            return self._raised.pop()
        header = ContextHeader.from_address(self.context)
        values = list(header.values)
        if header.code == Status.OUT_OF_MEMORY:
            amount = f"{values[0]:,} bytes" if values[0] >= 0 else "more than 2^63 bytes"
            return OutOfMemoryError(f"not enough memory: these input sizes need {amount} at once")
        return InputError(check_message(self._executable.variant["checks"][header.check], values))


class _Output:
    """Frees an allocated output with the last view of it."""

    def __init__(self, support: ctypes.CDLL, address: int) -> None:
        self._free, self._address = support.nncomp_output_free, address

    def __del__(self) -> None:
        self._free(self._address)
