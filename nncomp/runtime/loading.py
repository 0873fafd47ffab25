"""Opens an artifact, and makes the kind of Module that its device needs."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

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
from nncomp.runtime.functions import check_count
from nncomp.runtime.gpu.module import GpuModule
from nncomp.runtime.module import Module
from nncomp.runtime.seeds import RandomStates


@contextlib.contextmanager
def opened_archive(path: str | os.PathLike[str]) -> Iterator[Archive]:
    """The archive, with its name put to whatever goes wrong inside."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of an artifact, got {type(path).__name__}")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            yield Archive(file)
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


def read_manifest(path: str | os.PathLike[str]) -> dict[str, Any]:
    """An artifact's description of itself. None of its code is loaded."""
    with opened_archive(path) as archive:
        return archive.manifest


def module_of(
    archive: Archive,
    threads: int | None,
    device: Device | str | None,
    seed: int | None,
    *,
    mapped: bool = False,
    verify: bool = False,
) -> Module:
    if threads is not None:
        check_count("threads", threads)
    random = RandomStates(seed)
    if device is None:  # the first variant says where it runs
        device = "cuda" if archive.manifest["variants"][0]["kind"] == "cuda" else "cpu"
    if devices.card_of(device):
        return GpuModule(archive, devices.device(device), random, mapped=mapped, verify=verify)
    return CpuModule(archive, Executable(archive, mapped=mapped, verify=verify), threads, random)


def load_module(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    verify: bool = True,
    mmap: bool = False,
    device: Device | str | None = None,
    seed: int | None = None,
) -> Module:
    """Load an artifact or an exported library. Each is native code: load only what you trust.

    threads: defaults to, and is capped at, the cores that this process may use.
    verify: check the weights against their checksum.
    mmap: map the weights from the file, so that processes share them. The file may then be deleted
        or replaced by a rename while the module lives, but must not be overwritten in place.
    device: by default "cuda:0" for an artifact compiled for a GPU, and otherwise the CPU.
    seed: makes the numbers that random ops draw, call after call, the same each time.
    """
    with opened_archive(path) as archive:
        return module_of(archive, threads, device, seed, mapped=mmap, verify=verify)
