"""Reads the files of a model, and names what is wrong with one."""

from pathlib import Path

from nncomp.runtime.errors import ModelError

LFS_POINTER = b"version https://git-lfs.github.com/spec/"
LFS_ADVICE = "is a Git LFS pointer, not the data; fetch it with `git lfs pull`"


def read_bytes(path: Path, most: int = 1 << 62) -> bytes:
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
    return "\n".join(text.replace("\r\n", "\n").split("\r"))
