"""The folder of the compile cache, which holds whole artifacts and single kernels.

An entry is written under another name and renamed, and nothing needs it once it is read. So
processes need no lock: at worst, two compile the same thing.
"""

import contextlib
import hashlib
import logging
import os
import re
import time
from pathlib import Path

from nncomp import files
from nncomp.runtime.errors import InputError

_DEFAULT_BYTES = 4 << 30
_MOST_ENTRIES = {"nnc": 1000, "kernel": 5000}
_ENTRY_NAME = re.compile(r"nncomp-[0-9a-f]{64}\.(nnc|kernel)")
_ABANDONED_SECONDS = 3600  # after which a partial file's writer must have died
log = logging.getLogger("nncomp.cache")


def user_caches() -> Path:
    return files.user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nncomp"


def limit() -> int:
    """In bytes. Zero turns the cache off."""
    text = os.environ.get("NNCOMP_CACHE_BYTES", "").strip()
    if not re.fullmatch("[0-9]*", text):
        raise InputError(f"NNCOMP_CACHE_BYTES must be a whole number of bytes, got {text!r}")
    return int(text or _DEFAULT_BYTES)


def find(level: int = logging.WARNING) -> Path | None:
    """The folder, made if need be. If it cannot be used, the reason is logged at `level`."""
    try:
        named = os.environ.get("NNCOMP_CACHE_DIR")
        folder = files.user_path(named) if named else user_caches() / "artifacts"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if (status := folder.stat()).st_uid != os.geteuid() or status.st_mode & 0o002:
            raise OSError(f"others may write to {folder}, and it would hold native code")
    except (OSError, files.WriteError) as error:
        log.log(level, "the compile cache was not used: %s", error)
        return None
    return folder


def source_digest(*packages: str) -> str:
    """Of nncomp's own source, since a version number does not change with every edit."""
    digest, root = hashlib.sha256(), Path(__file__).parents[1]
    for package in packages:
        for folder, inner, names in os.walk(root / package):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            for name in sorted(x for x in names if x.endswith((".py", ".pyc", ".c"))):
                with contextlib.suppress(FileNotFoundError):  # an editor's lock is a broken link
                    digest.update(name.encode() + Path(folder, name).read_bytes())
    return digest.hexdigest()


def evict(folder: Path, room: int) -> None:
    """Keep the most recently used. Files that are not the cache's own are left alone."""
    entries = []
    with contextlib.suppress(OSError), os.scandir(folder) as found:  # it may have been deleted
        for file in found:
            with contextlib.suppress(OSError):  # another process was quicker
                status = file.stat()
                if entry := _ENTRY_NAME.fullmatch(file.name):
                    entries.append((status.st_mtime_ns, status.st_size, entry[1], file.path))
                elif (
                    files.PARTIAL_NAME.fullmatch(file.name)
                    and status.st_mtime < time.time() - _ABANDONED_SECONDS
                ):
                    os.unlink(file)
    places = dict(_MOST_ENTRIES)
    for _, size, kind, path in sorted(entries, reverse=True):
        if size <= room and places[kind]:
            room, places[kind] = room - size, places[kind] - 1
        else:
            with contextlib.suppress(OSError):
                os.unlink(path)
