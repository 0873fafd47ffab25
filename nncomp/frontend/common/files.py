"""Reads the files of a model, and names what is wrong with one."""

import os
import re
from pathlib import Path

from nncomp.files import note_input
from nncomp.runtime.errors import ModelError

LFS_POINTER = b"version https://git-lfs.github.com/spec/"
LFS_ADVICE = "is a Git LFS pointer, not the data; fetch it with `git lfs pull`"
_MOST_LINKS = 40  # in a chain, as on Linux


def file_beside(model: Path, name: str) -> Path:
    """Gives the path of a file that belongs to a model.

    A model comes from elsewhere, so neither the name nor a link in its folder may lead to other
    files. Where the model is itself a link, the file may lie beside the real one.
    """
    path, models = model.parent / name, _chain(model)
    if not os.path.isabs(name) and os.path.normpath(name).split("/")[0] != "..":
        chain, homes = _chain(path), (models[0].parent, models[-1].parent)
        if any(map(chain[-1].is_relative_to, homes)) or _is_cached_with(models, chain):
            note_input(path)
            return path
    raise ModelError(f"its weight file {name!r} is outside the model's folder")


def _chain(path: Path) -> list[Path]:
    """Gives each link on the way to a file, and then the file. Their folders are real."""
    chain: list[Path] = []
    while len(chain) < _MOST_LINKS:
        chain.append(path := Path(os.path.realpath(path.parent), path.name))
        if not os.path.islink(path):
            break
        path = path.parent / os.readlink(path)
    else:
        raise ModelError(f"cannot read {chain[0]}: its links form a loop")
    return chain


def _is_cached_with(models: list[Path], chain: list[Path]) -> bool:
    """Hugging Face's cache has these links, of which its classic layout lacks the second:

    REPOSITORY/snapshots/REVISION/... -> REPOSITORY/blobs/ETAG -> blobs/PREFIX/HASH
    """
    repositories = {
        folder.parent
        for path in models
        for folder in path.parents
        if folder.name == "snapshots" and re.fullmatch("[a-z]+s--.+", folder.parent.name)
    }
    real = chain[-1]
    for repository in repositories:
        own, shared = repository / "blobs", repository.with_name("blobs")
        if real.parent == own or (
            own in (link.parent for link in chain)
            and real.parent.parent == shared
            and os.path.isfile(shared / ".huggingface-shared-blobs")
        ):
            return True
    return False


def read_bytes(path: Path, most: int = 1 << 62) -> bytes:
    note_input(path)
    try:
        if path.stat().st_size >= most:
            raise ModelError(f"{path} is too large: such a file must be under {most:,} bytes")
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(LFS_POINTER):
        raise ModelError(f"{path} {LFS_ADVICE}")
    return data


def read_text(path: Path) -> str:
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ModelError(f"{path} is not UTF-8 text; save it in that encoding")
    if not text.strip():
        raise ModelError(f"{path} is empty")
    return "\n".join(text.replace("\r\n", "\n").split("\r"))
