"""Writes a `.nnc` file. See docs/artifact-format.md."""

import json
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from nncomp.ir.program import ALIGNMENT
from nncomp.runtime import archive

Weights = Mapping[str, Sequence[np.ndarray]]  # the tensors of each member

_PADDING_FIELD = struct.Struct("<HH")  # an extra field's tag and length
_PADDING_TAG = 0xD935
_ZIP64_FIELD_BYTES = 20


def write_container(
    file: IO[bytes], manifest: Mapping[str, Any], code: Mapping[str, bytes], weights: Weights
) -> dict[str, int]:
    """Gives where each member's data starts."""
    starts, members = {}, {}
    with zipfile.ZipFile(file, "w") as container:

        def add(name: str, chunks: Iterable[Any]) -> None:
            member = zipfile.ZipInfo(name)  # dated 1980, so that equal models give equal bytes
            member.external_attr = 0o644 << 16
            header = (
                archive.LOCAL_HEADER.size + len(name) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
            )
            padding = -(file.tell() + header) % archive.MEMBER_ALIGNMENT
            member.extra = _PADDING_FIELD.pack(_PADDING_TAG, padding) + bytes(padding)
            starts[name] = file.tell() + header + padding
            with container.open(member, "w", force_zip64=True) as stream:
                for chunk in chunks:
                    stream.write(chunk)
            member.extra = b""  # the central directory needs no padding
            members[name] = {"size": member.file_size, "crc32": member.CRC}

        for name, content in code.items():
            add(name, [content])
        for name, tensors in weights.items():
            add(name, _chunks(tensors))
        add(archive.MANIFEST, [json.dumps({**manifest, "members": members}, indent=1).encode()])
    return starts


def bytes_of(tensor: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


def _chunks(tensors: Sequence[np.ndarray]) -> Iterator[Any]:
    """Packing has only made views so far, so one tensor at a time is copied here."""
    for tensor in tensors:
        yield bytes_of(tensor).data
        yield bytes(-tensor.nbytes % ALIGNMENT)
