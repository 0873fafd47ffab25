"""Keeps the code of single kernels in the compile cache.

A key covers the source of all that lies between a kernel and its code. Front ends, passes and
schedules only decide which kernels there are, so an edit to them keeps every entry good.
"""

import contextlib
import hashlib
import logging
import os

from nncomp import files
from nncomp.tools import cache_folder

GENERATOR = ("codegen", "ir", "runtime")  # the packages that it is made of
_AS_IMPORTED = cache_folder.source_digest(*GENERATOR)
_CHECKSUM_BYTES = 32


class KernelCache:
    """An entry starts with a checksum of its key and its code, so a damaged one is a miss."""

    def __init__(self, *setting: object) -> None:
        """`setting` is what all keys share: the target, and the versions of the tools."""
        self._setting, self._limit, self._has_grown = setting, cache_folder.limit(), False
        self._folder = cache_folder.find(logging.INFO) if self._limit and _is_unedited() else None

    def key(self, *parts: object) -> str:
        return hashlib.sha256(repr((_AS_IMPORTED, self._setting, parts)).encode()).hexdigest()

    def get(self, key: str) -> bytes | None:
        if self._folder:
            with contextlib.suppress(OSError):
                entry = (path := self._folder / f"nncomp-{key}.kernel").read_bytes()
                if entry[:_CHECKSUM_BYTES] == _checksum(key, code := entry[_CHECKSUM_BYTES:]):
                    with contextlib.suppress(OSError):  # a read-only cache still serves
                        os.utime(path)
                    return code
        return None

    def put(self, key: str, code: bytes) -> bytes:
        """Gives `code` back. A full disk only costs time later."""
        if self._folder and not (self._has_grown or _is_unedited()):  # a worker reads it later
            self._folder = None
        if self._folder:
            self._has_grown, path = True, self._folder / f"nncomp-{key}.kernel"
            with contextlib.suppress(files.WriteError), files.replacing(path, sync=False) as file:
                file.write(_checksum(key, code) + code)
        return code

    def trim(self) -> None:
        if self._folder and self._has_grown:
            cache_folder.evict(self._folder, self._limit)


def _is_unedited() -> bool:
    """After an edit, there is no telling whether this process runs the old source or the new."""
    return cache_folder.source_digest(*GENERATOR) == _AS_IMPORTED


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
