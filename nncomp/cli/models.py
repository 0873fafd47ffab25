"""Lets a command on an artifact take a model, which is then compiled first."""

from collections.abc import Sequence
from pathlib import Path

import nncomp
from nncomp import files, runtime
from nncomp.cli import display, options


def is_model(path: Path) -> bool:
    return path.suffix.lower() in files.MODEL_SUFFIXES or bool(files.pretrained_place(path))


def module_of(
    path: Path, threads: int | None, shapes: Sequence[str] = (), seed: int | None = None
) -> runtime.Module:
    """A model is compiled for this machine, and for any `shapes`."""
    if not is_model(path):
        return runtime.load_module(path, threads, seed=seed)
    pinned = None if files.pretrained_place(path) else options.parse_shapes(shapes)
    with display.compile_progress() as progress:
        return nncomp.compile(path, shapes=pinned, progress=progress).load(threads, seed=seed)
