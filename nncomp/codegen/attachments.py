"""Checks the text and reads the files that a user wants stored with a model."""

import os
from collections.abc import Mapping
from typing import Any

from nncomp import files
from nncomp.runtime.errors import InputError


def checked_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise InputError(f"metadata is a mapping of texts, got {metadata!r:.60}")
    for key, text in metadata.items():
        if not (isinstance(key, str) and isinstance(text, str)):
            raise InputError(f"metadata holds only text, got {key!r:.60}: {text!r:.60}")
    return dict(metadata)


def read_attachments(given: Any) -> dict[str, bytes]:
    """From names with bytes or a path each, or from paths alone, which their files then name."""
    if isinstance(given, list | tuple) and all(isinstance(x, str | os.PathLike) for x in given):
        named = {files.user_path(path).name: path for path in given}
        if len(named) < len(given):
            raise InputError("two attachments have one name; give a mapping of names to paths")
        given = named
    if not isinstance(given, Mapping) or not all(isinstance(x, str) and x for x in given):
        raise InputError(f"attachments are a list of paths or a mapping by name, got {given!r:.60}")
    return {name: _content(name, source) for name, source in given.items()}


def _content(name: str, source: Any) -> bytes:
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"attachment {name!r} must be bytes or a path, got {source!r:.60}")
    files.note_input(path := files.user_path(source))
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot attach {path!s:.200}: {error.strerror}") from None
