"""Opens an artifact, and makes the kind of Module that its device needs."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO, Any

from nncomp.runtime import devices
from nncomp.runtime.archive import Archive
from nncomp.runtime.cpu_module import CpuModule
from nncomp.runtime.devices import Device
from nncomp.runtime.errors import (
    ArtifactError,
    InputError,
    NncompError,
    OutOfMemoryError,
)
from nncomp.runtime.executable import Executable
from nncomp.runtime.gpu.module import GpuModule
from nncomp.runtime.module import Module, check_count


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """The file, with its name put to whatever goes wrong inside."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of an artifact, got {type(path).__name__}")
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise ArtifactError(f"cannot load {path}: {error.strerror or error}") from error
    except ArtifactError as error:
        raise ArtifactError(f"cannot load {path}: {error}") from error
    except NncompError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"not enough memory to load {path}; use mmap=True") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArtifactError(f"cannot load {path}: its manifest is malformed ({error!r})") from error


@contextlib.contextmanager
def opened_archive(path: str | os.PathLike[str]) -> Iterator[Archive]:
    with _opened(path) as file:
        yield Archive(file)


def read_manifest(path: str | os.PathLike[str]) -> dict[str, Any]:
    """An artifact's description of itself. None of its code is loaded."""
    with opened_archive(path) as archive:
        return archive.manifest


def read_module(
    file: IO[bytes], threads: int | None, verify: bool, mmap: bool, device: Device | str | None
) -> Module:
    """Load the artifact in an open file."""
    if threads is not None:
        check_count("threads", threads)
    archive = Archive(file)
    if device is None:  # the first variant says where it runs
        device = "cuda" if archive.manifest["variants"][0]["kind"] == "cuda" else "cpu"
    if devices.card_of(device):
        return GpuModule(archive, devices.device(device), verify=verify)
    return CpuModule(archive, Executable(archive, mapped=mmap, verify=verify), threads)


def load_module(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    verify: bool = False,
    mmap: bool = True,
    device: Device | str | None = None,
) -> Module:
    """Load an artifact or an exported library. Each is native code: load only what you trust.

    `threads` defaults to, and is capped at, the cores that this process may use. `verify` also
    checks the weights' checksum. With `mmap`, the file may be deleted or replaced by a rename while
    the module lives, but not overwritten in place. `device` is "cuda:0" for an artifact compiled
    for a GPU, and otherwise the CPU.
    """
    with _opened(path) as file:
        return read_module(file, threads, verify, mmap, device)
