"""Reads the container of an artifact: a ZIP file of uncompressed members and a manifest."""

import copy
import json
import mmap
import struct
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from nncomp.runtime.elf import Truncated, end_of_artifact
from nncomp.runtime.errors import ArtifactError
from nncomp.runtime.memory import aligned_bytes, aligned_copy
from nncomp.runtime.reading import read_into

FORMAT_NAME = "nncomp"
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
MEMBER_ALIGNMENT = 4096
LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, name length, extra length
_SMALLEST_MAPPED = 1 << 20  # a mapping holds a descriptor, which small weights are not worth


class Archive:
    """An open artifact whose version and member sizes have been checked."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = end_of_artifact(file)
        try:
            with zipfile.ZipFile(Truncated(file, self._size)) as directory:
                self._members = {member.filename: member for member in directory.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
            raise ArtifactError("it is truncated, or is not an nncomp artifact") from error
        if MANIFEST not in self._members:
            raise ArtifactError(f"it is not an nncomp artifact: it has no {MANIFEST}")
        self.manifest: dict[str, Any] = json.loads(self.read(MANIFEST))
        if self.manifest["format"] != FORMAT_NAME:
            raise ArtifactError("it is not an nncomp artifact")
        if self.manifest["version"] > FORMAT_VERSION:
            raise ArtifactError(
                f"it has format version {self.manifest['version']}, and this runtime reads up to "
                f"version {FORMAT_VERSION}; upgrade nncomp"
            )
        for name, expected in self.manifest["members"].items():
            member = self._members.get(name)
            if not member or (member.file_size, member.CRC) != (
                expected["size"],
                expected["crc32"],
            ):
                raise _damaged(name, "is missing or is not the one that the manifest lists")
            self._locate(name)

    def read(self, name: str) -> bytes:
        """A small member, checked against its checksum."""
        self._file.seek(self._locate(name))
        data = self._file.read(self._members[name].file_size)
        self._verify(name, zlib.crc32(data))
        return data

    def size(self, name: str) -> int:
        return self._members[name].file_size

    def weights(self, name: str, *, mapped: bool, verify: bool) -> np.ndarray:
        """A large member as aligned bytes. Unless they are mapped, they owe the file nothing."""
        start, size = self._locate(name), self.size(name)
        if mapped := mapped and size >= _SMALLEST_MAPPED:
            if start % MEMBER_ALIGNMENT:
                raise _damaged(name, "is not aligned, as happens when the file is zipped again")
            whole = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            data = np.frombuffer(whole, np.uint8, size, start)
        else:
            data = aligned_bytes(size)
        checksum = read_into(data.data, None if mapped else self._file.fileno(), start, verify)
        if verify:
            self._verify(name, checksum)
        return data

    def _locate(self, name: str) -> int:
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise _damaged(name, "is compressed, as happens when the file is zipped again")
        if not 0 <= member.header_offset <= self._size - LOCAL_HEADER.size:
            raise _damaged(name, "starts outside the file")
        self._file.seek(member.header_offset)
        signature, *lengths = LOCAL_HEADER.unpack(self._file.read(LOCAL_HEADER.size))
        start: int = member.header_offset + LOCAL_HEADER.size + sum(lengths)
        end = start + member.file_size
        if signature != b"PK\x03\x04" or end > self._size:
            raise _damaged(name, "has a damaged header")
        # Another header must follow at once: unverified weights are at least in the right place.
        self._file.seek(end)
        if self._file.read(4) not in (b"PK\x03\x04", b"PK\x01\x02"):
            raise _damaged(name, "has the wrong length")
        return start

    def _verify(self, name: str, checksum: int) -> None:
        if checksum != self._members[name].CRC:
            raise _damaged(name, "fails its checksum")


class Excerpt(Archive):
    """One variant of an archive, in memory. It is what a Module pickles."""

    _weights: np.ndarray

    def __init__(self, source: Archive, variant: dict[str, Any]) -> None:
        self.manifest = source.manifest | {"variants": [variant]}
        needed = [name for name in code_members(variant) if name != variant.get("object")]
        needed += self.manifest.get("attachments", {}).values()
        self._code = {name: source.read(name) for name in needed}

    def with_weights(self, weights: np.ndarray) -> "Excerpt":
        whole = copy.copy(self)
        whole._weights = weights
        return whole

    def read(self, name: str) -> bytes:
        return self._code[name]

    def size(self, name: str) -> int:
        return len(self._weights)

    def weights(self, name: str, *, mapped: bool, verify: bool) -> np.ndarray:
        return aligned_copy(self._weights)


def functions_of(
    manifest: Mapping[str, Any], variant: dict[str, Any]
) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each function's name, and the manifest and the variant with its own keys in them."""
    entries = variant.get("entries", {})
    return [
        (name, {**manifest, **own}, variant | entries.get(name, {}))
        for name, own in manifest.get("functions", {"main": {}}).items()
    ]


def code_members(variant: dict[str, Any]) -> list[str]:
    """The names of a variant's members, other than its weights."""
    functions = variant.get("functions", {}).values()
    names = [variant[key] for key in ("support", "code", "object") if key in variant]
    return names + [x[key] for x in functions for key in ("source", "ptx", "cubin")]


def _damaged(name: str, problem: str) -> ArtifactError:
    return ArtifactError(f"it is corrupted: {name} {problem}; copy or compile it again")
