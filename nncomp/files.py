"""Every file that nncomp writes goes through this module, which needs only the standard library.

A file is written under a temporary name and then renamed, so it is whole or as it was.
"""

import contextlib
import contextvars
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from nncomp.runtime.errors import ModelError, NncompError

AnyPath = str | os.PathLike[str]

PARTIAL_NAME = re.compile(r"\.[0-9a-f]{16}\.nnc\.partial")
MODEL_SUFFIXES = (".onnx", ".pt2", ".xml", ".webnn", ".nnir")
_STANDARD_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
# The files that the current command has read, by device and inode.
_inputs: contextvars.ContextVar[dict[tuple[int, int], AnyPath]] = contextvars.ContextVar("inputs")


class WriteError(NncompError, ValueError):
    """A file cannot be written, or must not be."""


def user_path(path: AnyPath) -> Path:
    """A leading `~` is the home folder, also where no shell has expanded it."""
    expanded = Path(os.path.expanduser(path))
    if expanded.parts[:1] == ("~",):
        raise WriteError(f"{path} starts with ~, and there is no home folder; set HOME")
    return expanded


@contextlib.contextmanager
def failing_to(action: str) -> Iterator[None]:
    """An OSError in the block becomes a WriteError."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot {action}: {error.strerror or error}") from error


@contextlib.contextmanager
def guarding_inputs() -> Iterator[None]:
    """No write in the block may replace a file that `note_input` has named in it."""
    token = _inputs.set(_inputs.get({}))
    try:
        yield
    finally:
        _inputs.reset(token)


def pretrained_place(model: object) -> str | Path | None:
    """The name or the folder of a Hugging Face model, if that is what `model` is."""
    if not isinstance(model, str | os.PathLike):
        return None
    if name := re.fullmatch("hf:/+(.*)", text := os.fspath(model)):  # a Path keeps one slash
        return f"hf://{name[1]}"
    if os.path.isdir(path := user_path(text)):
        return path
    is_file = path.suffix.lower() in (*MODEL_SUFFIXES, ".nnc", ".so") or os.path.lexists(path)
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text) and not is_file:
        raise ModelError(f"there is no file {text}; for a model on Hugging Face, write hf://{text}")
    return None


def note_input(*paths: AnyPath | None) -> None:
    for path in filter(None, paths):
        with contextlib.suppress(OSError):  # its reader reports that
            status = os.stat(path)
            _inputs.get({})[status.st_dev, status.st_ino] = path


def check_writable(path: AnyPath) -> None:
    """This raises what would stop a write, so a command can say so before a long wait."""
    with failing_to(f"save {path}"):
        if not (status := _status(place := user_path(path))):
            if not place.parent.is_dir():
                raise OSError(f"the folder {place.parent} does not exist")
        elif stat.S_ISDIR(status.st_mode):
            raise OSError("it is a folder")
        elif stat.S_ISREG(status.st_mode):
            if source := _inputs.get({}).get((status.st_dev, status.st_ino)):
                raise OSError(f"that would overwrite the input {source}; choose another name")
            if _descriptor(place) is None and not os.access(place, os.W_OK):
                raise OSError("it is read-only")


def check_own(path: Path, is_own: Callable[[Path], object]) -> None:
    """A file whose name the user did not give may replace only what `is_own` knows as nncomp's."""
    with failing_to(f"save {path}"):
        if os.path.lexists(path) and not (path.is_file() and is_own(path)):
            raise OSError(
                "a file of that name exists, and is not as nncomp wrote it; "
                "move it, or choose another name"
            )


@contextlib.contextmanager
def replacing_together(*paths: AnyPath, sync: bool = True) -> Iterator[list[IO[bytes]]]:
    """The files take the places of `paths`, in order, once all of them are whole. Without
    `sync`, a power cut may leave one damaged."""
    for path in paths:
        check_writable(path)
    with failing_to(f"save {' and '.join(map(str, paths))}"), contextlib.ExitStack() as stack:
        staged = [stack.enter_context(_staged(user_path(path))) for path in paths]
        yield [file for file, _ in staged]
        for file, _ in staged:
            file.flush()
            if sync:
                os.fsync(file.fileno())
        for _, commit in staged:
            commit()


@contextlib.contextmanager
def replacing(path: AnyPath, sync: bool = True) -> Iterator[IO[bytes]]:
    with replacing_together(path, sync=sync) as (file,):
        yield file


def write_text(path: AnyPath, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "replace"))


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with failing_to("use a temporary folder"), tempfile.TemporaryDirectory() as folder:  # noqa: SIM117
        with failing_to(f"work in the temporary folder {folder}"):
            yield Path(folder)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _descriptor(path: Path) -> int | None:
    found = re.fullmatch(
        "/(?:dev|proc/self)/fd/([0-9]+)", _STANDARD_STREAMS.get(str(path), str(path))
    )
    return int(found[1]) if found else None


@contextlib.contextmanager
def _staged(path: Path) -> Iterator[tuple[IO[bytes], Callable[[], object]]]:
    """Gives a file that can seek, and the call that puts it in place."""
    status, descriptor = _status(path), _descriptor(path)
    if descriptor is not None or (status and not stat.S_ISREG(status.st_mode)):
        with tempfile.TemporaryFile() as spool:  # a rename would cut a stream off from its reader
            yield spool, lambda: _send(spool, path if descriptor is None else os.dup(descriptor))
        return
    final = Path(os.path.realpath(path))  # a link stays one
    partial = final.with_name(f".{os.urandom(8).hex()}.nnc.partial")
    mode = 0o600 if status else 0o666  # less the umask
    with open(partial, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        try:
            if status:
                _copy_permissions(final, status, partial)
            yield file, lambda: partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)


def _send(spool: IO[bytes], target: Path | int) -> None:
    spool.seek(0)
    with open(target, "wb") as stream:
        shutil.copyfileobj(spool, stream)


def _copy_permissions(source: Path, status: os.stat_result, target: Path) -> None:
    for owner in (-1, status.st_uid):  # only root may give a file away
        with contextlib.suppress(OSError):
            os.chown(target, owner, status.st_gid)
    with contextlib.suppress(PermissionError):  # as on FAT, which keeps none
        shutil.copystat(source, target)  # with the access control list
        if target.stat().st_gid != status.st_gid:  # another group gains nothing
            target.chmod(status.st_mode & (0o707 | (status.st_mode & 0o007) << 3))
