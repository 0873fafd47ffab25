"""Text that a command reads from files or standard input, and text of a model that it shows."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path

from nncomp import files
from nncomp.runtime.errors import InputError

STANDARD_INPUT = Path("-")


def read_bytes(path: Path) -> bytes:
    if path == STANDARD_INPUT:
        return sys.stdin.buffer.read()
    files.note_input(path)
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_text(path: Path) -> str:
    """Without the blank lines at its end."""
    try:
        text = io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{name_of(path)} is not UTF-8 text; save it in that encoding")
    if not text.strip():
        raise InputError(f"{name_of(path)} is empty")
    return text.rstrip()


def read_lines(paths: Sequence[Path]) -> list[str]:
    """A blank line between others counts, so that result n is that of line n."""
    if not paths and sys.stdin.isatty():
        print("Type one text on each line, and then Ctrl-D.", file=sys.stderr)
    return [x.strip() for path in paths or [STANDARD_INPUT] for x in read_text(path).split("\n")]


def shown(text: str) -> str:
    """With the codes that would steer a terminal spelt out."""
    return text.translate(_CONTROLS)


_CONTROLS = {n: repr(chr(n))[1:-1] for n in (*range(32), *range(127, 160)) if chr(n) not in "\t\n"}
