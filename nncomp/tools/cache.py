"""Keeps artifacts for the routes that compile on the fly: torch.compile, WebNN and wasi-nn.

An entry is written under another name and renamed, and a module outlives its file. So processes
need no lock: at worst, two compile the same model.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from nncomp import driver, files
from nncomp.frontend.common.files import fingerprint
from nncomp.ir import Graph
from nncomp.ir.text import format_keeping
from nncomp.runtime import ArtifactError, Device, InputError, Module, load_module
from nncomp.targets import resolve_target
from nncomp.tools.tuning import default_cache

_DEFAULT_BYTES = 4 << 30
_MOST_ENTRIES = 1000
_ABANDONED_SECONDS = 3600  # after which a partial file's writer must have died
_PLAIN_OPTIONS = {"precision", "backend"}
_log = logging.getLogger("nncomp.tools.cache")


def load_compiled(
    graph: Graph, device: Device, threads: int | None = None, **options: Any
) -> Module:
    """`compile(graph, ...).load(...)`, from the cache if it is there."""
    limit, key = _limit(), None
    if limit and _PLAIN_OPTIONS.issuperset(options) and _is_built_in(graph):
        key = _key(graph, device.kind, options)
    if path := key and (folder := _folder()) and folder / f"nncomp-{key}.nnc":
        with contextlib.suppress(ArtifactError, OSError):  # absent or damaged
            os.utime(path)
            return load_module(path, threads, device=device)
    artifact = driver.compile(graph, device.kind, **options)
    if path:
        try:
            artifact.save(path)
            try:
                return load_module(path, threads, device=device)
            finally:
                _evict(path.parent, limit)
        except (ArtifactError, files.WriteError) as error:
            _log.warning("the compile cache was not used: %s", error)
    return artifact.load(threads, device=device)


def _limit() -> int:
    text = os.environ.get("NNCOMP_CACHE_BYTES", "").strip()
    if not re.fullmatch("[0-9]*", text):
        raise InputError(f"NNCOMP_CACHE_BYTES must be a whole number of bytes, got {text!r}")
    return int(text or _DEFAULT_BYTES)


def _folder() -> Path | None:
    try:
        named = os.environ.get("NNCOMP_CACHE_DIR")
        folder = files.user_path(named) if named else default_cache().with_name("artifacts")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if (status := folder.stat()).st_uid != os.geteuid() or status.st_mode & 0o002:
            raise OSError(f"others may write to {folder}, and it would hold native code")
    except (OSError, files.WriteError) as error:
        _log.warning("the compile cache was not used: %s", error)
        return None
    return folder


def _is_built_in(graph: Graph) -> bool:
    """The text of a graph says nothing of the code of a user's own op."""
    return all(
        type(value).__module__.startswith(("nncomp.ir.", "nncomp.schedules."))
        and all(_is_built_in(x) for x in value.arguments().values() if isinstance(x, Graph))
        for value in graph.values
    )


@functools.cache
def _compiler_version() -> str:
    """The source itself, since a version number does not change with every edit."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.c")]):
        digest.update(path.read_bytes())
    return f"{digest.hexdigest()} {metadata.version('llvmlite')} {metadata.version('numba')}"


def _key(graph: Graph, target: str, options: dict[str, Any]) -> str:
    parts = _compiler_version(), resolve_target(target), sorted(options.items())
    return hashlib.sha256(f"{parts}{format_keeping(graph, fingerprint)}".encode()).hexdigest()


def _evict(folder: Path, limit: int) -> None:
    """Keep the most recently used. Files that are not the cache's own are left alone."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another process was quicker
            status = path.stat()
            if re.fullmatch(r"nncomp-[0-9a-f]{64}\.nnc", path.name):
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif (
                files.PARTIAL_NAME.fullmatch(path.name)
                and status.st_mtime < time.time() - _ABANDONED_SECONDS
            ):
                path.unlink()
    room, places = limit, _MOST_ENTRIES
    for _, size, path in sorted(entries, reverse=True):
        if size <= room and places:
            room, places = room - size, places - 1
        else:
            with contextlib.suppress(OSError):
                path.unlink()
