"""A compiled model, and how it is written as a `.nnc` file. See docs/artifact-format.md."""

import json
import os
import secrets
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from nncomp.ir.program import ALIGNMENT
from nncomp.runtime import archive
from nncomp.runtime.devices import Device
from nncomp.runtime.errors import ArtifactError
from nncomp.runtime.loading import read_module
from nncomp.runtime.module import Module

Listing = Callable[[str, str], object]  # takes the name and the text of some generated code

_PADDING_FIELD = struct.Struct("<HH")  # an extra field's tag and length
_PADDING_TAG = 0xD935
_ZIP64_FIELD_BYTES = 20


class Artifact:
    """What `nncomp.compile` gives: save it, or load it straight into this process."""

    def __init__(
        self, manifest: Mapping[str, Any], code: Mapping[str, bytes], weights: Sequence[np.ndarray]
    ) -> None:
        self._manifest, self._code, self._weights = manifest, code, weights
        # Where the target could not do just what was asked.
        self.notes: tuple[str, ...] = tuple(manifest["variants"][0]["notes"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file whole, or leave what was there."""
        final = Path(os.path.realpath(path))
        partial = final.parent / f".{secrets.token_hex(8)}.nnc.partial"
        try:
            if final.exists() and not final.is_file():
                raise ArtifactError(f"cannot save {path}: it is not a regular file")
            with partial.open("xb") as file:
                try:
                    self._write(file)
                    file.flush()
                    os.fsync(file.fileno())
                    partial.replace(final)
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            raise ArtifactError(f"cannot save {path}: {error.strerror or error}") from error

    def load(self, threads: int | None = None, *, device: Device | str | None = None) -> Module:
        """A Module, as `load_module` would give for the saved file."""
        with open(os.memfd_create("artifact"), "w+b") as file:
            self._write(file)
            file.flush()
            return read_module(file, threads, verify=False, mmap=True, device=device)

    def _write(self, file: IO[bytes]) -> None:
        (variant,) = self._manifest["variants"]
        with zipfile.ZipFile(file, "w") as container:

            def add(name: str, chunks: Iterable[Any]) -> dict[str, int]:
                member = zipfile.ZipInfo(name)  # dated 1980, so that equal models give equal bytes
                member.external_attr = 0o644 << 16
                header = (
                    archive.LOCAL_HEADER.size + len(name) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
                )
                padding = -(file.tell() + header) % archive.MEMBER_ALIGNMENT
                member.extra = _PADDING_FIELD.pack(_PADDING_TAG, padding) + bytes(padding)
                with container.open(member, "w", force_zip64=True) as stream:
                    for chunk in chunks:
                        stream.write(chunk)
                member.extra = b""  # the central directory needs no padding
                return {"size": member.file_size, "crc32": member.CRC}

            members = {name: add(name, [content]) for name, content in self._code.items()}
            members[variant["weights"]] = add(variant["weights"], self._weight_chunks())
            manifest = json.dumps({**self._manifest, "members": members}, indent=1)
            add(archive.MANIFEST, [manifest.encode()])

    def _weight_chunks(self) -> Iterator[Any]:
        """Packing has only made views so far, so one tensor at a time is copied here."""
        for weight in self._weights:
            yield np.ascontiguousarray(weight).reshape(-1).view(np.uint8).data
            yield bytes(-weight.nbytes % ALIGNMENT)
