"""Keeps artifacts for the routes that compile on the fly: torch.compile, WebNN and wasi-nn."""

import contextlib
import functools
import hashlib
import os
from importlib import metadata
from typing import Any

from nncomp import driver, files
from nncomp.frontend.common.files import fingerprint
from nncomp.ir import Graph
from nncomp.ir.text import format_keeping
from nncomp.runtime import ArtifactError, Device, Module, load_module
from nncomp.targets import resolve_target
from nncomp.tools import cache_folder

_PLAIN_OPTIONS = {"precision", "backend"}


def load_compiled(
    graph: Graph, device: Device, threads: int | None = None, **options: Any
) -> Module:
    """`compile(graph, ...).load(...)`, from the cache if it is there."""
    limit, key = cache_folder.limit(), None
    if limit and _PLAIN_OPTIONS.issuperset(options) and _is_built_in(graph):
        key = _key(graph, device.kind, options)
    if path := key and (folder := cache_folder.find()) and folder / f"nncomp-{key}.nnc":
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
                cache_folder.evict(path.parent, limit)
        except (ArtifactError, files.WriteError) as error:
            cache_folder.log.warning("the compile cache was not used: %s", error)
    return artifact.load(threads, device=device)


def _is_built_in(graph: Graph) -> bool:
    """The text of a graph says nothing of the code of a user's own op."""
    return all(
        type(value).__module__.startswith(("nncomp.ir.", "nncomp.schedules."))
        and all(_is_built_in(x) for x in value.arguments().values() if isinstance(x, Graph))
        for value in graph.values
    )


@functools.cache
def _compiler_version() -> str:
    source = cache_folder.source_digest(".")
    return f"{source} {metadata.version('llvmlite')} {metadata.version('numba')}"


def _key(graph: Graph, target: str, options: dict[str, Any]) -> str:
    parts = _compiler_version(), resolve_target(target), sorted(options.items())
    return hashlib.sha256(f"{parts}{format_keeping(graph, fingerprint)}".encode()).hexdigest()
