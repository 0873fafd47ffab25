"""Finds the artifact inside an exported library, without loading the library."""

import io
import os
import struct
from typing import IO

from nncomp.runtime.errors import ArtifactError

SECTION = ".nncomp"
_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_HEADER = struct.Struct("<40xQ12xHH")  # the section table's offset and length; the names' section
_SECTION = struct.Struct("<I20xQQ24x")  # name, offset, size


def end_of_artifact(file: IO[bytes]) -> int:
    """Where the ZIP data ends. A ZIP file may follow anything, but nothing may follow it."""
    size = file.seek(0, os.SEEK_END)

    def read(offset: int, length: int) -> bytes:
        if offset + length > size:
            raise ArtifactError("it is truncated")
        file.seek(offset)
        return file.read(length)

    if size < len(_MAGIC) or read(0, len(_MAGIC)) != _MAGIC:
        return size
    table, count, names_at = _HEADER.unpack(read(0, _HEADER.size))
    sections = list(_SECTION.iter_unpack(read(table, count * _SECTION.size)))
    names = read(*sections[names_at][1:]) if names_at < count else b""
    for name, offset, length in sections:
        if names.startswith(SECTION.encode() + b"\0", name) and offset + length <= size:
            return int(offset + length)
    raise ArtifactError("it is a library that nncomp did not export")


class Truncated(io.RawIOBase):
    """A file as far as `end`."""

    def __init__(self, file: IO[bytes], end: int) -> None:
        self._file, self._end = file, end

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        from_end = whence == os.SEEK_END
        return self._file.seek(self._end + offset) if from_end else self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        left = max(self._end - self._file.tell(), 0)
        return self._file.read(left if size < 0 else min(size, left))
